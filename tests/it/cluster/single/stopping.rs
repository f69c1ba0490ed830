//! What the API server adds to the stopping of a node's pods.

use cairn_kube::client;
use cairn_kube::stopping::LIMITS;
use serde_json::json;

use super::{CLUSTERS, Cluster};
use crate::support::cri::{Runtime, container};

#[test]
fn pods_leave_their_services_and_end_by_priority_with_sidecars_last() {
    let Cluster { lab, worker, .. } = &*CLUSTERS.shared();
    let sidecar = |name: &str| json!({ "name": name, "image": "none:1", "restartPolicy": "Always" });
    let pod = |name: &str, class: &str| {
        let spec = json!({
            "nodeName": worker.name,
            "priorityClassName": class,
            "initContainers": [sidecar("proxy"), sidecar("shipper")],
            "containers": [{ "name": name, "image": "none:1" }],
        });
        json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": name }, "spec": spec }).to_string()
    };
    lab.kubectl("create namespace stopping", "").text();
    lab.kubectl("create serviceaccount default --namespace stopping", "").text();
    for pod in [pod("driver", "system-cluster-critical"), pod("web", "")] {
        lab.kubectl("create --namespace stopping --filename -", &pod).text();
    }

    let paths = ["driver/driver", "web/proxy", "web/shipper", "web/web"];
    let runtime = Runtime::new(paths.map(|path| container(&format!("stopping/{path}"), 100, None)));
    worker.host.block_on(async {
        let kubernetes = client::as_kubelet(&worker.kubernetes()).await.unwrap();
        runtime.stop(Some(&kubernetes), LIMITS).await
    });
    let status = lab.kubectl("get pod web --namespace stopping --output json", "").json()["status"].take();
    lab.kubectl("delete pods --all --namespace stopping --force", "").text();

    let order = ["web", "shipper", "proxy", "driver"].map(|id| [format!("signal {id}"), format!("ended {id}")]);
    assert_eq!(runtime.events(), order.as_flattened());
    let condition = &status["conditions"][0];
    assert!(condition["type"] == "Ready" && condition["status"] == "False", "{status:#}");
}
