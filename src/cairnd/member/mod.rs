//! The controllers of every member.

pub mod balancer;
mod ending;
pub mod follower;
pub mod in_force;
pub mod network_policy;
pub mod renewal;
pub mod report;
pub mod session;
pub mod settings;
pub mod upkeep;
pub mod volumes;

use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::AtomicI64;

use anyhow::{Context, Result};
use cairn_api as api;
use cairn_model::NodeId;
use cairn_trust::Authority;
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};
use tonic::transport::Channel;

/// A member's ways to the registry.
#[derive(Default)]
pub struct Link {
    /// The session's control plane, and the connection to it.
    connection: watch::Sender<Option<(NodeId, Channel)>>,
    /// What its heartbeats say of this node.
    pub report: report::Reports,
    /// How far the mesh is known to follow the registry. Heartbeats carry it, and so acknowledge removals.
    mesh_revision: AtomicI64,
    /// The reply to its last heartbeat.
    pub terms: watch::Sender<api::UpdateNodeStatusResponse>,
    /// Asks the session for a new snapshot.
    pub refresh: Notify,
    /// A control plane's own registry, once it serves.
    pub authority: watch::Sender<Option<Arc<Authority>>>,
}

pub async fn listen_on_loopback(port: u16) -> Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.with_context(|| format!("cannot listen on port {port}"))
}
