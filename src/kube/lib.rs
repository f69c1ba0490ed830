//! Kubernetes on a node: its PKI, kubeadm, add-ons and controllers.

pub mod addons;
pub mod api_server;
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
mod objects;
pub mod operators;
mod paths;
pub mod pki;
pub mod rollout;
pub mod stopping;
pub mod stored;
pub mod tenancy;
pub mod upstream_dns;
pub mod volumes;

pub use objects::Fence;
pub use paths::Paths;

/// An image with no programs. Pods get them from the host's `/usr`, so they stay under dm-verity.
const BASE_IMAGE: &str = "cairn.invalid/base:1";
const PAUSE_IMAGE: &str = "cairn.invalid/pause:1";
const CONTROL_PLANE_ROLE: &str = "node-role.kubernetes.io/control-plane";
