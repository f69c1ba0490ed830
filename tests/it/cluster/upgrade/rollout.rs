//! The rollout itself, whose client is killed twice.

use std::fs;

use cairn_api as api;
use cairn_model::ClusterFile;
use serde_json::json;
use tonic::Code;

use super::{Cluster, MEMBER};
use crate::support::cluster::{Lab, Node, assert_code};

pub(super) fn it_waits_for_a_budget_resumes_and_keeps_quorum(cluster: &Cluster) {
    let Cluster { lab, planes: [first, second, third], worker, old, new, reboots, .. } = cluster;
    guard_a_pod(lab, second);
    change_the_addons(lab);
    let mut client = lab.start(&cluster.upgrade_line());
    cluster.attend(&mut client, |client| client.stderr().contains("disruption budget"));
    assert_eq!(*reboots.borrow(), ["first"]);
    assert_eq!(cluster.kubernetes_node(second)["spec"]["unschedulable"], true);
    assert_eq!(cluster.slots(second).other, "");
    drop(client);

    let hold = api::HoldNodeRequest { node_id: third.id().to_string() };
    assert_code(lab.run(cluster.client(first).hold_node(hold)), Code::FailedPrecondition, "second must end first");
    lab.cairn(&format!("upgrade --retire {}", old.accepted.name)).assert_failed(1, "second runs");
    lab.kubectl("-n kube-system get pod guarded", "").text();
    the_old_image_is_still_accepted(cluster);
    lab.kubectl("-n kube-system delete poddisruptionbudget guard", "").text();

    let mut client = lab.start(&cluster.upgrade_line());
    cluster.attend(&mut client, |_| reboots.borrow().len() == 2);
    drop(client);
    // The number is for workers alone, and each reboot checks that no other node is down.
    let ran = cluster.run(&format!("{} --max-unavailable 3", cluster.upgrade_line()));
    let result = ran.json();
    the_addons_are_renewed_and_keep_the_owners_changes(lab, &ran.stderr);
    assert_eq!(*reboots.borrow(), ["first", "second", "third", "worker"]);
    lab.kubectl("-n kube-system get pod guarded", "").assert_failed(1, "not found");
    lab.cairn(&format!("backup --check {}", result["backup"].as_str().unwrap())).json();

    for node in cluster.nodes() {
        cluster.assert_runs(node, new);
        let console = node.log("console");
        assert!(console.contains("this slot is committed"), "{console}");
        assert!(node.name == worker.name || !console.contains("locked"), "{} needed more than its TPM", node.name);
    }
    let kept = lab.kubectl("get configmaps --output=name", "");
    for name in cluster.written.borrow().iter() {
        assert!(kept.text().lines().any(|line| line == format!("configmap/{name}")), "{name} is lost");
    }

    assert!(cluster.planes.iter().any(|node| node.calls().iter().any(|call| call == "kubeadm-Upgrade")));
    assert_eq!(ClusterFile::parse(&fs::read(lab.path("cluster.toml")).unwrap()).unwrap().kubernetes, new.kubernetes);
    assert_eq!(lab.policy().images, [old.accepted.clone(), new.accepted.clone()]);
    assert_eq!(lab.cairn("apply --dry-run").json()["changed"], false);
}

fn change_the_addons(lab: &Lab) {
    // As an earlier agent would have written it.
    let earlier = json!({
        "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": { "name": "cairn:coredns" },
        "rules": [{ "apiGroups": [""], "resources": ["services"], "verbs": ["list"] }],
    });
    lab.kubectl("apply --server-side --field-manager=cairn --filename=-", &earlier.to_string()).text();
    lab.kubectl(r#"-n kube-system patch configmap coredns --patch={"data":{"Corefile":"ours"}}"#, "").text();
    lab.kubectl("-n kube-system delete daemonset kube-proxy", "").text();
    lab.kubectl("annotate storageclass cairn-local storageclass.kubernetes.io/is-default-class-", "").text();
    lab.kubectl("delete validatingadmissionpolicybinding cairn-mirror-pods", "").text();
}

fn the_addons_are_renewed_and_keep_the_owners_changes(lab: &Lab, said: &str) {
    assert!(lab.kubectl("get clusterrole cairn:coredns --output=yaml", "").text().contains("endpointslices"));
    lab.kubectl("get validatingadmissionpolicybinding cairn-mirror-pods", "").text();
    assert_eq!(
        lab.kubectl("-n kube-system get configmap coredns --output=json", "").json()["data"]["Corefile"],
        "ours"
    );
    lab.kubectl("-n kube-system get daemonset kube-proxy", "").assert_failed(1, "not found");
    assert!(!lab.kubectl("get storageclass cairn-local --output=yaml", "").text().contains("is-default-class"));
    let kept: Vec<_> = said.lines().filter_map(|line| Some(line.split_once("of yours: ")?.1)).collect();
    assert_eq!(kept, ["the DaemonSet kube-proxy", "the ConfigMap coredns"]);
}

fn the_old_image_is_still_accepted(cluster: &Cluster) {
    let Cluster { lab, worker, old, .. } = cluster;
    worker.power_off();
    lab.boot_from_disk(worker, false);
    worker.await_console(MEMBER);
    assert_eq!(cluster.slots(worker).running, old.root_hash.to_string());
}

/// No controller runs to count the pods, so the budget allows no disruption.
fn guard_a_pod(lab: &Lab, node: &Node) {
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": "guarded", "labels": { "app": "guarded" } },
        "spec": {
            "nodeName": node.name,
            "terminationGracePeriodSeconds": 0,
            "containers": [{ "name": "it", "image": "none" }],
        },
    });
    lab.kubectl("-n kube-system create serviceaccount default", "").text();
    lab.kubectl("-n kube-system create --validate=false --filename=-", &pod.to_string()).text();
    let running = json!({ "status": { "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] } });
    lab.kubectl(&format!("-n kube-system patch pod guarded --subresource=status --type=merge --patch={running}"), "")
        .text();
    lab.kubectl("-n kube-system create poddisruptionbudget guard --selector=app=guarded --min-available=1", "").text();
}
