//! The enforced policy: the registry's, or while that has none the ticket's.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use cairn_api as api;
use cairn_attest::{AcceptedImage, Policy};
use cairn_channel::{self as channel, Unreachable};
use cairn_model::changes::{self, Change};
use cairn_model::{Invalid, NodeId, Record};
use cairn_registry::{View, attestation};
use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::ControlPlane;
use crate::{Agent, blocking};

impl ControlPlane {
    pub fn policy_in<'a>(&'a self, view: &'a View) -> &'a Arc<Policy> {
        view.policy.as_ref().unwrap_or(&self.issuer.given_policy)
    }
}

/// Judges by what the registry holds. Returns that, which is `None` while the ticket's policy holds.
pub fn enforce(agent: &Agent, plane: &ControlPlane) -> Option<Arc<Policy>> {
    let held = plane.store.view().policy.clone();
    let policy = held.as_ref().unwrap_or(&plane.issuer.given_policy);
    if *policy != plane.issuer.policy() {
        agent.server.set_policy(policy.clone());
        plane.issuer.enforce(policy.clone());
        tracing::info!("the policy has changed");
    }
    held
}

/// Enforces what the registry holds, and keeps it on the state disk for a cold start.
pub async fn follow(agent: Arc<Agent>, plane: Arc<ControlPlane>) -> Infallible {
    // A copy that has not been loaded has no policy either.
    plane.store.until(|view| view.revision > 0).await;
    loop {
        // Before the write, which the host can hold up.
        let held = enforce(&agent, &plane);
        let (stored, kept) = (plane.member.stored.clone(), held.clone());
        let saved = blocking(move || stored.save_policy(kept.as_deref())).await;
        if let Err(error) = &saved {
            tracing::warn!("cannot keep the policy on the state disk: {error:#}");
        }
        let address = |policy: &Option<Arc<Policy>>| policy.as_ref().map(Arc::as_ptr);
        tokio::select! {
            () = plane.store.until(|view| address(&view.policy) != address(&held)) => {}
            () = sleep(plane.store.timing.silence), if saved.is_err() => {}
        }
    }
}

pub async fn apply(
    agent: &Agent,
    plane: &ControlPlane,
    request: api::ApplyPolicyRequest,
) -> Result<api::ApplyPolicyResponse, Status> {
    let (store, new) = (&plane.store, Arc::new(read(plane, &request.policy)?));
    store.catch_up().await?;
    let old = plane.policy_in(&store.view()).clone();
    let planes = control_planes(&store.view());
    let changes = Change::summary(changes::between(&*old, &*new)?).into_iter().map(Into::into).collect();
    let mut response = api::ApplyPolicyResponse { changed: old != new, changes, ..Default::default() };
    if !response.changed {
        return Ok(response);
    }

    let outcomes = join_all(planes.iter().map(|record| attest(agent, plane, record, &new))).await;
    for (record, outcome) in planes.iter().zip(outcomes) {
        let (name, Err(error)) = (&record.name, outcome) else { continue };
        if error.downcast_ref::<Unreachable>().is_none() {
            response.refusals.push(format!("{name}: {error:#}"));
        } else if record.healthy {
            return Err(Status::unavailable(format!("{name} is running, but gave no evidence: {error:#}")));
        } else if successor(record, &old, &new).is_some_and(|image| image.control_plane) {
            response.unchecked.push(name.to_string());
        } else {
            let cause = "it is down, and its image could no longer be a control plane; bring it back or remove it";
            response.refusals.push(format!("{name}: {cause}"));
        }
    }
    let is_dropped = |record: &&Arc<Record>| record.node.is_some() && successor(record, &old, &new).is_none();
    response.dropped = store.view().records.values().filter(is_dropped).map(|record| record.name.to_string()).collect();
    if request.dry_run || !response.refusals.is_empty() {
        return Ok(response);
    }

    let ids = |records: &[Arc<Record>]| records.iter().map(|record| record.id).collect::<Vec<NodeId>>();
    let written = store.transact(None, |view, writes| {
        if ids(&control_planes(view)) != ids(&planes) {
            return Err(Status::unavailable("the control planes changed meanwhile; try again"));
        }
        writes.put_policy(&new);
        Ok(())
    });
    written.await?;
    // It is in the registry either way.
    let _ = timeout(store.timing.etcd, plane.issuer.until_enforced(&new)).await;
    Ok(response)
}

fn read(plane: &ControlPlane, text: &str) -> Result<Policy, Invalid> {
    // Twice, since the limit must also hold for the text that the registry and tickets will carry.
    let policy = Policy::parse(Policy::parse(text.as_bytes())?.to_toml().as_bytes())?;
    policy.check_usable()?;
    policy.check_cluster(plane.issuer.secrets.cluster_id()).map_err(|refusal| Invalid(refusal.cause))?;
    Ok(policy)
}

fn control_planes(view: &View) -> Vec<Arc<Record>> {
    view.control_planes().filter(|record| record.is_live()).cloned().collect()
}

/// Holds a control plane's fresh evidence against `policy`. A refusal here changes nobody's standing.
async fn attest(agent: &Agent, plane: &ControlPlane, record: &Record, policy: &Arc<Policy>) -> Result<()> {
    let verdict = match record.agent().filter(|_| record.id != plane.member.id) {
        Some(endpoint) => {
            channel::dial_attested(&endpoint, policy, Some(&plane.member.credentials()))
                .await
                .map_err(channel::Error::into_inner)?
                .1
        }
        None => {
            let (attester, policy) = (agent.attester.clone(), policy.clone());
            blocking(move || attester.judge_self(&policy).map_err(cairn_channel::Error::into_inner)).await?
        }
    };
    // By the machine, since a locked node has no ID.
    if record.node.as_ref().is_none_or(|node| node.machine != verdict.machine()) {
        return Err(Unreachable("another machine has its address".into()).into());
    }
    attestation::check_fixed(record, &verdict).map_err(|status| anyhow!(api::explain(&status)))
}

/// The entry of `new` for the image that a node last showed, which may have been renamed.
fn successor<'a>(record: &Record, old: &Policy, new: &'a Policy) -> Option<&'a AcceptedImage> {
    let name = &record.node.as_ref()?.image;
    match old.images.iter().find(|image| image.name == *name) {
        Some(before) => new.images.iter().find(|image| image.measurements == before.measurements),
        None => new.images.iter().find(|image| image.name == *name),
    }
}
