//! What a member knows of the other members, and the one way in which it dials them.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use cairn_channel::{self as channel, Credentials, Expect, Unreachable};
use cairn_model::{Digest, Endpoint, NodeId, Record, ports};
use cairn_os::race::first_success;
use cairn_registry::Timing;
use tokio::sync::watch;
use tokio::time::Instant;
use tonic::transport::Channel;

/// The underlay comes first, since the call may be what repairs the mesh.
const HEAD_START: Duration = Duration::from_secs(1);

pub struct Peers {
    /// This member's.
    pub id: NodeId,
    pub timing: Timing,
    /// Every record, from the watch. It is marked as changed only by a snapshot.
    pub node_cache: watch::Sender<BTreeMap<NodeId, Record>>,
    pub control_planes: watch::Sender<Vec<Record>>,
    /// When a control plane last took a report.
    pub heard: watch::Sender<Option<Instant>>,
    pub(crate) credentials: watch::Sender<Credentials>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    Underlay,
    /// It also reaches a node behind NAT.
    Mesh,
}

impl Peers {
    pub fn new(id: NodeId, timing: Timing, credentials: Credentials, control_planes: Vec<Record>) -> Self {
        Self {
            id,
            timing,
            node_cache: watch::Sender::default(),
            control_planes: watch::Sender::new(control_planes),
            heard: watch::Sender::default(),
            credentials: watch::Sender::new(credentials),
        }
    }

    pub fn credentials(&self) -> Credentials {
        self.credentials.borrow().clone()
    }

    /// Is marked as changed when the certificate is replaced, as after a restore.
    pub fn renewals(&self) -> watch::Receiver<Credentials> {
        self.credentials.subscribe()
    }

    /// Whether no control plane takes its reports.
    pub fn is_lost(&self) -> bool {
        self.heard.borrow().is_none_or(|heard| heard.elapsed() > self.timing.heartbeat + self.timing.etcd)
    }

    pub fn other_control_planes(&self) -> Vec<Endpoint> {
        self.control_planes.borrow().iter().filter(|record| record.id != self.id).filter_map(Record::agent).collect()
    }

    /// The control planes: the healthy first, in an order of this node's own, so that members spread evenly.
    pub fn candidates(&self) -> Vec<Record> {
        let mut records = self.control_planes.borrow().clone();
        records.sort_by_cached_key(|record| {
            (!record.is_live(), !record.healthy, Digest::of([self.id.0, record.id.0].as_flattened()))
        });
        records
    }

    /// Corrects a control plane's address ahead of the registry, which may need that to come back.
    pub fn relocate(&self, id: NodeId, address: IpAddr) {
        self.control_planes.send_if_modified(|records| {
            let node = records.iter_mut().find(|record| record.id == id).and_then(|record| record.node.as_mut());
            node.is_some_and(|node| std::mem::replace(&mut node.status.address, address) != address)
        });
    }

    /// Through the underlay, or else through the mesh. If both fail, the error is the underlay's.
    pub async fn dial(&self, record: &Record) -> Result<Channel, channel::Error> {
        let attempts = vec![self.dial_by(record, Route::Underlay), self.dial_by(record, Route::Mesh)];
        first_success(attempts, HEAD_START).await.map_err(|mut failures| failures.swap_remove(0))
    }

    pub async fn dial_by(&self, record: &Record, route: Route) -> Result<Channel, channel::Error> {
        let on_port = |address| Endpoint::from(SocketAddr::from((address, ports::AGENT)));
        let no_agent = || channel::Error::Unreachable(Unreachable("it runs no agent".into()));
        let endpoint = match route {
            // The address in its own record may be the very thing that it has to correct.
            _ if record.id == self.id => on_port(Ipv4Addr::LOCALHOST),
            Route::Underlay => record.agent().ok_or_else(no_agent)?,
            Route::Mesh => on_port(record.addresses.mesh),
        };
        channel::dial_member(&endpoint, &self.credentials(), Expect::Node(record.id)).await
    }
}
