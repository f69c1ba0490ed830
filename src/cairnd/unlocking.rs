//! A locked node's ways to its disk key: its TPM, a control plane, or the owner.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Result, ensure};
use cairn_api as api;
use cairn_api::registry_client::RegistryClient;
use cairn_channel::{self as channel, Unreachable};
use cairn_model::{Endpoint, Role, Secret};
use prost::Message;
use tokio::time::timeout;

use super::calling::{self, Denied};
use super::header::Header;
use super::saved::{StateFormat, Unlocked};
use super::status::{self, REMOVED, State};
use super::{Agent, Next, blocking};

const FIRST_RETRY: Duration = Duration::from_millis(500);

/// Success ends this agent, and the next one has the node's own keys.
pub async fn run(agent: &Agent, header: Header) -> Infallible {
    agent.server.expect_cluster(header.deed.identity.cluster);
    agent.deed.send_replace(Some(header.deed.clone()));
    let header = agent.header.get_or_init(|| header);
    let unsealed = match header.sealed_key.clone().filter(|_| header.deed.identity.role == Role::ControlPlane) {
        Some(sealed) => unseal(agent, header, sealed).await,
        None => false,
    };
    if !unsealed {
        agent.wait_in(State::Locked).await;
        status::console(match header.deed.identity.role {
            Role::ControlPlane => "waiting for another control plane, or for `cairn recover`",
            Role::Worker => "waiting for a control plane",
        });
        keep_asking(agent, header).await;
    }
    std::future::pending().await
}

/// Takes a key from any source, if it is this disk's. `sealed_key` is the seal that it came from.
///
/// `floor` is the [revocation counter](super::revocations) that came with it.
pub fn accept(agent: &Agent, header: &Header, key: &Secret, floor: u64, sealed_key: Option<Vec<u8>>) -> Result<()> {
    let mut keys = header.open(key)?;
    let untagged = keys.state == StateFormat::Plain;
    keys.state = keys.state.max(StateFormat::Tagged);
    agent.saved.raise_floor(floor)?;
    agent.saved.save_unlocked(&Unlocked { deed: header.deed.message().encode_to_vec(), keys, sealed_key, untagged })?;
    agent.end(Next::Unlocked);
    Ok(())
}

async fn unseal(agent: &Agent, header: &Header, sealed: Vec<u8>) -> bool {
    let Some(tpm) = agent.hardware.tpm().cloned() else { return false };
    let blob = sealed.clone();
    let unsealed = blocking(move || {
        let (key, is_counted) = tpm.unseal_marked(&blob)?;
        Ok((tpm.counter(&key)?, key, is_counted))
    });
    let outcome = unsealed.await.and_then(|(counter, key, is_counted)| {
        // A release that sets no tags keeps no counter either.
        let is_whole = counter.is_some() || (!is_counted && header.open(&key)?.state == StateFormat::Plain);
        ensure!(is_whole, "its revocation counter is gone");
        accept(agent, header, &key, counter.unwrap_or(0), Some(sealed))
    });
    match &outcome {
        Ok(()) => tracing::info!("the TPM gave the disk key"),
        Err(error) => agent.status.fail(&format!("the TPM does not give the disk key: {error:#}")),
    }
    outcome.is_ok()
}

async fn keep_asking(agent: &Agent, header: &Header) {
    let (mut hints, mut pause) = (agent.hints.subscribe(), FIRST_RETRY);
    loop {
        hints.mark_unchanged();
        let endpoints = agent.endpoints(header.hints.clone());
        let Err(error) = calling::first_answer(endpoints, |endpoint| ask(agent, header, endpoint)).await else {
            return;
        };
        match error.downcast_ref() {
            // It keeps asking, since a restore may bring its record back.
            Some(Denied(status)) if api::Reason::of(status) == api::Reason::Removed => {
                agent.status.set_state(State::Removed);
                agent.status.fail(REMOVED);
            }
            _ if error.is::<Unreachable>() => agent.status.progress(&format!("waiting for the disk key: {error:#}")),
            _ => {
                agent.status.fail(&format!("the disk key was refused: {error:#}"));
                super::upgrade::fall_back(agent, "was refused").await;
            }
        }
        let _ = timeout(pause, hints.changed()).await;
        pause = (pause * 2).min(agent.environment.timing.heartbeat * 2);
    }
}

async fn ask(agent: &Agent, header: &Header, endpoint: Endpoint) -> Result<()> {
    let channel = channel::dial_rejoin(&endpoint, &agent.attester, agent.config.owner_key, &header.deed)
        .await
        .map_err(channel::Error::into_inner)?;
    let request = api::RejoinRequest { node_id: header.deed.identity.node.to_string() };
    let key =
        calling::reply(agent.environment.timing.silence * 2, RegistryClient::new(channel).rejoin(request)).await?;
    let floor = key.revocations;
    accept(agent, header, &key.try_into()?, floor, None)?;
    tracing::info!("the control plane at {endpoint} gave the disk key");
    Ok(())
}
