//! What the nodes measured, and who can claim them.

use std::fs;

use cairn_attest::Policy;
use cairn_kube::labels::{ASSURANCE, IMAGE};
use cairn_model::{AgentEvent, Identity};
use serde_json::Value;

use super::TwoNodes;
use crate::vm::lab::{cairn_in, eventually, image, run};

pub fn live_pcrs_equal_the_predicted(TwoNodes { lab, control_plane, worker, .. }: &TwoNodes) {
    let predicted = run(lab.cairn(&["image", "measure"]).arg(image())).json();
    // Both commands can be repeated, and answer with a fresh quote.
    for (node, command) in [(control_plane, &["init"][..]), (worker, &["node", "add"])] {
        let live = run(lab.cairn(command).arg(node.endpoint().to_string())).json();
        let pcr = |result: &Value, index: &str| result["pcrs"]["sha256"][index].as_str().unwrap().to_owned();
        for index in ["4", "9", "11"] {
            assert_eq!(pcr(&live, index), pcr(&predicted, index), "PCR {index} of {}", node.name());
        }

        let id = |name: &str| live[name].as_str().unwrap();
        let identity = Identity {
            owner: id("owner_id").parse().unwrap(),
            cluster: id("cluster_id").parse().unwrap(),
            node: id("node_id").parse().unwrap(),
            role: node.role,
        };
        let config = fs::read(lab.cluster().node_folder(node).join("config.toml")).unwrap();
        let computed = AgentEvent::replay(&[AgentEvent::Configuration(config), AgentEvent::Identity(identity)]);
        assert_eq!(pcr(&live, "15"), computed.to_string(), "PCR 15 of {}", node.name());
    }
}

pub fn nodes_carry_their_assurance_and_image(nodes: &TwoNodes) {
    let status = run(&mut nodes.lab.cairn(&["status"])).json();
    let selector = format!("--selector={ASSURANCE}=tpm,{IMAGE}={}", status["nodes"][0]["image"].as_str().unwrap());
    eventually(|| match nodes.get(&["nodes", &selector])["items"].as_array().unwrap().len() {
        2 => Ok(()),
        found => Err(format!("{found} nodes match {selector}")),
    });
}

pub fn a_second_init_is_refused(nodes: &TwoNodes) {
    let endpoint = nodes.control_plane.endpoint().to_string();
    let cluster_id = || run(&mut nodes.lab.cairn(&["init", &endpoint])).json()["cluster_id"].clone();
    let before = cluster_id();

    // The same policy, so that only the secrets differ.
    let other = nodes.lab.scratch.path().join("other");
    let mut new = cairn_in(&other, &["new", "local", "--endpoint", "127.0.0.1:6443", "--image"]);
    run(new.arg(image()).arg("--endorsement-ca").arg(nodes.lab.cluster().folder().join("ca/certificate.pem"))).text();
    run(&mut cairn_in(&other, &["init", &endpoint])).assert_fails(3, "the node has another owner");
    let policy = Policy::parse(&fs::read(other.join("policy.toml")).unwrap()).unwrap();
    fs::write(other.join("policy.toml"), Policy { owner_key: None, cluster_id: None, ..policy }.to_toml()).unwrap();
    run(&mut cairn_in(&other, &["init", &endpoint])).assert_fails(3, "not pristine: it is already control-plane");

    assert!(!other.join("kubeconfig").exists());
    assert_eq!(cluster_id(), before);
}

pub fn there_are_no_bootstrap_tokens(nodes: &TwoNodes) {
    let tokens = nodes.get(&["secrets", "--all-namespaces", "--field-selector=type=bootstrap.kubernetes.io/token"]);
    assert_eq!(tokens["items"].as_array().unwrap().len(), 0);
}
