//! Each control plane hears only some of the nodes, and keeps that in memory. This fetches what the others have heard.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::Result;
use cairn_api as api;
use cairn_api::registry_client::RegistryClient;
use cairn_model::{NodeId, Record};
use futures::future::join_all;
use tokio::time::timeout;
use tonic::transport::Channel;

use super::ControlPlane;

/// Keeps its connections from one round to the next.
#[derive(Default)]
pub struct Gatherer(HashMap<NodeId, Channel>);

impl Gatherer {
    /// A control plane that does not answer adds nothing.
    pub async fn gather(&mut self, plane: &ControlPlane) {
        let others: Vec<_> =
            plane.store.view().control_planes().filter(|other| other.id != plane.peers.id).cloned().collect();
        let asked = others.iter().map(|other| {
            let asking = timeout(plane.store.timing.etcd, ask(plane, other, self.0.remove(&other.id)));
            async move { Some((other.id, asking.await.ok()?.ok()?)) }
        });
        self.0 = join_all(asked).await.into_iter().flatten().collect();
    }
}

async fn ask(plane: &ControlPlane, other: &Record, channel: Option<Channel>) -> Result<Channel> {
    let channel = match channel {
        Some(channel) => channel,
        None => plane.peers.dial(other).await?,
    };
    let mut client = RegistryClient::new(channel.clone()).max_decoding_message_size(api::MAX_REPLY_BYTES);
    let heard = client.list_heartbeats(api::ListHeartbeatsRequest {}).await?.into_inner();
    for (ages, kept) in [(heard.ages, &plane.heartbeats), (heard.evidence_ages, &plane.authority.passes)] {
        for_each_known(plane, ages, |id, age| kept.hear(id, Duration::from_millis(age)))?;
    }
    for_each_known(plane, heard.mesh_revisions, |id, revision| plane.acknowledgements.hear(id, revision))?;
    Ok(channel)
}

fn for_each_known<T>(
    plane: &ControlPlane,
    heard: impl IntoIterator<Item = (String, T)>,
    take: impl Fn(NodeId, T),
) -> Result<()> {
    for (id, value) in heard {
        let id = id.parse()?;
        if plane.store.view().records.contains_key(&id) {
            take(id, value);
        }
    }
    Ok(())
}
