//! The API server's audit log, as the owner reads it.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_kube::{Paths, audit};
use serde_json::{Value, json};

use super::{CLUSTERS, Cluster};
use crate::support::netns::eventually;

const WORD: &str = "a-word-that-no-log-may-hold";

#[test]
fn it_names_callers_and_holds_neither_bodies_nor_noise() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let kubeconfig = worker.kubernetes().kubelet_kubeconfig();
    let kubelet = |line: &str| lab.kubectl_on(&worker.host, &kubeconfig, line, "");
    let lease = json!({ "apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": { "name": "audited" } });
    lab.kubectl("create --validate=false --filename=-", &lease.to_string()).text();
    lab.kubectl("get events", "").text();
    lab.kubectl("get --raw=/livez", "").text();
    let stranger = format!("--server=https://{}:6443 --insecure-skip-tls-verify --token=none", first.address);
    let line = format!("{stranger} get --raw=/api/v1/secrets?word={WORD}");
    lab.kubectl_on(&lab.desk, &lab.path("no.kubeconfig"), &line, "").assert_failed(1, "logged in");
    kubelet("get node worker").text();
    kubelet("delete node first --dry-run=server").assert_failed(1, "Forbidden");
    lab.kubectl(&format!("create secret generic audited --from-literal=word={WORD}"), "").text();
    lab.kubectl("get secret audited --output=json", "").text();
    lab.kubectl("delete secret audited --wait=false", "").text();

    let mut text = String::new();
    let events =
        |text: &str| -> Vec<Value> { text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect() };
    let is_on = |event: &Value, resource: &str| event["objectRef"]["resource"] == resource;
    eventually("the audit log has the Secret's deletion", || {
        text = lab.cairn("logs first kube-audit").json()["logs"]["kube-audit"].as_str().unwrap().to_owned();
        events(&text).iter().any(|event| is_on(event, "secrets") && event["verb"] == "delete")
    });
    let events = events(&text);
    let has = |user: &str, verb: &str, resource: &str| {
        events.iter().any(|event| event["user"]["username"] == user && event["verb"] == verb && is_on(event, resource))
    };
    assert!(has("cairn:owner", "create", "secrets") && has("cairn:owner", "get", "secrets"), "{text}");
    assert!(has("system:node:worker", "delete", "nodes") && !has("system:node:worker", "get", "nodes"), "{text}");
    assert!(!text.contains(WORD) && !text.contains(&BASE64_STANDARD.encode(WORD)));
    for event in &events {
        assert!(event["level"] == "Metadata" && event["stage"] != "RequestReceived", "{event}");
        let is_chatter = (is_on(event, "leases") || is_on(event, "events")) && event["verb"] != "delete";
        assert!(!is_chatter && !event["requestURI"].as_str().unwrap().starts_with("/livez"), "{event}");
    }
}

#[test]
fn the_latest_events_are_whole_bounded_and_span_a_rotation() {
    let root = tempfile::tempdir().unwrap();
    let paths = Paths::under(root.path());
    assert_eq!(audit::recent(&paths).unwrap(), None);
    fs::create_dir_all(paths.audit()).unwrap();
    for (name, text) in [
        ("audit-2026-01-01T00-00-00.000.log", "oldest\n".to_owned()),
        ("audit-2026-02-01T00-00-00.000.log", "older\n".repeat(300_000)),
        ("audit.log", "newest\n".to_owned()),
    ] {
        fs::write(paths.audit().join(name), text).unwrap();
    }
    let text = audit::recent(&paths).unwrap().unwrap();
    assert!(text == "older\n".repeat(((1 << 20) - 7) / 6) + "newest\n", "{} bytes from {text:.20?}", text.len());
}
