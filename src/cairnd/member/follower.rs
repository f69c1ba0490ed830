//! Applies the registry's events to the mesh and to the member's node cache.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cairn_api as api;
use cairn_api::watch_event::Event;
use cairn_host::net::mesh::{Mesh, Peer};
use cairn_model::{NodeId, Record, ports};
use cairn_trust::Peers;

/// Far above the 65,536 nodes that the widest ranges hold.
const MAX_RECORDS: usize = 1 << 17;

pub struct Follower {
    pub mesh: Mesh,
    peers: Arc<Peers>,
    revision: i64,
    snapshot: BTreeMap<NodeId, Record>,
}

impl Follower {
    pub fn new(mesh: Mesh, peers: Arc<Peers>) -> Self {
        Self { mesh, peers, revision: 0, snapshot: BTreeMap::new() }
    }

    /// Of the last event that was applied whole. It is 0 until a snapshot has been applied.
    pub fn revision(&self) -> i64 {
        self.revision
    }

    /// Adds the control planes to whatever peers the link has, since etcd needs them before there is a snapshot.
    pub async fn meet_control_planes(&mut self) -> Result<()> {
        let control_planes = self.peers.control_planes.borrow().clone();
        for record in &control_planes {
            if let Some(peer) = peer(record) {
                self.mesh.set_peer(record.id, peer).await?;
            }
        }
        Ok(())
    }

    /// The request for a watch that goes on where the last one ended.
    pub fn resume(&mut self) -> api::WatchRequest {
        self.snapshot.clear();
        api::WatchRequest { kind: api::WatchKind::Peers.into(), after_revision: self.revision, ..Default::default() }
    }

    pub fn start_over(&mut self) {
        self.revision = 0;
    }

    pub async fn apply(&mut self, event: api::WatchEvent) -> Result<()> {
        // A later release's kind of event.
        let Some(kind) = event.event else { return Ok(()) };
        // If this is cut short, only a snapshot can tell what the link has.
        self.start_over();
        match kind {
            Event::Chunk(chunk) => {
                self.snapshot.extend(api::NodeRecord::check_all(chunk.nodes)?.into_iter().map(|node| (node.id, node)));
                ensure!(self.snapshot.len() <= MAX_RECORDS, "the snapshot is over the limit of {MAX_RECORDS} records");
            }
            Event::SnapshotEnd(_) => {
                let records = std::mem::take(&mut self.snapshot);
                let peers = records.values().filter_map(|record| Some((record.id, peer(record)?)));
                self.mesh.replace_peers(peers.collect()).await?;
                self.peers.node_cache.send_replace(records);
                publish_control_planes(&self.peers);
            }
            Event::Changes(changes) => {
                // Removals first: a new node may have the addresses of one that is gone.
                let removed = api::fields::<NodeId>("removed", &changes.removed)?.into_iter().map(|id| (id, None));
                let updated =
                    api::NodeRecord::check_all(changes.updated)?.into_iter().map(|node| (node.id, Some(node)));
                for (id, record) in removed.chain(updated) {
                    self.change(id, record).await?;
                }
            }
        }
        self.revision = event.revision;
        Ok(())
    }

    async fn change(&mut self, id: NodeId, record: Option<Record>) -> Result<()> {
        match record.as_ref().and_then(peer) {
            // One bad record must not hold up the others.
            Some(peer) => match self.mesh.check_peer(id, &peer) {
                Ok(()) => self.mesh.set_peer(id, peer).await?,
                Err(cause) => tracing::warn!("leaving a node out of the mesh: {cause}"),
            },
            None => self.mesh.remove_peer(id).await?,
        }
        let mut concerns_control_plane = record.as_ref().is_some_and(Record::is_control_plane);
        self.peers.node_cache.send_if_modified(|cache| {
            let before = match record {
                Some(record) => cache.insert(id, record),
                None => cache.remove(&id),
            };
            concerns_control_plane |= before.is_some_and(|before| before.is_control_plane());
            false
        });
        if concerns_control_plane {
            publish_control_planes(&self.peers);
        }
        Ok(())
    }
}

fn publish_control_planes(peers: &Peers) {
    let records = peers.node_cache.borrow().values().filter(|record| record.is_control_plane()).cloned().collect();
    peers.control_planes.send_replace(records);
}

/// A control plane that is leaving stays a peer until its record goes, since etcd needs its vote to let it go.
fn peer(record: &Record) -> Option<Peer> {
    ((record.is_live() && !record.is_isolated()) || record.is_control_plane()).then(|| Peer {
        key: record.wireguard,
        endpoint: record.status().map(|status| SocketAddr::new(status.address, ports::WIREGUARD)),
        addresses: record.addresses,
    })
}
