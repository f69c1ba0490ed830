//! Puts together what the control planes have heard of the nodes, since each hears only some.

use anyhow::Result;
use cairn_api as api;
use cairn_api::specification_client::SpecificationClient;
use cairn_model::Record;
use cairn_registry::conditions::Heard;
use futures::future::join_all;
use tokio::time::timeout;

use super::ControlPlane;

/// From this control plane, and from those others that pass `is_up` and answer.
pub async fn gather(plane: &ControlPlane, version: u64, is_up: impl Fn(&Record) -> bool) -> Heard {
    let timing = plane.store.timing;
    let is_asked = |other: &Record| other.id != plane.peers.id && is_up(other);
    let others: Vec<_> = plane.store.view().control_planes().filter(|other| is_asked(other)).cloned().collect();
    let answers = join_all(others.iter().map(|other| timeout(timing.etcd, ask(plane, other, version)))).await;

    let mut heard = Heard::default();
    let own = plane.conditions.list(version, timing.silence);
    for list in answers.into_iter().flatten().flatten().chain([own]) {
        if let Err(cause) = heard.add(list) {
            tracing::warn!("cannot read what a control plane has heard: {cause}");
        }
    }
    heard
}

async fn ask(plane: &ControlPlane, other: &Record, version: u64) -> Result<api::ListSpecHoldersResponse> {
    let channel = plane.peers.dial(other).await?;
    let mut client = SpecificationClient::new(channel).max_decoding_message_size(api::MAX_REPLY_BYTES);
    Ok(client.list_spec_holders(api::SpecProgressRequest { version }).await?.into_inner())
}
