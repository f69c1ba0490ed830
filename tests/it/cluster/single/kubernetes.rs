//! What the API server refuses because of Cairn's settings.

use serde_json::json;

use super::Cluster;
use crate::cluster::create_privileged_pod;

pub fn pod_security_is_baseline(Cluster { lab, .. }: &Cluster) {
    create_privileged_pod(lab).assert_failed(1, "violates PodSecurity \"baseline");
    lab.kubectl("run ordinary --image=none --dry-run=server", "").text();
}

pub fn a_kubelet_states_only_its_own_name_and_address(Cluster { lab, first, worker, .. }: &Cluster) {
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
}
