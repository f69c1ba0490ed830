//! Kubernetes' objects as etcd has them, for when no API server may run yet.

use std::collections::BTreeSet;

use prost::Message;

/// Each is followed by a node's name.
const NAMED_AFTER_NODES: [&str; 3] = ["/registry/minions/", "/registry/csinodes/", "/registry/leases/kube-node-lease/"];
const PODS: &[u8] = b"/registry/pods/";
const PROTOBUF_MAGIC: &[u8] = b"k8s\0";

/// Only the way from a stored pod to its node's name.
#[derive(Message)]
struct Envelope {
    #[prost(message, optional, tag = 2)]
    pod: Option<Pod>,
}

#[derive(Clone, PartialEq, Message)]
struct Pod {
    #[prost(message, optional, tag = 2)]
    spec: Option<PodSpec>,
}

#[derive(Clone, PartialEq, Message)]
struct PodSpec {
    #[prost(bytes, tag = 10)]
    node_name: Vec<u8>,
}

/// Whether the object is one of these nodes, or a pod on one.
pub fn belongs_to(nodes: &BTreeSet<Vec<u8>>, key: &[u8], value: &[u8]) -> bool {
    if key.starts_with(PODS) {
        let spec = value.strip_prefix(PROTOBUF_MAGIC).and_then(|value| Envelope::decode(value).ok()?.pod?.spec);
        return spec.is_some_and(|spec| nodes.contains(&spec.node_name));
    }
    NAMED_AFTER_NODES.iter().filter_map(|prefix| key.strip_prefix(prefix.as_bytes())).any(|name| nodes.contains(name))
}
