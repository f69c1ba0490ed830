//! What a node reads from its cloud and tells it. Nothing that it hears there is trusted.

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_cloud::Metadata;
use cairn_model::{Endpoint, Host, Instance, Role, Tag, ports};
use rand_core::{OsRng, RngCore};
use tokio::time::sleep;

use super::saved::Saved;
use super::status::{self, State, Status};
use super::{Agent, filled};

const INSTANCE: &str = "instance.json";
const READY: &str = "ready-report";
const TAGGED: &str = "role-tag";
const READY_RETRY: Duration = Duration::from_secs(5);
/// A new instance's permissions can take minutes to apply. Each pause is twice the last.
const TAG_TRIES: u32 = 7;
/// After an outage every node asks at once, and the cloud's API has a quota.
const MAX_HEARTBEATS_BETWEEN_SEARCHES: u32 = 64;

/// Read once in a boot, so that a restarted agent needs no metadata service.
pub async fn instance(metadata: &Metadata, saved: &Saved, status: &Status, online: impl Future) -> Result<Instance> {
    if let Some(instance) = saved.folder.read_json(INSTANCE)? {
        return Ok(instance);
    }
    online.await;
    let instance = status.step("reading the instance's metadata", || metadata.instance()).await;
    saved.folder.write_json(INSTANCE, &instance)?;
    Ok(instance)
}

/// Ready means only that the machine has booted. A reboot would mend no bad configuration, and would hide its error.
pub async fn report_ready(metadata: &Metadata, saved: &Saved, online: impl Future) -> Result<Infallible> {
    online.await;
    let mut warned = false;
    while !saved.folder.is_done(READY)? {
        match metadata.report_ready().await {
            Ok(()) => saved.folder.mark_done(READY)?,
            Err(error) => {
                if !std::mem::replace(&mut warned, true) {
                    status::warn(&format!("cannot report to the cloud that this machine is ready: {error:#}"));
                }
                sleep(READY_RETRY).await;
            }
        }
    }
    pending().await
}

/// All that goes on beside a node's life.
pub async fn attend(agent: &Agent) -> Result<Infallible> {
    let Some((metadata, instance)) = agent.cloud() else { return Ok(keep_hints(agent).await) };
    tokio::select! {
        failed = report_ready(metadata, &agent.saved, filled(&agent.underlay)) => failed,
        Err(error) = signal_role(agent, metadata, instance) => Err(error),
        never = keep_hints(agent) => Ok(never),
    }
}

/// The agents of the other instances that have this tag.
pub async fn tagged(agent: &Agent, tag: &Tag) -> Result<Vec<Endpoint>> {
    let (metadata, own) = agent.cloud().context("join.tag needs AWS, GCP or Azure; use join.endpoints here")?;
    let others = metadata.addresses_tagged(own, tag).await?.into_iter().filter(|address| *address != own.address);
    Ok(others.map(|address| SocketAddr::from((address, ports::AGENT)).into()).collect())
}

/// Each address of each name, since the first that takes a connection may be no control plane.
/// A name without an address stays, so that dialling it says why.
pub async fn spread(agent: &Agent, endpoints: &[Endpoint]) -> Vec<Endpoint> {
    let addresses = endpoints.iter().map(|endpoint| async move {
        match cairn_os::resolver::resolve_under(&agent.environment.root, endpoint, ports::AGENT).await {
            Ok(addresses) => addresses.into_iter().map(Endpoint::from).collect(),
            Err(_) => vec![endpoint.clone()],
        }
    });
    futures::future::join_all(addresses).await.concat()
}

async fn signal_role(agent: &Agent, metadata: &Metadata, instance: &Instance) -> Result<()> {
    let mut pause = agent.environment.timing.heartbeat;
    while agent.status.state() != State::Member {
        sleep(pause).await;
    }
    if agent.saved.folder.is_done(TAGGED)? {
        return Ok(());
    }
    let identity = filled(&agent.deed).await.identity;
    let tag = Tag::of_role(identity.cluster, identity.role);
    for attempt in 0..TAG_TRIES {
        match metadata.set_tag(instance, &tag).await {
            Ok(()) => return agent.saved.folder.mark_done(TAGGED),
            Err(error) if attempt == 0 => status::warn(&format!("{error:#}")),
            Err(_) => {}
        }
        sleep(pause).await;
        pause *= 2;
    }
    Ok(())
}

/// While a node is locked or has lost its control planes, looks for them wherever else they may be.
async fn keep_hints(agent: &Agent) -> Infallible {
    let timing = agent.environment.timing;
    let is_searching = || match agent.member.get() {
        Some(member) => member.is_lost(timing),
        None => agent.header.get().is_some() && agent.status.state() == State::Locked,
    };
    let mut heartbeats = 1;
    loop {
        let pause = timing.heartbeat * heartbeats;
        sleep(pause + pause / 512 * (OsRng.next_u32() % 256)).await;
        if is_searching() {
            search(agent).await;
            heartbeats = (heartbeats * 2).min(MAX_HEARTBEATS_BETWEEN_SEARCHES);
        } else {
            heartbeats = 1;
        }
    }
}

async fn search(agent: &Agent) {
    let hint = |endpoints: Vec<Endpoint>| {
        if !endpoints.is_empty() {
            agent.hint(endpoints);
        }
    };
    let join = agent.config.join.as_ref();
    let mut names = join.map(|join| join.endpoints.clone()).unwrap_or_default();
    names.retain(|endpoint| matches!(endpoint.host, Host::Name(_)));
    hint(spread(agent, &names).await);
    if agent.cloud().is_some() {
        // A control plane's configuration names no cluster, but its disk does.
        let by_role = Tag::of_role(filled(&agent.deed).await.identity.cluster, Role::ControlPlane);
        match tagged(agent, join.and_then(|join| join.tag.as_ref()).unwrap_or(&by_role)).await {
            Ok(endpoints) => hint(endpoints),
            Err(error) => tracing::warn!("{error:#}"),
        }
    }
}
