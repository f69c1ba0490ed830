//! What a control plane runs beyond a worker: etcd, the registry, and Kubernetes' own control plane.

mod conditions;
mod credentials;
mod gathering;
pub mod kms;
mod leader;
mod manifests;
mod network_policy;
pub mod outreach;
mod overdue;
pub mod policy;
pub mod removal;
pub mod restore;
pub mod roll_call;
pub mod rollout;
mod serving;
pub mod spec;
pub mod spec_progress;
mod starting;
pub mod tenancy;
mod trial;
mod volumes;

use std::sync::Arc;

use cairn_registry::conditions::Conditions;
use cairn_registry::holds::Acknowledgements;
use cairn_registry::{Heartbeats, Store};
use cairn_trust::{Authority, Peers, Spec};
pub use starting::{Starting, take_evidence};
use tokio::sync::watch;

/// The registry and Kubernetes as this control plane reaches them, and what it has heard of the nodes.
pub struct ControlPlane {
    pub authority: Arc<Authority>,
    pub store: Arc<Store>,
    pub peers: Arc<Peers>,
    pub spec: Spec,
    pub kubernetes: kube::Client,
    pub heartbeats: Heartbeats,
    pub acknowledgements: Acknowledgements,
    pub conditions: Conditions,
    pub network_rules: network_policy::Published,
    /// Changes whenever a node's credentials stop working.
    departures: watch::Sender<()>,
}
