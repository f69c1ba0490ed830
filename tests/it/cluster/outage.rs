//! Every control plane loses power at once.

use std::fs;

use cairn_api as api;
use cairn_api::node_client::NodeClient;
use cairn_host::state_disk::header::{self, Found};
use cairn_model::{ClusterSecrets, Role, Secret};
use prost::Message;
use tonic::Code;

use super::await_peers;
use crate::support::cluster::{Lab, Node, assert_code};
use crate::support::netns::eventually;

const WAITING: &str = "or for `cairn recover`";

#[test]
#[ignore = "starts three API servers three times"]
fn three_control_planes_return_by_their_tpms_and_by_unlocking_each_other() {
    let lab = Lab::with("--unlock tpm");
    let mut planes = [lab.founder("one"), lab.pristine("two"), lab.pristine("three")];
    for node in &planes[1..] {
        lab.cairn(&format!("node add {} --role control-plane", node.address)).json();
    }
    let ids = planes.each_ref().map(Node::id);
    lab.kubectl("create secret generic kept --from-literal=word=granite", "").text();

    planes.iter().for_each(Node::power_off);
    planes.iter().for_each(|node| lab.power_on(node));
    for node in &planes {
        node.await_console("cairn: member");
        assert!(!node.log("console").contains("locked"), "{} needed more than its TPM", node.name);
        assert_eq!(lab.quoted_register(node), lab.computed_register(node, Some(Role::ControlPlane)));
    }
    assert_eq!(lab.kubectl("get secret kept -o jsonpath={.data.word}", "").text(), "Z3Jhbml0ZQ==");

    // Each takes its neighbour's address, so every saved address is wrong and no seal opens.
    planes.iter().for_each(Node::power_off);
    let addresses = planes.each_ref().map(|node| node.address);
    for (index, node) in planes.iter_mut().enumerate() {
        lab.move_to(node, addresses[(index + 1) % 3]);
        lab.power_on(node);
    }
    planes.iter().for_each(|node| node.await_console(WAITING));
    lab.cairn(&format!("recover {}", planes[2].address)).json();
    for node in &planes {
        node.await_console("cairn: member");
        eventually("the registry has the new address", || {
            planes[0].stored()[&node.id()].status().unwrap().address == node.address
        });
    }
    assert_eq!(planes.each_ref().map(Node::id), ids);
    assert_eq!(planes[0].etcd_members(), (["one", "three", "two"].map(Into::into).into(), 0));

    // It has sealed its key anew.
    lab.power_cycle(&planes[0]);
    planes[0].await_console("cairn: rejoining");
    assert!(!planes[0].log("console").contains("locked"));
}

#[test]
fn the_owner_recovers_a_cluster_that_has_moved() {
    let lab = Lab::new();
    let (mut first, worker) = (lab.founder("first"), lab.worker("worker"));
    assert!(stored_header(&first).sealed_key.is_empty());
    let ids = [first.id(), worker.id()];

    let rebooted = lab.rebooting(&first, "node reboot first");
    assert_eq!(rebooted["state"], "locked");
    only_the_signed_key_unlocks(&lab, &first);

    // The worker is locked, and knows only an address where nothing is.
    first.power_off();
    lab.power_cycle(&worker);
    worker.await_console("waiting for a control plane");
    lab.move_to(&mut first, lab.new_address());
    lab.power_on(&first);
    lab.cairn("recover --wait 1").assert_failed(4, "192.0.2.1 was not recovered");
    let recovered = lab.cairn(&format!("recover {}", first.address)).json();
    assert_eq!((&recovered["nodes"][0]["name"], &recovered["nodes"][0]["unlocked"]), (&"first".into(), &true.into()));
    for node in [&first, &worker] {
        node.await_console("cairn: member");
    }
    assert_eq!([first.id(), worker.id()], ids);
    await_peers(&first, &[&first, &worker]);
    assert_eq!(lab.cairn("recover").json()["nodes"][0]["unlocked"], false);

    lab.cairn("node reset first").assert_failed(1, "nothing was wiped");
    assert_eq!(lab.rebooting(&first, "node reset first --force")["state"], "pristine");
}

fn only_the_signed_key_unlocks(lab: &Lab, node: &Node) {
    let (owner, id) = (lab.owner(), stored_header(node).deed.unwrap().node_id.parse().unwrap());
    let mut client = NodeClient::new(lab.attest(node, Some(&owner.credentials())).0);
    for key in [ClusterSecrets::random().disk_key(id), owner.secrets.disk_key(node.id()), Secret::random()] {
        assert_code(lab.run(client.recover(api::DiskKey::from(&key))), Code::InvalidArgument, "not the key");
    }
    let mut stranger = NodeClient::new(lab.attest(node, None).0);
    let right_key = api::DiskKey::from(&owner.secrets.disk_key(id));
    assert_code(lab.run(stranger.recover(right_key)), Code::Unauthenticated, "owner key");

    let contacts = fs::read_to_string(lab.path("nodes.toml")).unwrap();
    fs::write(lab.path("nodes.toml"), format!("removed = ['{id}']\n{contacts}")).unwrap();
    lab.cairn("recover").assert_failed(3, "was removed");
    fs::write(lab.path("nodes.toml"), contacts).unwrap();
    lab.assert_untouched(node);
    assert_eq!(lab.run(client.describe(api::DescribeRequest {})).unwrap().get_ref().state, "locked");
}

fn stored_header(node: &Node) -> api::DiskHeader {
    let Found::Header(bytes) = header::read(&node.disk()).unwrap() else { panic!("{} has no header", node.name) };
    api::DiskHeader::decode(bytes.as_slice()).unwrap()
}
