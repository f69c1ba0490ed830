//! The step that a restore adds to an Init: etcd takes the backup before the registry or the API server starts.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use cairn_api::{self as api, missing};
use cairn_kube::stored;
use cairn_registry::etcd::Etcd;
use cairn_registry::restore::{Import, returning};
use tokio::time::{sleep, timeout};
use tonic::{Status, Streaming};

use crate::Agent;
use crate::member::Member;
use crate::ticket::Ticket;

/// The step in which the owner is to call Restore.
pub const WANTS_BACKUP: &str = "taking the backup's data from `cairn restore`";
const RESTORED: &str = "restore";

/// It has no limit, as for a pristine node: only the owner can end this wait.
pub async fn await_data(agent: &Agent, member: &Member, etcd: &Etcd) -> Result<()> {
    if member.stored.folder.is_done(RESTORED)? {
        return Ok(());
    }
    let import = Import::new(etcd.clone()).await?;
    let ready = || async { import.check_ready().await.map_err(|status| anyhow!(api::explain(&status))) };
    agent.status.wait("starting etcd", ready).await;
    agent.status.progress(WANTS_BACKUP);
    while !member.stored.folder.is_done(RESTORED)? {
        sleep(agent.environment.timing.round / 4).await;
    }
    Ok(())
}

/// Replaces all that etcd holds, unless an earlier call has come to its end.
pub async fn take_data(
    agent: &Agent,
    ticket: &Ticket,
    first: api::RestoreRequest,
    mut rest: Streaming<api::RestoreRequest>,
) -> Result<(), Status> {
    let (member, issuer) =
        agent.member.get().zip(ticket.issuer.as_ref()).ok_or_else(|| Status::unavailable("etcd has not started"))?;
    let (folder, timing) = (&member.stored.folder, agent.environment.timing);
    let internal = |error: anyhow::Error| Status::internal(format!("{error:#}"));
    let _turn = member.restore_turn.lock().await;
    if folder.is_done(RESTORED).map_err(internal)? {
        return Ok(());
    }
    let mut import = Import::new(issuer.etcd(timing).map_err(internal)?).await?;
    import.clear().await?;

    // This node too, since a tenant's pod may have been waiting under its name.
    let departed = first.departed_names.into_iter().chain([ticket.record.name.to_string()]);
    let departed: BTreeSet<_> = departed.map(String::into_bytes).collect();
    let mut next = first.part;
    loop {
        let api::BackupPart { records, mut entries, last, .. } = next.ok_or_else(|| missing("part"))?;
        let records = api::NodeRecord::check_all(records)?.into_iter().map(|record| returning(record, &ticket.record));
        let records = records.collect::<Result<Vec<_>, _>>()?;
        entries.retain(|entry| !stored::belongs_to(&departed, &entry.key, &entry.value));
        import.write(&records, entries).await?;
        if last {
            break;
        }
        // A caller that has lost power must not keep the turn.
        let request = timeout(timing.silence, rest.message()).await.unwrap_or(Ok(None))?;
        next = request.ok_or_else(|| Status::unavailable("the backup's data stopped before its end"))?.part;
    }
    import.revoke_owner_kubeconfigs().await?;
    import.write(std::slice::from_ref(&ticket.record), Vec::new()).await?;
    folder.mark_done(RESTORED).map_err(internal)
}
