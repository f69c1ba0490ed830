//! What a node is told, and what becomes of it, with no packets.

use cairn_api::{self as api, NetworkRules};
use cairn_host::net::attachments::Attachment;
use cairn_kube::network_policy::compile;
use prost::Message;
use serde_json::{Value, json};

use super::world::{World, namespace, only, pod, policy, role};

fn script(rules: &NetworkRules, pods: &[(&str, &str)]) -> String {
    let attach = |((uid, address), link): (&(&str, &str), u32)| Attachment {
        link,
        uid: uid.to_string(),
        address: address.parse().unwrap(),
    };
    compile(rules, &pods.iter().zip(7..).map(attach).collect::<Vec<_>>())
}

#[test]
fn only_a_running_pod_in_its_own_nodes_range_is_a_peer() {
    let is_peer = |change: fn(&mut Value)| {
        let mut client = pod("default", "client", "10.32.1.3");
        change(&mut client);
        let world = World(vec![pod("default", "db", "10.32.0.3"), client, only("client", "db")]);
        !world.rules("a").sets[0].bounds.is_empty()
    };
    assert!(is_peer(|_| ()));
    assert!(is_peer(|pod| pod["metadata"]["deletionTimestamp"] = "not even a date".into()));
    assert!(!is_peer(|pod| pod["status"]["podIP"] = "10.32.0.9".into()));
    assert!(!is_peer(|pod| pod["status"]["podIP"] = "192.0.2.1".into()));
    assert!(!is_peer(|pod| pod["spec"]["nodeName"] = "unregistered".into()));
    assert!(!is_peer(|pod| pod["spec"]["hostNetwork"] = true.into()));
    assert!(!is_peer(|pod| pod["status"]["phase"] = "Succeeded".into()));
    assert!(!is_peer(|pod| pod["status"]["phase"] = "Failed".into()));
}

#[test]
fn a_namespace_that_is_not_seen_yet_matches_no_selector() {
    let others = json!({ "matchExpressions": [{ "key": "banned", "operator": "DoesNotExist" }] });
    let spec = json!({ "ingress": [{ "from": [{ "namespaceSelector": others }] }] });
    let pods = [pod("default", "db", "10.32.0.3"), pod("new", "client", "10.32.1.3")];
    let world = World(vec![policy("default", "db", spec)]).with(pods);
    assert!(world.rules("a").sets[0].bounds.is_empty());
    assert!(!world.with([namespace("new", json!({}))]).rules("a").sets[0].bounds.is_empty());
}

#[test]
fn no_name_reaches_a_node_and_no_text_its_script() {
    const TEXT: &str = "telltale\" } flush ruleset";
    let spec =
        json!({ "ingress": [{ "from": [{ "podSelector": role(TEXT) }], "ports": [{ "port": TEXT }, { "port": 1 }] }] });
    let (mut db, mut client) = (pod(TEXT, TEXT, "10.32.0.3"), pod(TEXT, "client", "10.32.1.3"));
    client["metadata"]["labels"]["role"] = TEXT.into();
    db["metadata"]["uid"] = "own-uid".into();
    let rules = World(vec![db, client, policy(TEXT, TEXT, spec)]).rules("a");
    let message = String::from_utf8_lossy(&rules.encode_to_vec()).into_owned();
    assert!(message.contains("own-uid") && !message.contains("telltale") && !message.contains("client"), "{message}");
    let script = script(&rules, &[("own-uid", "10.32.0.3")]);
    assert!(script.contains("10.32.1.3") && !script.contains("own-uid"), "{script}");
}

#[test]
fn more_grants_make_no_chain_longer() {
    let longest_chain = |count: u32| {
        let rule =
            |n| json!({ "from": [{ "ipBlock": { "cidr": format!("192.0.2.{n}/32") } }], "ports": [{ "port": n }] });
        let spec = json!({ "ingress": (1..=count).map(rule).collect::<Vec<_>>() });
        let rules = World(vec![pod("default", "db", "10.32.0.3"), policy("default", "many", spec)]).rules("a");
        let script = script(&rules, &[("db", "10.32.0.3")]);
        script.split("\nchain ").skip(1).map(|chain| chain.lines().count()).max().unwrap()
    };
    assert_eq!(longest_chain(1), longest_chain(250));
}

#[test]
fn a_pod_with_too_many_rules_is_closed_and_its_neighbour_is_not() {
    let pods = [("greedy", "10.32.0.3"), ("modest", "10.32.0.4")];
    let ports: Vec<_> = (1..20_000).map(|first| json!({ "port": first, "endPort": first + 20_000 })).collect();
    let greedy = policy("default", "greedy", json!({ "podSelector": role("greedy"), "ingress": [{ "ports": ports }] }));
    let world = World(pods.map(|(name, address)| pod("default", name, address)).into());
    let script = script(&world.with([greedy, only("greedy", "modest")]).rules("a"), &pods);
    assert!(!script.contains("dport") && script.contains("ip saddr { 10.32.0.3 } accept"), "{script:.4000}");
    assert!(script.contains("oif vmap { 8 : goto c1, 7 : goto c2 }"), "{script:.4000}");
}

#[test]
fn a_namespace_with_too_many_rules_closes_its_own_pods_and_no_others() {
    let ports: Vec<_> = (1..=20_000).map(|port| json!({ "port": port })).collect();
    let world = World(vec![
        policy("crowded", "many", json!({ "ingress": [{ "ports": ports }] })),
        pod("crowded", "last", "10.32.0.3"),
        pod("default", "db", "10.32.0.4"),
        only("client", "db"),
    ]);
    let crowd = (2..112).map(|n| pod("crowded", &format!("first-{n}"), &format!("10.32.1.{n}")));
    let rules = world.with(crowd).rules("a");
    let grants = rules.pods.iter().map(|pod| (pod.uid.as_str(), pod.ingress.as_ref().unwrap().grants.len()));
    assert_eq!(grants.collect::<Vec<_>>(), [("last", 0), ("db", 1)]);
}

#[test]
fn a_message_that_makes_no_sense_allows_nothing() {
    let grant = |peers, first_port, last_port| api::Grant { peers, protocol: 6, first_port, last_port };
    let grants = vec![grant(9, 1, 1), grant(0, 1, u32::MAX), grant(0, 9, 3), grant(1, 2, 2)];
    let pods = vec![api::PodRules { uid: "db".into(), ingress: Some(api::Filter { grants }), ..Default::default() }];
    let sets = [vec![0, 9], vec![9, 3, 4]].map(|bounds| api::AddressSet { bounds }).into();
    let script = script(&NetworkRules { pods, sets }, &[("db", "10.32.0.3")]);
    assert!(script.contains("7 : goto") && !script.contains("saddr {"), "{script}");
}
