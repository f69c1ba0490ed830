//! From the real API server, through both agents, to packets.

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::world::{Sandbox, namespace, pod, policy, role};
use crate::net::probes::{assert_closed, assert_open, await_closed, serve};
use crate::support::cluster::{Lab, Node};
use crate::support::netns::{PATIENCE, eventually, within};

#[test]
fn nodes_follow_the_api_server_and_keep_their_rules_without_it() {
    let lab = Lab::new();
    lab.list_for_control_planes("shop");
    let (first, worker) = (lab.founder("first"), lab.worker("worker"));
    let create =
        |object: Value| lab.kubectl("create --validate=false --filename=- -o json", &object.to_string()).json();
    // With the credentials of the pod's own kubelet.
    let state = |node: &Node, name: &str, status: Value| {
        let mut pod = lab.kubectl(&format!("-n shop get pod {name} -o json"), "").json();
        status.as_object().unwrap().iter().for_each(|(field, value)| pod["status"][field] = value.clone());
        let line = format!("replace --validate=false --raw=/api/v1/namespaces/shop/pods/{name}/status --filename=-");
        lab.kubectl_on(&node.host, &node.kubernetes().kubelet_kubeconfig(), &line, &pod.to_string()).text();
    };
    let at = |address: &str| json!({ "podIP": address, "podIPs": [{ "ip": address }] });
    let schedule = |node: &Node, name: &str, address: &str| {
        let mut pod = pod("shop", name, address);
        (pod["metadata"]["uid"], pod["spec"]["nodeName"]) = (Value::Null, node.name.as_str().into());
        let uid = create(pod)["metadata"]["uid"].as_str().unwrap().to_owned();
        state(node, name, at(address));
        uid
    };
    let start = |node: &Node, name: &str, address: &str| {
        Sandbox::attach(&node.host, &node.path(""), &schedule(node, name, address), address)
    };
    create(namespace("shop", json!({})));
    // No controller manager runs to make it.
    lab.kubectl("-n shop create serviceaccount default", "").text();
    let (db, near) = (start(&worker, "db", "10.32.1.3"), start(&worker, "near", "10.32.1.4"));
    let (client, stranger) = (start(&first, "client", "10.32.0.3"), start(&first, "stranger", "10.32.0.4"));
    const DB: &str = "10.32.1.3:80";
    serve(&db.host, &[80]);
    serve(&near.host, &[80]);
    assert_open(&client.host, DB);

    // Neither a date that few libraries take nor another node's address has any effect.
    state(&worker, "near", json!({ "startTime": "9999-12-31T23:59:59Z" }));
    schedule(&worker, "impostor", "10.32.0.4");
    create(policy("shop", "deny", json!({ "podSelector": role("db") })));
    await_closed(&client.host, DB);
    let roles = json!({ "matchExpressions": [{ "key": "role", "operator": "In", "values": ["client", "impostor"] }] });
    let peer = json!({ "namespaceSelector": { "matchLabels": { "open": "yes" } }, "podSelector": roles });
    create(policy("shop", "allow", json!({ "podSelector": role("db"), "ingress": [{ "from": [peer] }] })));
    assert_closed(&client.host, DB);
    lab.kubectl("label namespace shop open=yes", "").text();
    assert_open(&client.host, DB);
    assert_closed(&stranger.host, DB);

    first.signal(Some("kube-apiserver"), Signal::SIGKILL);
    worker.await_log("cannot follow its API server");
    assert_open(&client.host, DB);
    assert_closed(&stranger.host, DB);
    within(PATIENCE * 4, "the API server is back", || {
        lab.kubectl("-n shop label --overwrite pod near role=client", "").succeeded()
    });
    assert_open(&near.host, DB);
    lab.kubectl("-n shop delete pod client --force", "").text();
    await_closed(&client.host, DB);

    first.power_off();
    let runtime_starts = || worker.calls().iter().filter(|call| *call == "start_runtime").count();
    let before = runtime_starts();
    worker.restart_agent();
    eventually("the worker's agent is back", || runtime_starts() > before);
    let unknown = Sandbox::attach(&worker.host, &worker.path(""), "unknown", "10.32.1.5");
    assert_closed(&unknown.host, "10.32.1.4:80");
    assert_open(&near.host, DB);
}
