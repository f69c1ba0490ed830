//! cri-tools' `critest`, which runs on a worker, in a pod that shares all that it can with its node.

use std::time::Duration;

use serde_json::{Value, json};

use crate::cluster::{POD_TIME, WORKERS, run_pod};
use crate::ginkgo::{self, Report};
use crate::images::CRITEST;
use crate::lab::Lab;
use crate::results::Run;

/// critest hands paths to the runtime and makes mounts for it, so both must see the same.
const SHARED: [&str; 3] = ["/tmp", "/run/containerd", "/var/lib/containerd"];

pub fn list(lab: &Lab) -> Vec<String> {
    critest(lab, WORKERS[0], &["--ginkgo.dry-run".into()], POD_TIME).0.listed()
}

pub fn run(lab: &Lab, node: &str, names: &[String], limit: Duration) -> Run {
    let (report, output) = critest(lab, node, &ginkgo::flags(names, limit), limit + ginkgo::SPARE_TIME);
    Run { attempts: report.attempts(names), output }
}

fn critest(lab: &Lab, node: &str, flags: &[String], limit: Duration) -> (Report, String) {
    let mut volumes = Vec::<Value>::new();
    let mut mounts = Vec::<Value>::new();
    for (number, path) in SHARED.into_iter().enumerate() {
        let name = format!("shared-{number}");
        let propagation = if path == "/tmp" { "Bidirectional" } else { "HostToContainer" };
        volumes.push(json!({ "name": name, "hostPath": { "path": path, "type": "Directory" } }));
        mounts.push(json!({ "name": name, "mountPath": path, "mountPropagation": propagation }));
    }
    let container = json!({
        "name": "critest",
        "image": CRITEST,
        "imagePullPolicy": "Always",
        "args": flags,
        "securityContext": { "privileged": true },
        "volumeMounts": mounts,
    });
    let spec = json!({
        "hostNetwork": true,
        "hostPID": true,
        "hostIPC": true,
        // The node is not Ready while its kubelet is stopped.
        "tolerations": [{ "operator": "Exists" }],
        "containers": [container],
        "volumes": volumes,
    });
    let log = run_pod(lab, node, spec, limit);
    let (report, output) = log.split_once('\n').unwrap();
    (Report::parse(report), output.into())
}
