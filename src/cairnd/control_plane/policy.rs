//! A change of the policy. It is made only if every control plane would pass under the new one.

use std::sync::Arc;

use cairn_api as api;
use cairn_attest::{AcceptedImage, Policy};
use cairn_channel as channel;
use cairn_model::changes::{self, Change};
use cairn_model::{Invalid, NodeId, Record};
use cairn_registry::{View, attestation};
use futures::future::join_all;
use tokio::time::timeout;
use tonic::Status;

use super::ControlPlane;

pub async fn apply(plane: &ControlPlane, request: api::ApplyPolicyRequest) -> Result<api::ApplyPolicyResponse, Status> {
    let (store, new) = (&plane.store, Arc::new(read(plane, &request.policy)?));
    store.catch_up().await?;
    let old = plane.authority.policy_in(&store.view());
    let planes = control_planes(&store.view());
    let changes = Change::summary(changes::between(&*old, &*new)?).into_iter().map(Into::into).collect();
    let mut response = api::ApplyPolicyResponse { changed: old != new, changes, ..Default::default() };
    if !response.changed {
        return Ok(response);
    }

    let outcomes = join_all(planes.iter().map(|record| attest(plane, record, &new))).await;
    for (record, outcome) in planes.iter().zip(outcomes) {
        let name = &record.name;
        match outcome {
            Ok(()) => {}
            Err(Failed::Refused(cause)) => response.refusals.push(format!("{name}: {cause}")),
            Err(Failed::Unreachable(cause)) if record.healthy => {
                return Err(Status::unavailable(format!("{name} is running, but gave no evidence: {cause}")));
            }
            Err(_) if successor(record, &old, &new).is_some_and(|image| image.control_plane) => {
                response.unchecked.push(name.to_string());
            }
            Err(_) => {
                let cause = "it is down, and its image could no longer be a control plane; bring it back or remove it";
                response.refusals.push(format!("{name}: {cause}"));
            }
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
    let _ = timeout(store.timing.etcd, plane.authority.until_enforced(&new)).await;
    Ok(response)
}

fn read(plane: &ControlPlane, text: &str) -> Result<Policy, Invalid> {
    // Twice, since the limit must also hold for the text that the registry and join bundles will carry.
    let policy = Policy::parse(Policy::parse(text.as_bytes())?.to_toml().as_bytes())?;
    policy.check_usable()?;
    policy.check_cluster(plane.authority.cluster_id()).map_err(|refusal| Invalid(refusal.cause))?;
    Ok(policy)
}

fn control_planes(view: &View) -> Vec<Arc<Record>> {
    view.control_planes().filter(|record| record.is_live()).cloned().collect()
}

enum Failed {
    Refused(String),
    Unreachable(String),
}

/// Holds a control plane's fresh evidence against `policy`. A refusal here changes nobody's attestation status.
async fn attest(plane: &ControlPlane, record: &Record, policy: &Arc<Policy>) -> Result<(), Failed> {
    let credentials = plane.peers.credentials();
    let judged = match record.agent().filter(|_| record.id != plane.peers.id) {
        Some(endpoint) => {
            channel::dial_attested(&endpoint, policy, Some(&credentials)).await.map(|(_, verdict)| verdict)
        }
        None => plane.authority.judge_self(policy.clone()).await,
    };
    let verdict = judged.map_err(|error| match error {
        channel::Error::Unreachable(cause) => Failed::Unreachable(cause.0),
        other => Failed::Refused(other.to_string()),
    })?;
    // By the machine, since a locked node has no ID.
    if record.node.as_ref().is_none_or(|node| node.machine != verdict.machine) {
        return Err(Failed::Unreachable("another machine has its address".into()));
    }
    attestation::check_fixed(record, &verdict).map_err(|status| Failed::Refused(api::explain(&status)))
}

/// The entry of `new` for the image that a node last showed, which may have been renamed.
fn successor<'a>(record: &Record, old: &Policy, new: &'a Policy) -> Option<&'a AcceptedImage> {
    let name = &record.node.as_ref()?.image;
    match old.images.iter().find(|image| image.name == *name) {
        Some(before) => new.images.iter().find(|image| image.measurements == before.measurements),
        None => new.images.iter().find(|image| image.name == *name),
    }
}
