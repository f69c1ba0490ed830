//! Rejoin and Renew, from the control plane's side.

use std::sync::Arc;

use tonic::Status;

use super::status_of;
use crate::agent::Agent;
use crate::agent::control_plane::ControlPlane;
use crate::channel::api::{self, field};
use crate::evidence::{Pristine, Verdict};
use crate::kube::kubelet;
use crate::model::{NodeId, Record};
use crate::registry::membership;

pub async fn release_key(
    agent: &Agent,
    candidate: &Pristine,
    request: api::RejoinRequest,
) -> Result<api::DiskKey, Status> {
    let id = field("node_id", &request.node_id)?;
    let issuer = agent.claimed().and_then(|claim| claim.ticket.issuer.clone());
    let issuer = issuer.ok_or_else(|| Status::failed_precondition("this node is not a control plane"))?;
    let record = standing(agent, id).await?;
    check(&record, candidate.verdict())?;
    tracing::info!("gave {} ({id}) its disk key", record.name);
    Ok((&issuer.secrets.disk_key(id)).into())
}

pub async fn renew(
    plane: &ControlPlane,
    verdict: &Verdict,
    request: api::RenewRequest,
) -> Result<api::Renewal, Status> {
    let (id, kubelet_key) = (verdict.node_id(), kubelet::parse_public_key(&request.kubelet_key)?);
    let record = plane.store.live(id).await?.ok_or_else(|| membership::not_live(id, &plane.store.view()))?;
    check(&record, verdict)?;
    if verdict.identity().map(|identity| identity.role) != record.role() {
        return Err(Status::permission_denied("the node has measured another role than its record has"));
    }
    let (key, lifetime) = (verdict.keys().identity, plane.store.timing.certificate);
    plane.issuer.renewal(&record, &key, &kubelet_key, plane.peers(), lifetime).map_err(status_of)
}

/// The registry decides. Only while it cannot, and only for the control planes that it waits for, does the saved list.
async fn standing(agent: &Agent, id: NodeId) -> Result<Arc<Record>, Status> {
    let unavailable = match agent.control_plane.get() {
        Some(plane) => match plane.store.live(id).await {
            Ok(record) => return record.ok_or_else(|| membership::not_live(id, &plane.store.view())),
            Err(status) => status,
        },
        None => Status::unavailable("this control plane is still starting"),
    };
    let saved = agent.member.get().and_then(|member| {
        member.control_planes.borrow().iter().find(|record| record.id == id && record.is_live()).cloned()
    });
    saved.map(Arc::new).ok_or(unavailable)
}

/// What a record fixes for life.
fn check(record: &Record, verdict: &Verdict) -> Result<(), Status> {
    let Some(node) = record.node.as_ref().filter(|node| node.machine == verdict.machine()) else {
        return Err(Status::permission_denied(format!("node {} is on another machine than this", record.id)));
    };
    if verdict.assurance() < node.assurance {
        let message = format!("the node was admitted with assurance {}, not {}", node.assurance, verdict.assurance());
        return Err(Status::permission_denied(message));
    }
    verdict.image().check_role(node.role).map_err(|refusal| Status::permission_denied(refusal.0))
}
