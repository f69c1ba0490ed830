//! What the API server refuses because of Cairn's settings.

use serde_json::json;

use super::{CLUSTERS, Cluster};
use crate::support::cluster::Node;

#[test]
fn pod_security_is_baseline() {
    let Cluster { lab, .. } = &*CLUSTERS.shared();
    let privileged = lab.kubectl("run privileged --image=none --privileged --dry-run=server", "");
    privileged.assert_failed(1, "violates PodSecurity \"baseline");
    lab.kubectl("run ordinary --image=none --dry-run=server", "").text();
}

/// The cluster lists `default`.
#[test]
fn a_tenant_gets_no_pod_or_volume_on_a_control_plane() {
    let Cluster { lab, .. } = &*CLUSTERS.shared();
    const REFUSAL: &str = "may run pods on a control plane";
    let line =
        format!("run prying --image=none --dry-run=server --overrides={}", json!({ "spec": { "nodeName": "first" } }));
    lab.kubectl(&line, "").text();
    lab.kubectl("--namespace=kube-public create serviceaccount default", "").text();
    lab.kubectl(&format!("--namespace=kube-public {line}"), "").assert_failed(1, REFUSAL);

    let annotations = json!({
        "volume.kubernetes.io/selected-node": "first",
        "volume.kubernetes.io/storage-provisioner": "cairn.io/local",
    });
    let claim = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": { "name": "prying", "annotations": annotations },
        "spec": { "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "16Mi" } } },
    });
    lab.kubectl("--namespace=kube-public create --validate=false --filename=-", &claim.to_string()).text();
    crate::support::netns::eventually("the claim is refused", || {
        lab.kubectl("--namespace=kube-public get events -o json", "").text().contains(REFUSAL)
    });
    lab.kubectl("--namespace=kube-public delete pvc prying --wait=false", "").text();
}

#[test]
fn a_pod_cannot_ask_for_the_tpm() {
    let Cluster { lab, .. } = &*CLUSTERS.shared();
    let device = json!({ "spec": { "volumes": [{ "name": "tpm", "hostPath": { "path": "/dev/tpmrm0" } }] } });
    let line = format!("run prying --image=none --dry-run=server --overrides={device}");
    lab.kubectl(&line, "").assert_failed(1, "hostPath volumes");
}

#[test]
fn a_kubelet_states_only_its_own_name_and_address() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let kubeconfig = worker.kubernetes().kubelet_kubeconfig();
    let kubelet = |line: &str, input: &str| lab.kubectl_on(&worker.host, &kubeconfig, line, input);
    let state = |kind: &str, address: &str| {
        let mut node = kubelet("get node worker -o json", "").json();
        node["status"]["addresses"] = json!([{ "type": kind, "address": address }]);
        kubelet("replace --validate=false --raw=/api/v1/nodes/worker/status --filename=-", &node.to_string())
    };
    let (own, other) = (worker.record().addresses.mesh.to_string(), first.record().addresses.mesh.to_string());
    state("InternalIP", &own).text();
    for (kind, address) in [("InternalIP", other.as_str()), ("ExternalIP", &own), ("Hostname", "first")] {
        state(kind, address).assert_failed(1, "only its own name and mesh address");
    }
    let impostor = json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "impostor" } });
    kubelet("create --validate=false --filename=-", &impostor.to_string()).assert_failed(1, "not allowed to modify");
    kubelet("label node first taken=yes", "").assert_failed(1, "Forbidden");
    kubelet("label node worker --overwrite kubernetes.io/hostname=worker", "").text();
    kubelet("label node worker --overwrite kubernetes.io/hostname=first", "").assert_failed(1, "only its own name");
}

#[test]
fn only_a_control_plane_has_mirror_pods() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let create = |node: &Node| {
        let uid = &lab.kubectl(&format!("get node {} -o json", node.name), "").json()["metadata"]["uid"];
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": "dns",
                "namespace": "kube-system",
                "labels": { "k8s-app": "kube-dns" },
                "annotations": { "kubernetes.io/config.mirror": "1" },
                "ownerReferences": [{ "apiVersion": "v1", "kind": "Node", "name": node.name, "uid": uid, "controller": true }],
            },
            "spec": { "nodeName": node.name, "containers": [{ "name": "dns", "image": "none" }] },
        });
        let line = "create --validate=false --dry-run=server --filename=-";
        lab.kubectl_on(&node.host, &node.kubernetes().kubelet_kubeconfig(), line, &pod.to_string())
    };
    create(first).text();
    create(worker).assert_failed(1, "a worker may not create pods");
}

#[test]
fn a_pod_has_a_limit_on_processes() {
    let Cluster { worker, .. } = &*CLUSTERS.shared();
    let settings = std::fs::read(worker.kubernetes().kubelet_config()).unwrap();
    assert_eq!(serde_json::from_slice::<serde_json::Value>(&settings).unwrap()["podPidsLimit"], 4096);
}
