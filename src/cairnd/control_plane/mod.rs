//! What a control plane runs beyond a worker: etcd, the registry, and Kubernetes' own control plane.

mod credentials;
pub mod gathering;
mod leader;
mod network_policy;
pub mod outreach;
pub mod policy;
pub mod removal;
pub mod restore;
pub mod roll_call;
mod serving;
pub mod spec;
mod starting;
pub mod tenancy;
mod volumes;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use cairn_registry::heartbeats::Conditions;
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

/// Fails with `cause` if the work takes longer than `limit`.
pub async fn within<T>(limit: Duration, cause: &'static str, work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(limit, work).await.map_err(|_| anyhow!(cause))?
}
