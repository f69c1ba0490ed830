//! Leaving, by the owner's word or by a deadline.

use std::time::Duration;

use serde_json::{Value, json};

use super::Cluster;
use crate::cluster::{await_peers, watch_all};
use crate::support::cluster::{Fault, TIMING};
use crate::support::netns::eventually;

pub fn a_removed_worker_loses_everything_at_once(Cluster { lab, first, worker, .. }: &Cluster) {
    let old = lab.worker("leaver");
    // From the underlay, which is all that a removed node has left.
    let line = format!("--server=https://{}:6443 get node leaver", first.address);
    let as_old_kubelet = || lab.kubectl_on(&lab.desk, &old.kubernetes().kubelet_kubeconfig(), &line, "");
    as_old_kubelet().text();
    let mut events = lab.run(lab.registry(first, &old.credentials()).watch(watch_all(0))).unwrap().into_inner();
    await_peers(first, &[first, worker]);

    assert_eq!(lab.cairn("node remove leaver").json(), json!({ "name": "leaver", "id": old.id() }));
    as_old_kubelet().assert_failed(1, "not in Cairn's registry");
    lab.run(async { while let Ok(Some(_)) = events.message().await {} });
    lab.kubectl("get node leaver", "").assert_failed(1, "NotFound");
    assert!(!first.stored().contains_key(&old.id()));
    await_peers(first, &[first, worker]);
    old.await_console("no longer in the cluster");
    lab.cairn("node remove leaver").assert_failed(2, "no node \"leaver\"");
    lab.cairn(&format!("node add {}", old.address)).assert_failed(1, "no longer in the cluster");

    let new = lab.worker("leaver");
    assert_eq!(new.record().addresses, old.record().addresses);
    lab.kubectl("get node leaver", "").text();
    as_old_kubelet().assert_failed(1, "not in Cairn's registry");
    await_peers(first, &[first, worker, &new]);
    lab.cairn("node remove leaver --skip-drain").json();
}

pub fn the_last_control_plane_stays(Cluster { lab, .. }: &Cluster) {
    lab.cairn("node remove first").assert_failed(1, "the last control plane");
    assert_eq!(lab.listed("nodes", "first")["state"], "member");
    assert_eq!(lab.kubectl("get node first -o json", "").json()["spec"]["unschedulable"], Value::Null);
}

pub fn a_learner_that_dies_expires(Cluster { lab, first, worker, .. }: &Cluster) {
    // Long enough to become a learner, for which the new leader must first outwait the old one's lease.
    first.restart_agent_with(TIMING.lease + Duration::from_secs(15));
    let learner = lab.pristine("learner");
    learner.inject("kubeadm-Etcd", Fault::Hang);
    eventually("the agent serves again", || lab.cairn("status").succeeded());
    let client = lab.start(&format!("node add {} --role control-plane", learner.address));
    learner.await_call("kubeadm-Etcd");
    assert_eq!(first.etcd_members(), (vec!["first".into()], 1));
    learner.power_off();
    drop(client);

    eventually("the join expires", || !first.stored().contains_key(&learner.id()));
    assert_eq!(first.etcd_members(), (vec!["first".into()], 0));
    await_peers(first, &[first, worker]);
    assert_eq!(lab.cairn("vpn --name heir").json()["mesh_address"], json!(learner.record().addresses.mesh));
}
