//! Backup and Restore.

use cairn_api::{self as api, field};
use cairn_model::Digest;
use cairn_registry::backup::Snapshot;
use cairn_registry::now;
use futures::stream::{self, BoxStream, StreamExt};
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::status_of;
use crate::Agent;
use crate::control_plane::restore;

const ETCD_FILE: &str = "var/lib/etcd/member/snap/db";

/// It asks nothing of the registry, which may never have started in this boot.
pub async fn backup(agent: &Agent) -> Result<BoxStream<'static, Result<api::BackupPart, Status>>, Status> {
    let open = agent.claimed().zip(agent.member.get());
    let (claim, member) =
        open.ok_or_else(|| Status::unavailable(agent.status.explain("the state disk is not open")))?;
    let ticket = &claim.ticket;
    let issuer =
        ticket.issuer.as_ref().ok_or_else(|| Status::failed_precondition("this node is not a control plane"))?;
    let etcd = issuer.etcd(agent.environment.timing).map_err(status_of)?;
    let snapshot = Snapshot::take(etcd, agent.environment.root.join(ETCD_FILE)).await?;
    tracing::info!("giving the owner a backup of revision {}", snapshot.revision);
    let header = api::BackupHeader {
        spec: Some(member.spec().as_ref().into()),
        pki: Some((&issuer.pki).into()),
        generation: issuer.generation(),
        revision: snapshot.revision,
        quorum: snapshot.quorum,
        time: now(),
        source: ticket.record.name.to_string(),
    };
    let first = api::BackupPart { header: Some(header), ..Default::default() };
    Ok(stream::iter([Ok(first)]).chain(snapshot.into_parts()).boxed())
}

pub async fn restore(agent: &Agent, mut requests: Streaming<api::RestoreRequest>) -> Result<(), Status> {
    let first = timeout(agent.environment.timing.silence, requests.message()).await;
    let first = first.map_err(|_| Status::unavailable("the backup's data did not come"))??.unwrap_or_default();
    let backup: Digest = field("backup", &first.backup)?;
    let claim = agent.claimed().filter(|claim| claim.ticket.backup == Some(backup));
    let claim = claim.ok_or_else(|| Status::failed_precondition("no Init has told this node to take this backup"))?;
    restore::take_data(agent, &claim.ticket, first, requests).await
}
