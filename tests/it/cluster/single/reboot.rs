//! Nodes that boot with a disk that is not blank.

use std::fs;

use cairn_api as api;
use cairn_api::node_client::NodeClient;
use cairn_api::registry_client::RegistryClient;
use cairn_model::{NodeId, Role};
use tonic::Code;

use super::{CLUSTERS, Cluster};
use crate::cluster::await_peers;
use crate::support::cluster::{Candidate, assert_code};
use crate::support::netns::eventually;

#[test]
fn a_worker_returns_as_itself_with_no_new_join() {
    let Cluster { lab, first, .. } = &*CLUSTERS.shared();
    let mut node = lab.worker("returner");
    let before = first.stored()[&node.id()].clone();
    let mut client = NodeClient::new(lab.dial(&node, &lab.owner().credentials()));
    let boot_id = lab.run(client.describe(api::DescribeRequest {})).unwrap().into_inner().boot_id;
    assert_eq!(lab.rebooting(&node, "node reboot returner")["state"], "member");
    assert_eq!(node.calls(), ["open_state", "start_runtime", "start_kubelet"]);
    assert_eq!(lab.quoted_register(&node), lab.computed_register(&node, Some(Role::Worker)));

    // The same request, had its reply been lost.
    let mut client = NodeClient::new(lab.dial(&node, &lab.owner().credentials()));
    let disk = fs::read(node.disk()).unwrap();
    lab.run(client.reset(api::PowerRequest { boot_id })).unwrap();
    assert!(fs::read(node.disk()).unwrap() == disk);

    let later = cairn_registry::now() + 1_000_000;
    node.power_off();
    node.tags().write(&node.path("var/lib/cairn/clock"), later.to_string().as_bytes()).unwrap();
    let kubelet_config = node.kubernetes().kubelet_config();
    fs::write(&kubelet_config, "left by a workload").unwrap();
    lab.move_to(&mut node, lab.new_address());
    lab.power_on(&node);
    node.await_console("cairn: member");
    assert!(fs::read_to_string(kubelet_config).unwrap().contains("KubeletConfiguration"));
    assert_eq!(node.calls()[..2], ["open_state".into(), format!("set_clock-{later}")]);
    eventually("the new address is known", || first.stored()[&before.id].status().unwrap().address == node.address);
    let after = &first.stored()[&node.id()];
    assert_eq!((after.id, &after.name, after.addresses), (before.id, &before.name, before.addresses));
    await_peers(first, &[&node]);

    node.power_off();
    fs::write(node.path("var/lib/cairn/version"), "3").unwrap();
    lab.power_on(&node);
    node.await_console("the node's state has version 3, and this release reads up to version 2");
    assert!(!node.calls().contains(&"start_runtime".into()));
    lab.cairn("node remove returner --skip-drain").json();
}

#[test]
fn a_machine_gets_its_own_key_and_no_other() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let its_tpm = worker.tpm.copy();
    its_tpm.play(&lab.image.boot());
    let (own_machine, other_machine) = (Candidate::new(lab, its_tpm), Candidate::new(lab, lab.tpm()));
    let ask = |candidate: &Candidate, id: NodeId| {
        let mut client = RegistryClient::new(candidate.dial(lab, first));
        lab.run(client.rejoin(api::RejoinRequest { node_id: id.to_string() })).map(|key| key.into_inner().secret)
    };
    assert_eq!(ask(&own_machine, worker.id()).unwrap(), worker.ticket().disk_key.unwrap().secret);
    assert_ne!(worker.ticket().disk_key.unwrap().secret, first.ticket().disk_key.unwrap().secret);
    assert_code(ask(&own_machine, first.id()), Code::PermissionDenied, "another machine");
    assert_code(ask(&other_machine, worker.id()), Code::PermissionDenied, "another machine");
    assert_code(ask(&other_machine, other_machine.id), Code::NotFound, "not in the registry");

    let thief = lab.machine("thief", lab.tpm(), "");
    thief.copy_disk_from(worker);
    thief.restart_agent();
    thief.await_console("on another machine");
    lab.assert_untouched(&thief);
    // It is not the worker, so the worker stays.
    assert_eq!(lab.rebooting(&thief, &format!("node reset {}", thief.address))["state"], "pristine");
    assert!(first.stored().contains_key(&worker.id()));
}

#[test]
fn a_reset_does_not_follow_a_relay() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let (relay, disk) = (lab.worker("relay"), fs::read(worker.disk()).unwrap());
    let contacts = fs::read_to_string(lab.path("nodes.toml")).unwrap();
    let [own, other] = [&relay, worker].map(|node| format!("\"{}\"", node.address));
    fs::write(lab.path("nodes.toml"), contacts.replace(&own, &other)).unwrap();
    lab.cairn("node reset relay --force").assert_failed(3, &format!("node {} answers", worker.id()));
    fs::write(lab.path("nodes.toml"), contacts).unwrap();
    lab.cairn(&format!("node reset {} --force", worker.address)).assert_failed(2, "(worker) answers");
    assert!(first.stored().contains_key(&worker.id()) && fs::read(worker.disk()).unwrap() == disk);

    // It takes the call, and another machine then shows up pristine in its place.
    let client = lab.start("node reset relay");
    relay.await_console("the agent asks for Reboot");
    relay.power_off();
    let mut stand_in = lab.machine("stand-in", lab.tpm(), "");
    lab.move_to(&mut stand_in, relay.address);
    lab.power_on(&stand_in);
    lab.desk.run("ip neighbour flush all");
    client.finish().assert_failed(3, "another machine answers");
}

#[test]
fn of_two_copies_of_a_machine_only_the_later_stays() {
    let Cluster { lab, first, .. } = &*CLUSTERS.shared();
    let original = lab.worker("original");
    let copy = lab.machine("copy", original.tpm.copy(), "");
    copy.copy_disk_from(&original);
    lab.power_on(&copy);
    copy.await_console("cairn: member");
    original.await_console("holds this node's identity");
    original.await_console("the agent asks for PowerOff");
    assert_eq!(first.stored()[&original.id()].status().unwrap().address, copy.address);
    lab.cairn("node remove original --skip-drain").json();
}

#[test]
fn a_removed_node_stays_locked_until_it_is_reset() {
    let Cluster { lab, first, .. } = &*CLUSTERS.shared();
    let node = lab.worker("leaver");
    let (id, old_disk) = (node.id(), fs::read(node.disk()).unwrap());
    assert_eq!(lab.rebooting(&node, "node reset leaver")["state"], "pristine");
    assert!(!first.stored().contains_key(&id));
    assert!(fs::read(node.disk()).unwrap().iter().all(|byte| *byte == 0));

    // The host kept a copy.
    node.power_off();
    fs::write(node.disk(), old_disk).unwrap();
    lab.power_on(&node);
    node.await_console("no longer in the cluster");
    lab.assert_untouched(&node);
    let add = format!("node add {}", node.address);
    lab.cairn(&add).assert_failed(1, "`cairn node reset` lets it join again");
    lab.rebooting(&node, &format!("node reset {}", node.address));
    assert_ne!(lab.cairn(&add).json()["node_id"], id.to_string());
    lab.cairn("node remove leaver --skip-drain").json();
}
