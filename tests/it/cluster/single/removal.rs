//! Leaving, by the owner's word or by a deadline.

use std::time::Duration;

use cairn_api as api;
use cairn_model::{Approval, Role};
use serde_json::{Value, json};
use tonic::Code;

use super::kubeconfigs::{Stream, token};
use super::{CLUSTERS, Cluster};
use crate::cluster::{await_peers, watch_all};
use crate::support::cluster::{Candidate, Fault, assert_code};
use crate::support::netns::eventually;

#[test]
fn a_removed_worker_loses_everything_at_once() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    // Or an earlier test's addresses could come free meanwhile, and be given out first.
    first.await_no_holds();
    let old = lab.worker("leaver");
    // From the underlay, which is all that a removed node has left.
    let line = format!("--server=https://{}:6443 get node leaver", first.address);
    let as_old_kubelet = || lab.kubectl_on(&lab.desk, &old.kubernetes().kubelet_kubeconfig(), &line, "");
    as_old_kubelet().text();
    let mut events = lab.run(lab.registry(first, &old.credentials()).watch(watch_all(0))).unwrap().into_inner();
    await_peers(first, &[first, worker]);
    // What a kubelet that was taken over can do to stay.
    let finalizer = r#"patch node leaver --patch={"metadata":{"finalizers":["example.org/stay"]}}"#;
    lab.kubectl_on(&old.host, &old.kubernetes().kubelet_kubeconfig(), finalizer, "").text();
    lab.kubectl(r#"run tenant --image=none --overrides={"spec":{"nodeName":"leaver"}}"#, "").text();
    let its_own = [
        Stream::watch(lab, first, &old.kubernetes().kubelet_kubeconfig()),
        Stream::with_token(lab, first, &token(lab)),
    ];
    let owners = Stream::watch(lab, first, &lab.path("kubeconfig"));

    let removed = lab.cairn("node remove leaver --skip-drain").json();
    assert_eq!(removed, json!({ "name": "leaver", "id": old.id(), "unacknowledged": [] }));
    as_old_kubelet().assert_failed(1, "not in Cairn's registry");
    lab.run(async { while let Ok(Some(_)) = events.message().await {} });
    lab.kubectl("get node leaver", "").assert_failed(1, "NotFound");
    lab.kubectl("get pod tenant", "").assert_failed(1, "NotFound");
    its_own.into_iter().for_each(Stream::assert_ends);
    Stream::assert_alive(lab, &mut [owners]);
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
    lab.cairn("node remove leaver").json();
}

#[test]
fn a_blocked_member_hears_through_the_mesh_or_holds_the_addresses_back() {
    let Cluster { lab, first, .. } = &*CLUSTERS.shared();
    first.await_no_holds();
    let (member, leaver) = (lab.worker("blocked"), lab.worker("leaver"));
    lab.cairn("vpn --name passer-by").json();
    await_peers(first, &[&member]);
    // What the member's host can do.
    member.host.run("nft add table ip box");
    member.host.run("nft add chain ip box inward { type filter hook input priority 5 ; }");
    let block =
        |port: &str| member.host.run(&format!("nft add rule ip box inward ip saddr {} {port} drop", first.address));

    block("tcp sport 9000");
    member.await_log("the session with first runs through the mesh");
    lab.await_healthy(&member, true);
    assert_eq!(lab.cairn("node remove passer-by").json()["unacknowledged"], json!([]));
    assert!(member.peers().len() == first.peers().len());

    block("udp dport 51820");
    let removed = lab.cairn("node remove leaver --skip-drain");
    assert_eq!(removed.json()["unacknowledged"], json!(["blocked"]));
    assert!(removed.stderr.contains("not acknowledged by blocked"), "{removed:?}");
    assert!(member.peers().contains(&leaver.record().wireguard));
    let enrol = |name: &str| lab.cairn(&format!("vpn --name {name}")).json()["mesh_address"].take();
    let held = json!(leaver.record().addresses.mesh);
    assert_ne!(enrol("too-early"), held);

    member.host.run("nft delete table ip box");
    first.await_no_holds();
    assert!(!member.peers().contains(&leaver.record().wireguard));
    assert_eq!(enrol("successor"), held);
    for name in ["too-early", "successor", "blocked"] {
        lab.cairn(&format!("node remove {name} --skip-drain")).json();
    }
}

#[test]
fn a_node_removed_while_joining_gets_no_second_ticket() {
    let Cluster { lab, first, .. } = &*CLUSTERS.shared();
    let (candidate, owner) = (Candidate::new(lab, lab.tpm()), lab.owner());
    let approval = Approval::sign(&owner.key, owner.cluster(), candidate.id, Role::Worker);
    let request = api::JoinRequest { approval: Some((&approval).into()), ..Candidate::request("unheard") };
    candidate.join(lab, first, request.clone()).unwrap();
    lab.cairn("node remove unheard").json();
    assert_code(candidate.join(lab, first, request), Code::PermissionDenied, "was removed");
}

#[test]
fn a_join_that_never_finishes_expires() {
    let Cluster { lab, first, .. } = &*CLUSTERS.own();
    first.restart_agent_with(Duration::from_secs(5));
    let stuck = lab.machine("stuck", lab.tpm(), &format!("--join {}", first.address));
    stuck.inject("kubeadm-Join", Fault::Hang);
    let stuck = stuck.started();
    stuck.await_console("no longer in the cluster");
    eventually("its record goes", || !first.stored().contains_key(&stuck.id()));
}

#[test]
fn the_last_control_plane_stays() {
    let Cluster { lab, .. } = &*CLUSTERS.shared();
    lab.cairn("node remove first").assert_failed(1, "the last control plane");
    assert_eq!(lab.listed("nodes", "first")["state"], "member");
    assert_eq!(lab.kubectl("get node first -o json", "").json()["spec"]["unschedulable"], Value::Null);
}

#[test]
fn a_learner_that_dies_expires() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    first.await_no_holds();
    let learner = lab.pristine("learner");
    learner.inject("kubeadm-Etcd", Fault::Hang);
    let client = lab.start(&format!("node add {} --role control-plane", learner.address));
    learner.await_call("kubeadm-Etcd");
    assert_eq!(first.etcd_members(), (vec!["first".into()], 1));
    learner.power_off();
    drop(client);

    eventually("the join expires", || !first.stored().contains_key(&learner.id()));
    assert_eq!(first.etcd_members(), (vec!["first".into()], 0));
    await_peers(first, &[first, worker]);
    first.await_no_holds();
    assert_eq!(lab.cairn("vpn --name heir").json()["mesh_address"], json!(learner.record().addresses.mesh));
    lab.cairn("node remove heir").json();
}
