//! From a node that serves evidence to one with a measured identity and its state: for the first time, or again.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cairn_host::state_disk::Volume;
use cairn_host::tpm::Measured;

use super::disk::{self, Content};
use super::status::State;
use super::ticket::Ticket;
use super::{Agent, blocking, filled, joining, member, unlocking};

pub async fn live(agent: &Arc<Agent>) -> Result<Infallible> {
    if disk::is_being_reset(agent)? {
        agent.status.step("finishing the reset", || disk::reset(agent.clone())).await;
        return pending().await;
    }
    if let Some(measured) = &agent.returning {
        return come_back(agent, measured).await;
    }
    if agent.claimed().is_none() {
        match agent.status.step("looking at the state disk", || disk::look(agent)).await {
            Content::Ours(header) => return Ok(unlocking::run(agent, *header).await),
            Content::Unusable(cause) => {
                agent.wait_in(State::Locked).await;
                agent.status.fail(&format!("the state disk is not blank, and {cause}; `cairn node reset` wipes it"));
                return pending().await;
            }
            Content::Blank => agent.wait_in(State::Pristine).await,
        }
    }
    begin(agent).await
}

async fn begin(agent: &Arc<Agent>) -> Result<Infallible> {
    // If Init comes first, this drops the Join with its connection.
    let claim = tokio::select! {
        biased;
        claim = filled(&agent.claim) => claim,
        ticket = joining::obtain_ticket(agent) => agent.claim(ticket, None),
    };
    let (status, ticket) = (&agent.status, &claim.ticket);

    status.set_state(State::Joining);
    status.progress("measuring the node's identity");
    // First, so that an agent that dies during the extend still knows who it was becoming.
    agent.saved.folder.save_ticket(&ticket.message)?;
    let paused = agent.server.pause_attested(claim.connection).await;
    let (hardware, identity) = (agent.hardware.clone(), ticket.identity());
    let measured = blocking(move || hardware.measure_identity(identity)).await?;
    agent.server.set_credentials(ticket.credentials.clone());
    drop(paused);

    let prepare = || async {
        let stored = disk::mount(agent, &measured, Volume::Format).await?;
        stored.folder.save_ticket(&ticket.message)?;
        disk::seal(agent, ticket).await?;
        Ok(stored)
    };
    let stored = status.step("preparing the state disk", prepare).await;
    member::run(agent, ticket, &measured, stored).await
}

async fn come_back(agent: &Arc<Agent>, measured: &Measured) -> Result<Infallible> {
    agent.status.set_state(State::Rejoining);
    let open = || async {
        let stored = disk::mount(agent, measured, Volume::Open).await?;
        // Within a boot, the ticket in /run is never the older one.
        if let Some(claim) = agent.claimed() {
            stored.folder.save_ticket(&claim.ticket.message)?;
            return Ok((stored, claim));
        }
        let message = stored.folder.ticket()?.context("it holds no ticket")?;
        let ticket = Ticket::check(message, agent.config.owner_key, &agent.keys)?;
        ensure!(ticket.identity() == measured.identity(), "its ticket is not for the identity that was measured");
        agent.saved.folder.save_ticket(&ticket.message)?;
        agent.server.set_credentials(ticket.credentials.clone());
        Ok((stored, agent.claim(ticket, None)))
    };
    let (stored, claim) = agent.status.step("opening the state disk", open).await;
    super::upgrade::commit(agent, &stored, &claim.ticket).await;
    // A TPM that will not seal must not keep a cluster down.
    if let Err(error) = disk::seal(agent, &claim.ticket).await {
        agent.status.fail(&format!("{error:#}"));
    }
    member::run(agent, &claim.ticket, measured, stored).await
}
