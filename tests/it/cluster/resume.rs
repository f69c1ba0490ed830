//! An Init and a Join that meet every kind of interruption, and end well all the same.

use std::fs;
use std::io::Read;
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;

use cairn_model::{ClusterSecrets, Role, ports};
use serde_json::{Value, json};
use tonic::Code;

use crate::support::cluster::{Fault, Lab, Node, Owner, assert_code};
use crate::support::netns::eventually;

#[test]
fn init_and_join_resume_after_every_interruption() {
    let lab = Lab::with("--conformance");
    // It is told to join itself, as where all machines share one configuration.
    let first = lab.machine("first", lab.tpm(), "--join 192.0.2.1");
    let init = format!("init {}", first.address);
    let result = interrupt(&lab, &first, Role::ControlPlane, &init, "kubeadm-ApiServer");
    assert_eq!(result["kubeconfig"], json!(lab.path("kubeconfig")));
    assert_eq!(fs::metadata(lab.path("kubeconfig")).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(first.calls().iter().filter(|call| *call == "kubeadm-Etcd").count(), 1);
    a_second_init_is_refused(&lab, &first);

    let other = lab.pristine("other");
    lab.cairn(&format!("init {}", other.address)).assert_failed(1, "has a cluster already");
    lab.assert_untouched(&other);

    let worker = lab.machine("worker", lab.tpm(), "");
    interrupt(&lab, &worker, Role::Worker, &format!("node add {}", worker.address), "kubeadm-Join");
    let promote = format!("node add {} --role control-plane", worker.address);
    lab.cairn(&promote).assert_failed(1, "keeps its role for life");
    assert_eq!(lab.kubectl("get nodes -o name", "").text(), "node/first\nnode/worker\n");
    assert_eq!(first.stored().len(), 2);

    super::create_privileged_pod(&lab).text();
}

/// Runs `command` through each interruption in turn, and returns its result. `last` is a late step.
fn interrupt(lab: &Lab, node: &Node, role: Role, command: &str, last: &str) -> Value {
    node.inject("format_state", Fault::Hang);
    node.inject("start_runtime", Fault::Fail);
    node.inject(last, Fault::Hang);

    // The node is late, a connection is closed, and then the client is killed.
    let client = lab.start(command);
    eventually("the client waits", || client.stderr().contains("Waiting for the node"));
    hang_up_mid_handshake(node);
    node.restart_agent();
    node.await_call("format_state");
    assert_eq!(node.calls(), ["format_state"]);
    assert_eq!(lab.quoted_register(node), lab.computed_register(node, Some(role)));
    drop(client);
    if role == Role::ControlPlane {
        let other = lab.pristine("other");
        lab.cairn(&format!("init {}", other.address)).assert_failed(1, "has begun a cluster at 192.0.2.1");
        lab.assert_untouched(&other);
    }

    // A step fails: first with nowhere to put the logs, then with some that the node cannot read.
    fs::remove_dir_all(lab.path("logs")).ok();
    fs::write(lab.path("logs"), "in the way").unwrap();
    node.clear("format_state");
    let cause = "starting containerd: start_runtime was told to fail";
    let failed = lab.cairn(command);
    failed.assert_failed(1, cause);
    failed.assert_failed(1, "could not be collected");
    fs::remove_file(lab.path("logs")).unwrap();
    node.inject("pod_logs", Fault::Fail);
    let (failed, file) = (lab.cairn(command), lab.path(&format!("logs/{}.log", node.id())));
    failed.assert_failed(1, cause);
    failed.assert_failed(1, file.to_str().unwrap());
    assert!(fs::read_to_string(file).unwrap().contains(cause));
    node.await_console(cause);
    node.clear("start_runtime");

    // The agent is killed under a client that follows it.
    node.await_call(last);
    let client = lab.start(command);
    eventually("the client follows", || client.stderr().contains("passes the policy"));
    node.restart_agent();
    node.clear(last);
    let result = client.finish().json();

    let owner = lab.owner();
    for (field, value) in [
        ("name", json!(node.name)),
        ("role", json!(role)),
        ("node_id", json!(node.id())),
        ("cluster_id", json!(owner.cluster())),
        ("owner_id", json!(owner.key.public().owner_id())),
        ("assurance", json!("tpm")),
        ("image", json!("v1")),
    ] {
        assert_eq!(result[field], value, "{field}");
    }
    assert_eq!(result["pcrs"]["sha256"]["15"], json!(lab.computed_register(node, Some(role))));

    // The reply was lost.
    let calls = node.calls();
    assert_eq!(lab.cairn(command).json(), result);
    assert_eq!(node.calls(), calls);
    result
}

/// As a load balancer does that has no target yet.
fn hang_up_mid_handshake(node: &Node) {
    let address = node.address;
    node.host.run(&format!("ip address add {address}/24 dev eth0"));
    node.host.run("ip link set eth0 up");
    let listener = node.host.enter(|| TcpListener::bind((address, ports::AGENT)).unwrap());
    listener.set_nonblocking(true).unwrap();
    eventually("the client begins a handshake", || {
        listener.accept().is_ok_and(|(mut connection, _)| connection.read_exact(&mut [0]).is_ok())
    });
}

fn a_second_init_is_refused(lab: &Lab, node: &Node) {
    let (owner, calls) = (lab.owner(), node.calls());
    let ours = lab.attest(node, Some(&owner.credentials())).0;
    let sibling = Owner { secrets: ClusterSecrets::random(), ..owner.clone() };
    for other in [&sibling, &Owner::random()] {
        let theirs = lab.attest(node, Some(&other.credentials())).0;
        assert_code(lab.init(&theirs, lab.init_request(other, node)), Code::Unauthenticated, "another cluster");
    }
    let other_secrets = lab.init(&ours, lab.init_request(&sibling, node));
    assert_code(other_secrets, Code::FailedPrecondition, "already a control-plane of lab");
    let mut changed = lab.init_request(&owner, node);
    changed.spec.as_mut().unwrap().conformance = false;
    assert_code(lab.init(&ours, changed), Code::FailedPrecondition, "another cluster.toml");
    assert_eq!(lab.quoted_register(node), lab.computed_register(node, Some(Role::ControlPlane)));
    assert_eq!(node.calls(), calls);
}
