//! Instances that were deleted. The cloud's controller deletes the Node, and the leader then ends the record.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use cairn_model::{NodeId, Phase, Record};
use cairn_os::tasks::lock;

use super::{Store, Term, Writes, membership};

/// Since when each member has been both silent and without a Node. A new leader starts with none.
#[derive(Default)]
pub struct Vanished(Mutex<HashMap<NodeId, Instant>>);

impl Vanished {
    /// Dismisses the members that every sweep has found so for `grace`. `nodes` gives the names that must stay.
    pub async fn sweep(
        &self,
        store: &Store,
        term: &Term,
        grace: Duration,
        nodes: impl Future<Output = Result<HashSet<String>>>,
    ) -> Result<()> {
        // A sweep that cannot look begins everybody's time anew.
        let before = std::mem::take(&mut *lock(&self.0));
        store.require_quorum()?;
        let mut gone = store.records(is_silent);
        if gone.is_empty() {
            return Ok(());
        }
        let nodes = nodes.await?;
        gone.retain(|record| !nodes.contains(record.name.as_str()));
        let since = |record: &Arc<Record>| (record.id, before.get(&record.id).copied().unwrap_or_else(Instant::now));
        *lock(&self.0) = gone.iter().map(since).collect();
        gone.retain(|record| before.get(&record.id).is_some_and(|since| since.elapsed() >= grace));

        let (planes, workers): (Vec<_>, Vec<_>) = gone.into_iter().partition(|record| record.is_control_plane());
        for batch in workers.chunks(Writes::BATCH) {
            dismiss(store, term, batch).await?;
        }
        let mut outcome = Ok(());
        for plane in planes {
            match store.check_spare(&plane).await {
                Ok(()) => dismiss(store, term, &[plane]).await?,
                Err(status) => outcome = Err(status.into()),
            }
        }
        outcome
    }
}

/// A node that is joining has no Node yet, and a restored one cannot be heard before its approval.
fn is_silent(record: &Record) -> bool {
    record.provider_id().is_some() && record.phase == Phase::Member && !record.healthy
}

async fn dismiss(store: &Store, term: &Term, records: &[Arc<Record>]) -> Result<()> {
    let dismissed = store.transact(Some(term), |view, writes| {
        let mut names = Vec::new();
        for record in records.iter().filter_map(|record| view.live(record.id)).filter(|record| is_silent(record)) {
            membership::dismiss(record.id, view, writes)?;
            names.push(record.name.clone());
        }
        Ok(names)
    });
    for name in dismissed.await? {
        tracing::info!("removing {name}, which is silent and whose Node was deleted");
    }
    Ok(())
}
