//! What keeps kubelet traffic on the mesh, and each node to its own instance, once a cloud's controllers run.

use serde_json::{Value, json};

use super::{NODE_MANAGER, UNINITIALIZED};
use crate::addons::{NAMESPACE, admission_policy, kubelet_policy};
use crate::kubelet::{IDENTITY_GROUP_PREFIX, NODES_GROUP};

/// Those in Kubernetes' own domains that Azure's node manager sets. A kubelet may set them too.
const CLOUD_LABELS: [&str; 6] = [
    "beta.kubernetes.io/instance-type",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "node.kubernetes.io/instance-type",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];

pub fn all() -> Vec<Value> {
    [mesh_addresses(), own_instance(), node_manager()].concat()
}

/// A controller first lifts the taint, and then offers the cloud's addresses in a request of its own.
fn mesh_addresses() -> Vec<Value> {
    admission_policy(
        "cairn-mesh-addresses",
        json!({ "operations": ["UPDATE"], "resources": ["nodes/status"] }),
        &format!("!('{NODES_GROUP}' in request.userInfo.groups)"),
        &unchanged("?status.?addresses"),
        "a node keeps its mesh address; this refusal is expected, and harmless",
    )
}

/// The autoscaler deletes whichever instance an idle Node names.
fn own_instance() -> Vec<Value> {
    kubelet_policy(
        "cairn-own-instance",
        json!({ "operations": ["CREATE", "UPDATE"], "resources": ["nodes"] }),
        &format!(
            "request.userInfo.groups.exists(g, g.startsWith('{IDENTITY_GROUP_PREFIX}') \
             && g.split(':', 6)[5] == object.?spec.?providerID.orValue(''))"
        ),
        "a node may state only the provider ID in its record",
    )
}

/// Every worker has a token of this account, and RBAC alone would let it change any Node.
fn node_manager() -> Vec<Value> {
    let own = "request.userInfo.extra[?'authentication.kubernetes.io/node-name'].orValue([]) == [object.metadata.name]";
    let taints = format!(
        "({} || object.?spec.?taints.orValue([]) == \
         oldObject.?spec.?taints.orValue([]).filter(t, t.key != '{UNINITIALIZED}'))",
        unchanged("?spec.?taints")
    );
    let free_label =
        format!("k in {} || !(k.contains('kubernetes.io/') || k.contains('k8s.io/'))", json!(CLOUD_LABELS));
    let conditions = [
        own.to_owned(),
        taints,
        unchanged("metadata.?ownerReferences"),
        unchanged_but("?spec", "k == 'taints'"),
        unchanged_but("metadata.?labels", &free_label),
    ];
    admission_policy(
        "cairn-node-manager",
        json!({ "operations": ["UPDATE"], "resources": ["nodes"] }),
        &format!("request.userInfo.username == 'system:serviceaccount:{NAMESPACE}:{NODE_MANAGER}'"),
        &conditions.join(" && "),
        "a node manager may only initialise its own node",
    )
}

fn unchanged(list: &str) -> String {
    format!("object.{list}.orValue([]) == oldObject.{list}.orValue([])")
}

/// A map differs only in the keys `k` for which `free` holds.
fn unchanged_but(map: &str, free: &str) -> String {
    let [new, old] = ["object", "oldObject"].map(|object| format!("{object}.{map}.orValue({{}})"));
    format!("{new}.all(k, {free} || (k in {old} && {new}[k] == {old}[k])) && {old}.all(k, {free} || k in {new})")
}
