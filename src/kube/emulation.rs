//! Settings for a processor that QEMU emulates. With the usual ones, a control plane spends its time on idling and on
//! restarts.

use std::time::Duration;

use serde_json::{Value, json};

/// Waking a thread on another processor is dear, and so is Go's collector. Memory is not.
pub const GO_ENVIRONMENT: &[(&str, &str)] = &[("GOMAXPROCS", "1"), ("GOGC", "300")];
/// Go's monitor thread sleeps for 20 µs at a time, and an emulated wake-up takes longer than that.
pub const TIMER_SLACK: Duration = Duration::from_millis(4);
/// How many times longer the registry waits, and rests between its rounds.
pub const PATIENCE: u32 = 3;
/// For the kubelet and containerd, where all pods of a node with two processors have 79.
pub const RUNTIME_CPU_WEIGHT: u16 = 30;

pub(super) const KUBELET_FLAGS: [&str; 2] = ["--housekeeping-interval=50s", "--node-status-update-frequency=20s"];
/// With nothing to evict for, a kubelet stops gathering statistics every ten seconds. Workloads seldom run there, and
/// a boot that finds the disk full leaves these out.
pub const CONTROL_PLANE_KUBELET_FLAGS: [&str; 2] = ["--eviction-hard=", "--local-storage-capacity-isolation=false"];
pub(super) const ETCD_FLAGS: [(&str, &str); 4] = [
    ("heartbeat-interval", "2000"),
    ("election-timeout", "20000"),
    ("backend-batch-interval", "2s"),
    // It would warn of each slow request, and so slow the next.
    ("log-level", "error"),
];
pub(super) const API_SERVER_FLAGS: [(&str, &str); 4] = [
    ("enable-priority-and-fairness", "false"),
    ("etcd-count-metric-poll-period", "0"),
    ("etcd-healthcheck-timeout", "25s"),
    ("etcd-readycheck-timeout", "25s"),
];
pub(super) const CONTROLLER_FLAGS: [(&str, &str); 3] = [
    ("leader-elect-lease-duration", "120s"),
    ("leader-elect-renew-deadline", "100s"),
    ("leader-elect-retry-period", "20s"),
];
pub(super) const CONTROLLER_MANAGER_FLAGS: [(&str, &str); 1] = [("node-monitor-grace-period", "120s")];

/// Idle watches hear from etcd less often. The flag got its present name in 3.6.
pub(super) fn etcd_progress_flag(version: &str) -> (&'static str, &'static str) {
    let is_old = version.starts_with("3.5.");
    (if is_old { "experimental-watch-progress-notify-interval" } else { "watch-progress-notify-interval" }, "2m")
}

/// A patch for the container of the static pod of this name.
pub(super) fn container(name: &str) -> Value {
    // A request is also a weight, and everything waits for etcd. Together they fit one processor.
    let cpu = match name {
        "etcd" | "kube-apiserver" => "350m",
        "kube-controller-manager" => "100m",
        _ => "50m",
    };
    let environment = GO_ENVIRONMENT.iter().map(|(name, value)| json!({ "name": name, "value": value }));
    let probe = json!({ "periodSeconds": 45, "timeoutSeconds": 30, "failureThreshold": 30 });
    let mut container = json!({
        "env": environment.collect::<Vec<_>>(),
        "resources": { "requests": { "cpu": cpu } },
        "startupProbe": probe,
        "livenessProbe": probe,
    });
    if name != "kube-controller-manager" {
        container["readinessProbe"] = probe;
    }
    container
}
