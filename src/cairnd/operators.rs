//! What a member knows of the operators: a control plane from its registry, a worker from its session.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_api as api;
use cairn_api::operators_client::OperatorsClient;
use cairn_model::{Operator, OperatorId, Role};
use cairn_registry::now;
use tokio::sync::watch;
use tokio::time::sleep;
use tonic::Status;
use tonic::transport::Channel;

use super::control_plane::ControlPlane;
use super::member::Member;
use super::stored::Stored;
use super::{Agent, blocking, revocations};

const FILE: &str = "operators.json";
/// The clock may be stepped, and a failed save is tried again.
const MAX_SLEEP_SECONDS: u64 = 60;

pub struct Operators {
    /// As last heard, in this boot or an earlier one.
    pub list: watch::Sender<Vec<Operator>>,
    /// Whether a worker's session has brought the list, and still runs.
    following: watch::Sender<bool>,
}

impl Operators {
    /// A list that cannot be read lets nobody in, until the registry's comes.
    fn load(stored: &Stored) -> Self {
        let saved: Option<Vec<Operator>> = stored.folder.read_json(FILE).ok().flatten();
        Self { list: watch::Sender::new(saved.unwrap_or_default()), following: watch::Sender::default() }
    }

    /// As this boot has heard them or, before that, those on the disk of whom no later revocation may be missing.
    pub fn believed(agent: &Agent, stored: &Stored) -> Result<Self> {
        let operators = Self::load(stored);
        match agent.saved.folder.read_json(FILE)? {
            Some(list) => drop(operators.list.send_replace(list)),
            None => {
                let valid = revocations::operators(agent, stored)?;
                operators.list.send_modify(|list| list.retain(|operator| valid.contains(&operator.id)));
            }
        }
        Ok(operators)
    }

    pub fn get(&self, id: OperatorId) -> Option<Operator> {
        self.list.borrow().iter().find(|operator| operator.id == id).cloned()
    }

    fn take(&self, new: &[Operator]) {
        self.list.send_if_modified(|list| std::mem::replace(list, new.to_vec()) != new);
    }
}

/// An operator whose credential is valid, for all that this node has heard.
pub fn valid(agent: &Agent, id: OperatorId) -> Result<Operator, Status> {
    let unknown = || Status::unavailable("this node has not heard of the operator's credential");
    let operator = agent.member.get().and_then(|member| member.operators.get(id)).ok_or_else(unknown)?;
    let now = now();
    if !operator.is_valid(now) {
        let message =
            format!("the credential of {} is {}; ask the owner for another", operator.name, operator.state(now));
        return Err(Status::permission_denied(message));
    }
    Ok(operator)
}

/// Whether this node would have heard of a revocation.
pub fn are_current(agent: &Agent) -> bool {
    match (agent.control_plane.get(), agent.member.get()) {
        (Some(plane), _) => plane.store.require_quorum().is_ok(),
        (None, Some(member)) => *member.operators.following.borrow() && !member.is_lost(agent.environment.timing),
        (None, None) => false,
    }
}

/// Takes the list from a control plane's copy of the registry.
pub fn publish(plane: &ControlPlane) {
    // The copy is held meanwhile, so an older list never follows a newer one.
    let view = plane.store.view();
    plane.member.operators.take(&view.operators);
}

/// The copy must have been loaded.
pub async fn follow_registry(plane: Arc<ControlPlane>) -> Infallible {
    loop {
        let held = plane.store.view().operators.clone();
        publish(&plane);
        plane.store.until(|view| !Arc::ptr_eq(&view.operators, &held)).await;
    }
}

/// Part of a member's session.
pub async fn follow_control_plane(channel: Channel, agent: &Agent, member: &Member) -> Result<Infallible> {
    struct Following<'a>(&'a Operators);

    impl Drop for Following<'_> {
        fn drop(&mut self) {
            self.0.following.send_replace(false);
        }
    }

    if is_control_plane(agent) {
        return std::future::pending().await;
    }
    let _following = Following(&member.operators);
    let mut client = OperatorsClient::new(channel);
    let mut lists = client.watch_operators(api::ListOperatorsRequest {}).await?.into_inner();
    loop {
        let list = lists.message().await?.context("the watch on the operators ended")?;
        member.operators.take(&list.check()?);
        member.operators.following.send_replace(true);
    }
}

/// Ends the connections to port 9000 of those whose credentials end, and keeps the list on the state disk.
pub async fn enforce(agent: Arc<Agent>, member: Arc<Member>) -> Infallible {
    let mut lists = member.operators.list.subscribe();
    let mut saved = Operators::load(&member.stored).list.borrow().clone();
    loop {
        let (list, now) = (lists.borrow_and_update().clone(), now());
        let valid: BTreeSet<_> = list.iter().filter(|held| held.is_valid(now)).map(|held| held.id).collect();
        agent.server.keep_operators(|id| valid.contains(&id));
        // For the next agent of this boot, which cannot tell how old the disk's list is.
        if let Err(error) = agent.saved.folder.write_json(FILE, &list) {
            tracing::warn!("cannot keep the operators: {error:#}");
        }
        if list != saved {
            let (folder, kept) = (member.stored.folder.clone(), list.clone());
            match blocking(move || folder.write_json(FILE, &kept)).await {
                Ok(()) => saved.clone_from(&list),
                Err(error) => tracing::warn!("cannot keep the operators on the state disk: {error:#}"),
            }
        }
        let left = list.iter().filter(|operator| operator.is_valid(now)).map(|operator| operator.expires.abs_diff(now));
        let pause = Duration::from_secs(left.fold(MAX_SLEEP_SECONDS, u64::min));
        tokio::select! {
            _ = lists.changed() => {}
            () = sleep(pause) => {}
        }
    }
}

fn is_control_plane(agent: &Agent) -> bool {
    agent.claimed().is_some_and(|claim| claim.ticket.role == Role::ControlPlane)
}
