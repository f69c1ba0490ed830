//! Each control plane hears only some of the nodes, and keeps that in memory. This fetches what the others have heard.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anyhow::Result;
use cairn_api as api;
use cairn_api::registry_client::RegistryClient;
use cairn_api::specification_client::SpecificationClient;
use cairn_model::{NodeId, Record};
use cairn_registry::heartbeats::Heard;
use futures::future::join_all;
use tokio::time::timeout;
use tonic::transport::Channel;

use super::ControlPlane;

/// Fetches the heartbeats. It keeps its connections from one round to the next.
#[derive(Default)]
pub struct Gatherer(HashMap<NodeId, Channel>);

impl Gatherer {
    /// A control plane that does not answer adds nothing.
    pub async fn gather(&mut self, plane: &ControlPlane) {
        let others = plane.store.records(|other| other.is_control_plane() && other.id != plane.peers.id);
        let asked = others.iter().map(|other| {
            let asking = timeout(plane.store.timing.etcd, heartbeats(plane, other, self.0.remove(&other.id)));
            async move { Some((other.id, asking.await.ok()?.ok()?)) }
        });
        self.0 = join_all(asked).await.into_iter().flatten().collect();
    }
}

async fn heartbeats(plane: &ControlPlane, other: &Record, channel: Option<Channel>) -> Result<Channel> {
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

fn for_each_known<T>(plane: &ControlPlane, heard: BTreeMap<String, T>, take: impl Fn(NodeId, T)) -> Result<()> {
    for (id, value) in heard {
        let id = id.parse()?;
        if plane.store.view().records.contains_key(&id) {
            take(id, value);
        }
    }
    Ok(())
}

/// The nodes' conditions: from this control plane, and from those others that pass `is_up` and answer.
pub async fn conditions(plane: &ControlPlane, version: u64, is_up: impl Fn(&Record) -> bool) -> Heard {
    let timing = plane.store.timing;
    let others = plane.store.records(|other| other.is_control_plane() && other.id != plane.peers.id && is_up(other));
    let answers = join_all(others.iter().map(|other| timeout(timing.etcd, holders(plane, other, version)))).await;

    let mut heard = Heard::default();
    let own = plane.conditions.list(version, timing.silence);
    for list in answers.into_iter().flatten().flatten().chain([own]) {
        if let Err(cause) = heard.add(list) {
            tracing::warn!("cannot read what a control plane has heard: {cause}");
        }
    }
    heard
}

async fn holders(plane: &ControlPlane, other: &Record, version: u64) -> Result<api::ListSpecHoldersResponse> {
    let channel = plane.peers.dial(other).await?;
    let mut client = SpecificationClient::new(channel).max_decoding_message_size(api::MAX_REPLY_BYTES);
    Ok(client.list_spec_holders(api::SpecProgressRequest { version }).await?.into_inner())
}
