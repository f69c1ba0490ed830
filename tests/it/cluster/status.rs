//! `cairn status` on a cluster that does not work.

use cairn_model::Ranges;
use serde_json::{Value, json};

use super::trial::Cluster;
use crate::net::probes::dnsmasq;
use crate::support::cluster::{Fault, Ran};
use crate::support::netns::eventually;

#[test]
fn dns_serves_only_once_it_answers() {
    let Cluster { lab, first, .. } = &Cluster::new();
    let problem = || lab.cairn("status").json()["dns_problem"].as_str().unwrap_or_default().to_owned();
    let kubectl = |line: &str| {
        lab.kubectl(&format!("--namespace=kube-system {line}"), "").text();
    };
    let placed = json!({ "spec": { "nodeName": "worker" } });
    let create = |app: &str| kubectl(&format!("run {app} --image=none --labels=k8s-app={app} --overrides={placed}"));
    let ready = json!({ "status": { "conditions": [{ "type": "Ready", "status": "True" }] } });
    let make_ready = |pod: &str| kubectl(&format!("patch pod {pod} --subresource=status --type=merge --patch={ready}"));
    kubectl("create serviceaccount default");
    create("kube-dns");
    create("kube-proxy");
    assert_eq!(problem(), "no pod of CoreDNS is ready");
    make_ready("kube-dns");
    assert!(problem().starts_with("CoreDNS does not answer"), "its status may be from before a power cut");

    let address = Ranges::default().dns();
    first.host.run(&format!("ip address add {address}/32 dev lo"));
    let record = "--host-record=kubernetes.default.svc.cluster.local,10.96.0.1";
    let _server = dnsmasq(&first.host, &[record]);
    eventually("only kube-proxy is left", || problem() == "kube-proxy is not ready on worker");
    make_ready("kube-proxy");
    assert_eq!(problem(), "");
}

#[test]
fn after_a_power_cut_nothing_passes_for_healthy() {
    let Cluster { lab, first, worker, .. } = &Cluster::new();
    let status = || lab.cairn("status");
    // The registry has yet to notice.
    worker.power_off();
    assert_unhealthy(&status(), "worker", "no heartbeats");

    worker.inject("start_runtime", Fault::Fail);
    lab.power_on(worker);
    worker.await_console("start_runtime was told to fail");
    eventually("the worker says why", || status().stdout.contains("start_runtime was told to fail"));
    assert_unhealthy(&status(), "worker", "has not finished its boot");
    worker.clear("start_runtime");
    eventually("the worker is healthy", || row(&status(), "worker")["healthy"] == true);

    worker.power_off();
    first.inject("kubeadm-ApiServer", Fault::Hang);
    lab.power_cycle(first);
    first.await_call("kubeadm-ApiServer");
    let ran = status();
    ran.assert_failed(1, "the Kubernetes API is down");
    assert_unhealthy(&ran, "worker", "no heartbeats");
    assert_unhealthy(&ran, "first", "");
}

fn row(status: &Ran, name: &str) -> Value {
    let result: Value = serde_json::from_str(&status.stdout).unwrap_or_else(|_| panic!("{status:#?}"));
    result["nodes"].as_array().unwrap().iter().find(|row| row["name"] == name).unwrap().clone()
}

#[track_caller]
fn assert_unhealthy(status: &Ran, name: &str, cause: &str) {
    let row = row(status, name);
    assert!(row["healthy"] == false && row["ready"] == false, "{row:#}");
    assert!(row["problem"].as_str().is_some_and(|problem| problem.contains(cause)), "{row:#}");
}
