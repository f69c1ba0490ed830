//! A member's one connection to a control plane, with the watch and the heartbeats on it. It runs outside the mesh.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::{Follower, Member};
use crate::agent::status::{REMOVED, State};
use crate::agent::{Agent, Exit, Next, filled, operators};
use crate::channel::api::{self, registry_client::RegistryClient};
use crate::channel::{self, Expect};
use crate::model::{Digest, NodeStatus, Record, ports};

/// Marks that the registry knows this boot.
pub const REPORTED: &str = "report";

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

async fn try_each(agent: &Agent, member: &Member, follower: &mut Follower, last_cause: &mut String) {
    for record in candidates(member) {
        let Err(error) = serve(agent, member, follower, &record).await;
        let status = error.downcast_ref::<Status>();
        let cause = format!("{}: {}", record.name, status.map_or_else(|| format!("{error:#}"), api::explain));
        match status.map(Status::code) {
            Some(Code::NotFound | Code::PermissionDenied) => {
                agent.status.set_state(State::Removed);
                agent.status.fail(REMOVED);
                sleep(agent.environment.timing.silence).await;
            }
            Some(Code::AlreadyExists) => {
                agent.status.fail(&format!("{cause}; this copy of the machine powers off"));
                agent.end(Next::Exit(Exit::PowerOff));
                std::future::pending().await
            }
            _ if cause != *last_cause => {
                tracing::info!("no session with {cause}");
                *last_cause = cause;
            }
            // It is isolated, and may be for long.
            Some(Code::FailedPrecondition) => sleep(agent.environment.timing.heartbeat).await,
            _ => {}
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

async fn serve(agent: &Agent, member: &Member, follower: &mut Follower, record: &Record) -> Result<Infallible> {
    let control_planes = member.control_planes.borrow().clone();
    follower.meet(&control_planes).await?;
    let endpoint = match record.id == member.id {
        // The address in its own record may be the very thing that it has to correct.
        true => SocketAddr::from((Ipv4Addr::LOCALHOST, ports::AGENT)).into(),
        false => record.agent().context("it has no address")?,
    };
    let credentials = member.credentials();
    let dialling = channel::dial_member(&endpoint, &credentials, Expect::Node(record.id));
    // Thousands may be waiting after a control plane has died. To give up early is to queue again.
    let channel = timeout(agent.environment.timing.silence, dialling).await.context("no answer")??;
    member.session.send_replace(Some((record.id, channel.clone())));
    let _offered = Offered(member);
    tokio::select! {
        ended = operators::follow_control_plane(channel.clone(), agent, member) => ended,
        ended = follow(RegistryClient::new(channel.clone()), member, follower) => ended,
        ended = report(RegistryClient::new(channel), agent, member) => ended,
    }
}

/// While this lives, others may use the session's connection.
struct Offered<'a>(&'a Member);

impl Drop for Offered<'_> {
    fn drop(&mut self) {
        self.0.session.send_replace(None);
    }
}

async fn follow(mut client: RegistryClient<Channel>, member: &Member, follower: &mut Follower) -> Result<Infallible> {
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
        }
    }
}

async fn report(mut client: RegistryClient<Channel>, agent: &Agent, member: &Member) -> Result<Infallible> {
    let timing = agent.environment.timing;
    let (mut underlay, mut reports) = (agent.underlay.subscribe(), member.report.subscribe());
    loop {
        let address = filled(&agent.underlay).await.address.addr().into();
        let report = *reports.borrow_and_update();
        let first_of_boot = !agent.saved.folder.is_done(REPORTED)?;
        let request = api::UpdateNodeStatusRequest {
            node_id: member.id.to_string(),
            status: Some(NodeStatus { address, api_ready: report.api_ready }.into()),
            joined: report.joined,
            boot_id: agent.boot.to_string(),
            first_of_boot,
            spec_version: report.spec_version,
            condition: None,
            mesh_revision: 0,
        };
        // This is also how a control plane that lost power is noticed.
        match timeout(timing.etcd, client.update_node_status(request)).await.context("no answer to a heartbeat")? {
            Err(status) if status.code() != Code::ResourceExhausted => return Err(status.into()),
            Err(_) => {}
            Ok(terms) => {
                let mut terms = terms.into_inner();
                if let Some(spec) = terms.spec.take() {
                    match member.adopt_spec(spec) {
                        Ok(()) => member.report_spec(member.versioned_spec().version),
                        Err(error) => tracing::warn!("cannot take the cluster's specification: {error:#}"),
                    }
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
