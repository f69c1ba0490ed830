//! Pods that come and go, an agent that restarts, and Services in between.

use std::fs;
use std::sync::Arc;

use cairn_kube::network_policy::{enforce, hold_new_pods};
use serde_json::json;
use tokio::sync::watch;

use super::world::{Nodes, World, only, pod, policy, role};
use crate::net::cluster::{declare, feed};
use crate::net::probes::{Datagrams, assert_closed, assert_open, serve};

#[test]
fn a_pod_is_held_until_it_has_rules_and_a_restart_changes_nothing() {
    let nodes = Nodes::new();
    let (node, remote, root) = (nodes.host("a"), &nodes.cluster.b.pod, nodes.root("a"));
    let start_agent = || {
        node.block_on(hold_new_pods()).unwrap();
        let rules = Arc::new(watch::Sender::default());
        let (root, followed) = (root.clone(), rules.clone());
        (rules, node.spawn(async move { enforce(&root, &followed, || {}).await }))
    };
    let (rules, agent) = start_agent();
    let db = nodes.attach("db", "10.32.0.3");
    [&db.host, remote, node].into_iter().for_each(|host| serve(host, &[80]));
    assert_open(node, "10.32.0.3:80");
    assert_closed(remote, "10.32.0.3:80");
    assert_closed(&db.host, "10.32.1.2:80");
    assert_closed(&db.host, "10.64.0.1:80");

    // The rules come before the pod, and need no address in its status.
    let mut late = pod("default", "late", "10.32.0.4");
    late["status"] = json!({ "phase": "Pending" });
    let pods = [pod("default", "db", "10.32.0.3"), pod("default", "client", "10.32.1.2"), late];
    rules.send_replace(Some(World(vec![only("client", "db")]).with(pods).rules("a")));
    assert_open(remote, "10.32.0.3:80");
    let late = nodes.attach("late", "10.32.0.4");
    assert_open(&late.host, "10.32.1.2:80");

    agent.abort();
    let _restarted = start_agent();
    let unknown = nodes.attach("unknown", "10.32.0.5");
    assert_closed(&unknown.host, "10.32.1.2:80");
    assert_closed(&late.host, "10.32.0.3:80");
    assert_open(remote, "10.32.0.3:80");
    assert_open(&late.host, "10.32.1.2:80");
}

#[test]
fn a_pod_inherits_nothing_with_an_address() {
    let nodes = Nodes::new();
    let (old, db) = (nodes.attach("old", "10.32.0.3"), nodes.attach("db", "10.32.1.3"));
    let world = World(vec![pod("default", "db", "10.32.1.3"), only("old", "db"), only("nobody", "new")]);
    let with_old = world.with([pod("default", "old", "10.32.0.3")]);
    nodes.apply(&with_old);
    let (server, caller) = (Datagrams::bind(&db.host, "10.32.1.3:7"), Datagrams::bind(&old.host, "10.32.0.3:7"));
    caller.send("question", "10.32.1.3:7");
    server.assert_receives("question");
    server.send("answer", "10.32.0.3:7");
    caller.assert_receives("answer");

    // The old result stays, as it does after a power cut, and both nodes still track the flow.
    let result = old.detach(nodes.host("a"));
    fs::write(result.with_file_name("cut-short"), "{").unwrap();
    let new = nodes.attach("new", "10.32.0.3");
    let heir = Datagrams::bind(&new.host, "10.32.0.3:7");
    let assert_cut_off = || {
        server.send("late answer", "10.32.0.3:7");
        heir.assert_silent();
        heir.send("as the old pod", "10.32.1.3:7");
        server.assert_silent();
    };
    assert_cut_off();
    // Kubernetes knows the new pod, and still has the address in the old one's status.
    let mut pending = pod("default", "new", "10.32.0.3");
    pending["status"] = json!({});
    nodes.apply(&with_old.with([pending.clone()]));
    assert_cut_off();
    nodes.apply(&world.with([pending]));
    assert_cut_off();

    nodes.apply(&world.with([pod("default", "new", "10.32.0.3"), only("new", "db")]));
    heir.send("as itself", "10.32.1.3:7");
    server.assert_receives("as itself");
    server.send("answer", "10.32.0.3:7");
    heir.assert_receives("answer");
}

#[test]
fn a_service_hides_neither_end_and_a_forged_source_gains_nothing() {
    let nodes = Nodes::new();
    let (a, b) = (&nodes.cluster.a, &nodes.cluster.b);
    let ends = [("db", "10.32.0.3"), ("client", "10.32.1.3"), ("stranger", "10.32.1.4")];
    let [db, client, stranger] = ends.map(|(name, address)| nodes.attach(name, address));
    let neighbours = json!({ "ipBlock": { "cidr": "192.0.2.0/24", "except": ["192.0.2.64/26"] } });
    let inwards = json!({
        "podSelector": role("db"),
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{ "from": [{ "podSelector": role("client") }, neighbours] }],
    });
    let rule = json!({ "to": [{ "podSelector": role("db") }], "ports": [{ "port": 8080 }] });
    let outwards = json!({ "podSelector": role("client"), "egress": [rule] });
    let policies = [policy("default", "in", inwards), policy("default", "out", outwards)];
    nodes.apply(&World(ends.map(|(name, address)| pod("default", name, address)).into()).with(policies));
    serve(&db.host, &[80, 8080]);

    // As kube-proxy, which masquerades a pod only when it calls itself.
    let services = "table ip kube-proxy {
        chain arriving {
            type nat hook prerouting priority -100;
            ip daddr 10.96.0.7 tcp dport 80 dnat to 10.32.0.3:8080
            ip daddr 10.96.0.7 tcp dport 8080 dnat to 10.32.0.3:80
            tcp dport 30001 dnat to 10.32.0.3:8080
        }
        chain leaving { type nat hook postrouting priority 100; ip saddr 10.32.0.3 ip daddr 10.32.0.3 masquerade; }
    }\n";
    for node in [a, b] {
        feed(node.host.command("nft").args(["-f", "-"]), services);
    }
    assert_eq!(assert_open(&client.host, "10.96.0.7:80"), "10.32.1.3");
    assert_closed(&client.host, "10.96.0.7:8080");
    assert_closed(&stranger.host, "10.96.0.7:80");
    assert_open(&db.host, "10.96.0.7:80");

    // Masqueraded, the stranger would look like the pod's own node.
    a.add_service("tcp dport 30002", "10.32.0.3:8080");
    declare(&a.host, "node_ports = [30001, 30002]");
    let excepted = nodes.cluster.network.host("192.0.2.66/24");
    for port in [30001, 30002] {
        assert_open(&nodes.cluster.outside, &format!("192.0.2.10:{port}"));
        assert_closed(&excepted, &format!("192.0.2.10:{port}"));
    }
    assert_closed(&stranger.host, "10.64.0.1:30002");

    let receiver = Datagrams::bind(&db.host, "10.32.0.3:7");
    stranger.host.run("ip address add 10.32.1.3/32 dev lo");
    Datagrams::bind(&stranger.host, "10.32.1.3:0").send("as the client", "10.32.0.3:7");
    receiver.assert_silent();
}

#[test]
fn no_packet_slips_through_a_change() {
    let nodes = Nodes::new();
    let ends = [("db", "10.32.0.3"), ("client", "10.32.0.4"), ("stranger", "10.32.0.5")];
    let [db, client, stranger] = ends.map(|(name, address)| nodes.attach(name, address));
    let plain = World(ends.map(|(name, address)| pod("default", name, address)).into()).with([only("client", "db")]);
    // This numbers the chains otherwise.
    let other = plain.with([only("stranger", "client")]);
    nodes.apply(&plain);
    let receiver = Datagrams::bind(&db.host, "10.32.0.3:7");
    let sender = Datagrams::bind(&stranger.host, "0.0.0.0:0");
    std::thread::scope(|scope| {
        let changes = scope.spawn(|| {
            [&other, &plain].repeat(8).into_iter().for_each(|world| nodes.apply(world));
            nodes.host("a").block_on(hold_new_pods()).unwrap();
        });
        while !changes.is_finished() {
            sender.send("slipped", "10.32.0.3:7");
        }
    });
    Datagrams::bind(&client.host, "0.0.0.0:0").send("allowed", "10.32.0.3:7");
    receiver.assert_receives("allowed");
}
