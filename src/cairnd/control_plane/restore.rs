//! The step that a restore adds to an Init: etcd takes the backup before the registry or the API server starts.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};
use cairn_api::{self as api, missing};
use cairn_kube::stored;
use cairn_registry::etcd::Etcd;
use cairn_registry::restore::{Import, returning};
use cairn_trust::{Mark, Member, Step, Stored};
use tokio::sync::{Mutex, Notify};
use tokio::time::timeout;
use tonic::{Status, Streaming};

#[derive(Default)]
pub struct Restore {
    /// Held to fill etcd.
    filling: Mutex<()>,
    filled: Notify,
}

impl Restore {
    /// It has no limit, as for an unprovisioned node: only the owner can end this wait.
    pub async fn await_data(&self, status: &cairn_trust::Status, stored: &Stored, etcd: &Etcd) -> Result<()> {
        if stored.folder.has(Mark::RESTORED)? {
            return Ok(());
        }
        let import = Import::new(etcd.clone()).await?;
        let ready = || async { import.check_ready().await.map_err(|status| anyhow!(api::explain(&status))) };
        status.wait("starting etcd", ready).await;
        status.begin(Step { text: "taking the backup's data from `cairn restore`".into(), wants_backup: true });
        while !stored.folder.has(Mark::RESTORED)? {
            self.filled.notified().await;
        }
        Ok(())
    }

    /// Replaces all that etcd holds, unless an earlier call has come to its end.
    pub async fn take_data(
        &self,
        member: &Member,
        first: api::RestoreRequest,
        mut rest: Streaming<api::RestoreRequest>,
    ) -> Result<(), Status> {
        let Member { bundle, stored, peers, .. } = member;
        let timing = peers.timing;
        let issuer = bundle.require_issuer()?;
        let _filling = self.filling.lock().await;
        if stored.folder.has(Mark::RESTORED).map_err(api::internal)? {
            return Ok(());
        }
        let mut import = Import::new(issuer.etcd(timing).map_err(api::internal)?).await?;
        import.clear().await?;

        // This node too, since a tenant's pod may have been waiting under its name.
        let departed = first.departed_names.into_iter().chain([bundle.record.name.to_string()]);
        let departed: BTreeSet<_> = departed.map(String::into_bytes).collect();
        let mut next = first.part;
        loop {
            let api::BackupPart { records, mut entries, last, .. } = next.ok_or_else(|| missing("part"))?;
            let records =
                api::NodeRecord::check_all(records)?.into_iter().map(|record| returning(record, &bundle.record));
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
        import.write(std::slice::from_ref(&bundle.record), Vec::new()).await?;
        stored.folder.mark(Mark::RESTORED).map_err(api::internal)?;
        self.filled.notify_one();
        Ok(())
    }
}
