//! A member's one connection to a control plane, with the watch and the heartbeats on it.
//!
//! It runs outside the mesh, which depends on it. Where the underlay gives no answer it runs through the mesh, so that
//! a blocked port does not keep a member from hearing of a removal.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use cairn_api as api;
use cairn_api::registry_client::RegistryClient;
use cairn_channel::{self as channel, Expect};
use cairn_model::{Digest, NodeStatus, Record, ports};
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::ending::Ending;
use super::{Follower, Member};
use crate::status::{REMOVED, State};
use crate::{Agent, Exit, Next, filled, operators};

/// Marks that the registry knows this boot.
pub const REPORTED: &str = "report";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Path {
    Underlay,
    Mesh,
}

pub async fn run(agent: Arc<Agent>, member: Arc<Member>, mut follower: Follower) -> Infallible {
    let (mut credentials, mut last_cause) = (member.credentials.subscribe(), String::new());
    loop {
        tokio::select! {
            () = try_each(&agent, &member, &mut follower, &mut last_cause) => {}
            // They may be of a restored cluster, with another history.
            _ = credentials.changed() => follower.start_over(),
        }
        sleep(agent.environment.timing.round / 4).await;
    }
}

/// Every control plane on the underlay, and then through the mesh those that did not answer.
async fn try_each(agent: &Agent, member: &Member, follower: &mut Follower, last_cause: &mut String) {
    let timing = agent.environment.timing;
    let mut tries: VecDeque<_> = candidates(member).into_iter().map(|record| (record, Path::Underlay)).collect();
    while let Some((record, path)) = tries.pop_front() {
        let Err(error) = tokio::select! {
            ended = serve(agent, member, follower, &record, path) => ended,
            () = until_underlay_answers(agent, member, &record), if path == Path::Mesh => return,
        };
        let cause = error.downcast_ref::<Status>().map_or_else(|| format!("{error:#}"), api::explain);
        let cause = format!("{}: {cause}", record.name);
        let ending = Ending::of(&error);
        match ending {
            Ending::Removed => {
                agent.status.set_state(State::Removed);
                agent.status.fail(REMOVED);
                sleep(timing.silence).await;
            }
            Ending::Superseded => {
                agent.status.fail(&format!("{cause}; this copy of the machine powers off"));
                // It must power off even so.
                let _ = agent.saved.folder.mark_done(crate::machine::SUPERSEDED);
                agent.end(Next::Exit(Exit::PowerOff));
                std::future::pending().await
            }
            _ if path == Path::Mesh => tracing::debug!("no session through the mesh with {cause}"),
            _ if cause != *last_cause => {
                tracing::info!("no session with {cause}");
                *last_cause = cause;
            }
            Ending::Deferred => sleep(timing.heartbeat).await,
            Ending::Failed | Ending::Unanswered => {}
        }
        if ending == Ending::Unanswered && path == Path::Underlay && record.id != member.id {
            tries.push_back((record, Path::Mesh));
        }
    }
}

/// A session leaves the mesh when it can: only on the underlay does a node learn that it is behind NAT, or was removed.
async fn until_underlay_answers(agent: &Agent, member: &Member, record: &Record) {
    loop {
        sleep(agent.environment.timing.silence).await;
        if dial(agent, member, record, Path::Underlay).await.is_ok() {
            tracing::info!("{} answers on the underlay again", record.name);
            return;
        }
    }
}

/// The healthy first, in an order of this node's own, so that members spread evenly.
pub(super) fn candidates(member: &Member) -> Vec<Record> {
    let mut records = member.control_planes.borrow().clone();
    records.sort_by_cached_key(|record| {
        (!record.is_live(), !record.healthy, Digest::of([member.id.0, record.id.0].as_flattened()))
    });
    records
}

async fn dial(agent: &Agent, member: &Member, record: &Record, path: Path) -> Result<Channel> {
    let endpoint = match path {
        // The address in its own record may be the very thing that it has to correct.
        _ if record.id == member.id => SocketAddr::from((Ipv4Addr::LOCALHOST, ports::AGENT)).into(),
        Path::Underlay => record.agent().context("it has no address")?,
        Path::Mesh => SocketAddr::from((record.addresses.mesh, ports::AGENT)).into(),
    };
    let credentials = member.credentials();
    let dialling = channel::dial_member(&endpoint, &credentials, Expect::Node(record.id));
    // Thousands may be waiting after a control plane has died. To give up early is to queue again.
    timeout(agent.environment.timing.silence, dialling).await.context("no answer")?.map_err(channel::Error::into_inner)
}

async fn serve(
    agent: &Agent,
    member: &Member,
    follower: &mut Follower,
    record: &Record,
    path: Path,
) -> Result<Infallible> {
    let control_planes = member.control_planes.borrow().clone();
    follower.meet(&control_planes).await?;
    let channel = dial(agent, member, record, path).await?;
    if path == Path::Mesh {
        tracing::info!("the session with {} runs through the mesh, since the underlay gave no answer", record.name);
    }
    // Heartbeats carry it, and so acknowledge removals.
    let mesh_revision = AtomicI64::new(follower.revision());
    member.session.send_replace(Some((record.id, channel.clone())));
    let _offered = Offered(member);
    tokio::select! {
        ended = operators::follow_control_plane(channel.clone(), agent, member) => ended,
        ended = follow(RegistryClient::new(channel.clone()), member, follower, &mesh_revision) => ended,
        ended = report(RegistryClient::new(channel), agent, member, path, &mesh_revision) => ended,
    }
}

/// While this lives, others may use the session's connection.
struct Offered<'a>(&'a Member);

impl Drop for Offered<'_> {
    fn drop(&mut self) {
        self.0.session.send_replace(None);
    }
}

async fn follow(
    mut client: RegistryClient<Channel>,
    member: &Member,
    follower: &mut Follower,
    mesh_revision: &AtomicI64,
) -> Result<Infallible> {
    let mut terms = member.terms.subscribe();
    terms.mark_changed();
    loop {
        let mut events = client.watch(follower.resume()).await?.into_inner();
        loop {
            let event = tokio::select! {
                event = events.message() => event?.context("the watch ended")?,
                () = member.refresh.notified() => break follower.start_over(),
                _ = terms.changed() => {
                    let behind_nat = terms.borrow_and_update().behind_nat;
                    follower.set_keepalive(behind_nat).await?;
                    continue;
                }
            };
            follower.apply(event, member).await?;
            mesh_revision.store(follower.revision(), Relaxed);
        }
    }
}

async fn report(
    mut client: RegistryClient<Channel>,
    agent: &Agent,
    member: &Member,
    path: Path,
    mesh_revision: &AtomicI64,
) -> Result<Infallible> {
    let timing = agent.environment.timing;
    let (mut underlay, mut reports) = (agent.underlay.subscribe(), member.report.subscribe());
    loop {
        let address = filled(&agent.underlay).await.address.addr().into();
        let report = reports.borrow_and_update().clone();
        let first_of_boot = !agent.saved.folder.is_done(REPORTED)?;
        let request = api::UpdateNodeStatusRequest {
            node_id: member.id.to_string(),
            status: Some(NodeStatus { address, api_ready: report.api_ready }.into()),
            joined: report.joined,
            boot_id: agent.boot.to_string(),
            first_of_boot,
            spec_version: report.spec_version(),
            condition: Some(member.condition(agent, &report)),
            mesh_revision: mesh_revision.load(Relaxed),
        };
        // This is also how a control plane that lost power is noticed.
        match timeout(timing.etcd, client.update_node_status(request)).await.context("no answer to a heartbeat")? {
            Err(status) if status.code() != Code::ResourceExhausted => return Err(status.into()),
            Err(_) => {}
            Ok(terms) => {
                let mut terms = terms.into_inner();
                if let Err(error) = member.take_specs(&mut terms) {
                    tracing::warn!("cannot take the cluster's specification: {error:#}");
                }
                if path == Path::Mesh {
                    // The control plane sees a mesh address, which says nothing of NAT.
                    terms.behind_nat = member.terms.borrow().behind_nat;
                }
                member.terms.send_replace(terms);
                if first_of_boot {
                    agent.saved.folder.mark_done(REPORTED)?;
                }
            }
        }
        member.heard.send_replace(Some(Instant::now()));
        tokio::select! {
            () = sleep(timing.heartbeat) => {}
            _ = underlay.changed() => {}
            _ = reports.changed() => {}
        }
    }
}
