//! The owner's everyday commands.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_host::net::mesh;
use cairn_model::{Role, ports};
use serde_json::json;

use super::{CLUSTERS, Cluster};
use crate::cluster::await_peers;
use crate::support::cluster::Running;
use crate::support::netns::PATIENCE;

#[test]
fn list_status_and_logs_describe_the_cluster() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.own();
    for (node, role) in [(first, Role::ControlPlane), (worker, Role::Worker)] {
        lab.await_healthy(node, true);
        let record = node.record();
        let expected = json!({
            "name": node.name, "id": node.id(), "role": role, "state": "member", "healthy": true, "ready": true,
            "address": node.address, "mesh_address": record.addresses.mesh, "pod_range": record.addresses.pods,
            "image": "v1", "assurance": "tpm", "machine": lab.attest(node, None).1.machine,
            "standing": "good", "failure": null, "provider_id": null, "problem": null,
        });
        assert_eq!(lab.listed("nodes", &node.name), expected);
    }
    let stages = ["kubeadm-Etcd", "start_kubelet", "kubeadm-ApiServer", "kubeadm-Controllers"];
    assert_eq!(first.calls(), [["format_state", "start_runtime"].as_slice(), &stages].concat());
    assert_eq!(worker.calls(), ["format_state", "start_runtime", "kubeadm-Join", "start_kubelet"]);

    let status = lab.cairn("status").json();
    assert_eq!((&status["cluster_id"], &status["leader"]), (&json!(lab.owner().cluster()), &json!("first")));
    let mesh = first.record().addresses.mesh;
    let member = json!({ "name": "first", "mesh_address": mesh, "learner": false, "reachable": true });
    assert_eq!(status["etcd"], json!({ "quorum": true, "members": [member] }));
    let plain = lab.start_plain("status").finish();
    let row = ["worker", "worker", "member", "yes", "yes", "v1", "tpm", "good"];
    assert!(plain.text().lines().any(|line| line.split_whitespace().eq(row)), "{plain:#?}");
    assert!(plain.text().contains("quorum, 1 of 1 members answer"), "{plain:#?}");

    let logs = &lab.cairn("logs first kube-apiserver").json()["logs"];
    assert_eq!(logs.as_object().unwrap().keys().collect::<Vec<_>>(), ["kube-apiserver"]);
    assert!(lab.start_plain("logs worker").finish().text().contains("running kubeadm join"));
    lab.cairn("logs worker etcd").assert_failed(2, "it has agent");
}

#[test]
fn sync_repairs_a_peer_that_was_deleted_by_hand() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let key = first.record().wireguard;
    worker.host.run(&format!("wg set {} peer {} remove", mesh::LINK, BASE64_STANDARD.encode(key.0)));
    assert!(!worker.peers().contains(&key));
    let synced = lab.cairn("node sync worker").json();
    assert_eq!(synced, json!({ "nodes": [{ "name": "worker", "peers": 1, "error": null }] }));
    assert!(worker.peers().contains(&key));
    lab.kubectl_on(&worker.host, &worker.kubernetes().kubelet_kubeconfig(), "get node worker", "").text();

    assert_eq!(lab.cairn("node sync").json()["nodes"].as_array().unwrap().len(), 2);
    lab.cairn("node sync nobody").assert_failed(2, "no node \"nobody\"");
}

#[test]
fn wg_quick_takes_the_vpn_file_and_packets_pass() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let (enrolled, file) = (lab.cairn("vpn").json(), lab.path("cairn.conf"));
    assert_eq!(lab.cairn("vpn").json(), enrolled);
    assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(lab.listed("nodes", "operator")["mesh_address"], enrolled["mesh_address"]);
    await_peers(first, &[first, worker]);

    let laptop = lab.network.host("192.0.2.251/24");
    Running::start(laptop.command("wg-quick").arg("up").arg(file), "").finish().text();
    for node in [first, worker] {
        let address = (node.record().addresses.mesh, ports::AGENT).into();
        let stream = laptop.enter(|| TcpStream::connect_timeout(&address, PATIENCE)).unwrap();
        assert_eq!(json!(stream.local_addr().unwrap().ip()), enrolled["mesh_address"]);
    }
    lab.cairn("vpn --name worker").assert_failed(1, "the name worker is taken");
    lab.cairn("node remove operator").json();
    await_peers(first, &[first, worker]);
    assert_eq!(worker.peers().len(), 1);
}
