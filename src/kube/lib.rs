//! Kubernetes on a node: its PKI, kubeadm, add-ons and controllers.

pub mod addons;
pub mod api_server;
pub mod arguments;
pub mod audit;
pub mod authorizer;
pub mod client;
pub mod cloud;
pub mod containerd;
pub mod dns;
pub mod emulation;
pub mod front_proxy;
pub mod images;
pub mod joining_node;
pub mod kms;
pub mod kubeadm;
pub mod kubelet;
pub mod labels;
pub mod launch;
pub mod manifests;
pub mod network_policy;
pub mod node_groups;
pub mod nodes;
pub mod operators;
mod pages;
mod paths;
pub mod pki;
pub mod reserve;
pub mod rollout;
pub mod stopping;
pub mod stored;
pub mod tenancy;
pub mod upstream_dns;
pub mod volumes;

use serde_json::{Value, json};

pub use paths::Paths;

/// An image with no programs. Pods get them from the host's `/usr`, so they stay under dm-verity.
const BASE_IMAGE: &str = "cairn.invalid/base:1";
const PAUSE_IMAGE: &str = "cairn.invalid/pause:1";
const CONTROL_PLANE_ROLE: &str = "node-role.kubernetes.io/control-plane";

/// A pod spec whose one container runs a program of the host's.
fn host_program(name: &str) -> Value {
    json!({
        "containers": [{
            "name": name,
            "image": BASE_IMAGE,
            "imagePullPolicy": "Never",
            "volumeMounts": [{ "name": "usr", "mountPath": "/usr", "readOnly": true }],
        }],
        "volumes": [{ "name": "usr", "hostPath": { "path": "/usr", "type": "Directory" } }],
    })
}

/// Lays `extra` over `base`: objects are merged, and lists of objects item by item.
fn merged(base: Value, extra: Value) -> Value {
    match (base, extra) {
        (Value::Object(mut base), Value::Object(extra)) => {
            for (key, value) in extra {
                let slot = base.entry(key).or_insert(Value::Null);
                *slot = merged(slot.take(), value);
            }
            Value::Object(base)
        }
        (Value::Array(base), Value::Array(extra)) => {
            let (mut base, mut items) = (base.into_iter(), Vec::new());
            for value in extra {
                items.push(merged(base.next().unwrap_or_default(), value));
            }
            Value::Array(items.into_iter().chain(base).collect())
        }
        (_, extra) => extra,
    }
}
