//! What each controller may do in Kubernetes. None may read a Secret or make a token.

use serde_json::{Value, json};

use super::{AUTOSCALER, CONTROLLER_MANAGER, NODE_MANAGER};
use crate::addons::{RBAC, account, namespaced, object};

const READ: &str = "get list watch";

pub fn role_name(program: &str) -> String {
    format!("cairn:{program}")
}

pub fn controller_manager() -> Vec<Value> {
    let everywhere = vec![
        rule("", "nodes", "get list watch update patch delete"),
        rule("", "nodes/status services/status", "update patch"),
        rule("", "services", "get list watch update patch"),
        rule("discovery.k8s.io", "endpointslices", READ),
    ];
    // GCP's keeps an ID for its load balancers there.
    elected(CONTROLLER_MANAGER, everywhere, "ingress-uid")
}

/// Without `nodes/status`, since the addresses are all that it would write there.
pub fn node_manager() -> Vec<Value> {
    vec![cluster_role(NODE_MANAGER, vec![rule("", "nodes", "get list watch update patch")])]
}

pub fn autoscaler() -> Vec<Value> {
    let everywhere = vec![
        rule("", "nodes", "get list watch update patch"),
        rule("", "pods/eviction", "create"),
        rule("", "pods/status", "update"),
        rule("", "namespaces persistentvolumeclaims persistentvolumes pods replicationcontrollers services", READ),
        rule("apps", "daemonsets replicasets statefulsets", READ),
        rule("batch", "cronjobs jobs", READ),
        rule("policy", "poddisruptionbudgets", READ),
        rule("resource.k8s.io", "deviceclasses resourceclaims resourceslices", READ),
        rule("storage.k8s.io", "csidrivers csinodes csistoragecapacities storageclasses volumeattachments", READ),
    ];
    elected(AUTOSCALER, everywhere, "cluster-autoscaler-status")
}

/// For a program that holds a lease of its own name, writes events, and keeps one ConfigMap in `kube-system`.
fn elected(program: &str, mut everywhere: Vec<Value>, config_map: &str) -> Vec<Value> {
    everywhere.extend(["", "events.k8s.io"].map(|group| rule(group, "events", "create update patch")));
    let only = |name: &str, mut rule: Value| {
        rule["resourceNames"] = json!([name]);
        rule
    };
    let rules = [
        rule("coordination.k8s.io", "leases", "create"),
        only(program, rule("coordination.k8s.io", "leases", "get update")),
        rule("", "configmaps", "get list watch create"),
        only(config_map, rule("", "configmaps", "update delete")),
    ];
    let name = role_name(program);
    let role = json!({ "apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": name });
    vec![
        cluster_role(program, everywhere),
        namespaced(RBAC, "Role", &name, json!({ "rules": rules })),
        namespaced(RBAC, "RoleBinding", &name, json!({ "roleRef": role, "subjects": [account(program)] })),
    ]
}

fn cluster_role(program: &str, rules: Vec<Value>) -> Value {
    object(RBAC, "ClusterRole", &role_name(program), json!({ "rules": rules }))
}

fn rule(group: &str, resources: &str, verbs: &str) -> Value {
    let words = |text: &str| text.split(' ').collect::<Value>();
    json!({ "apiGroups": [group], "resources": words(resources), "verbs": words(verbs) })
}
