//! Rejoin and Renew, from the control plane's side.

use std::sync::Arc;

use cairn_api::{self as api, field};
use cairn_attest::{Pristine, Verdict};
use cairn_kube::kubelet;
use cairn_model::{NodeId, Record};
use cairn_registry::{attestation, membership};
use tonic::Status;

use super::{audit, status_of};
use crate::control_plane::ControlPlane;
use crate::ticket::Issuer;
use crate::{Agent, revocations};

pub async fn release_key(
    agent: &Agent,
    candidate: &Pristine,
    request: api::RejoinRequest,
) -> Result<api::DiskKey, Status> {
    let id = field("node_id", &request.node_id)?;
    let issuer = agent.claimed().and_then(|claim| claim.ticket.issuer.clone());
    let issuer = issuer.ok_or_else(|| Status::failed_precondition("this node is not a control plane"))?;
    let record = record_of(agent, &issuer, id).await?;
    attestation::check_fixed(&record, candidate.verdict())?;
    // A pardoned node needs its key to give the evidence that decides.
    if record.failure().is_some_and(|failure| !failure.pardoned) {
        attestation::check_not_isolated(&record)?;
    }
    tracing::info!("gave {} ({id}) its disk key", record.name);
    audit::about(format!("the disk key of {} ({id})", record.name));
    let revocations = revocations::highest(agent).map_err(status_of)?;
    Ok(api::DiskKey { revocations, ..(&issuer.secrets.disk_key(id)).into() })
}

pub async fn renew(
    plane: &ControlPlane,
    verdict: &Verdict,
    request: api::RenewRequest,
) -> Result<api::Renewal, Status> {
    let kubelet_key = kubelet::parse_public_key(&request.kubelet_key)?;
    let record = plane.take_pass(verdict).await?;
    let (key, lifetime) = (verdict.keys().identity, plane.store.timing.certificate);
    plane.issuer.renewal(&record, &key, &kubelet_key, plane.peers(), lifetime).map_err(status_of)
}

/// The registry decides. Only while it cannot, and only for the control planes that it waits for, does the saved list.
async fn record_of(agent: &Agent, issuer: &Issuer, id: NodeId) -> Result<Arc<Record>, Status> {
    let unavailable = match agent.control_plane.get() {
        Some(plane) => match plane.store.live(id).await {
            Ok(record) => return record.ok_or_else(|| membership::not_live(id, &plane.store.view())),
            Err(status) => status,
        },
        None => Status::unavailable("this control plane is still starting"),
    };
    let Some(member) = agent.member.get() else { return Err(unavailable) };
    if !revocations::may_unlock(agent, &member.stored, issuer, id).map_err(status_of)? {
        return Err(unavailable);
    }
    let saved = member.control_planes.borrow().iter().find(|record| record.id == id && record.is_live()).cloned();
    saved.map(Arc::new).ok_or(unavailable)
}
