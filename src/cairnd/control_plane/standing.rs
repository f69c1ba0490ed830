//! The evidence of members, once it is judged. Passes stay in memory, and only changes of standing reach etcd.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use cairn_api as api;
use cairn_attest::{Policy, Verdict};
use cairn_model::{NodeId, Record};
use cairn_registry::{Heartbeats, Term, attestation, membership, now};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::ControlPlane;

/// A node may miss one turn, as when the control plane that heard it is lost.
const TURNS_UNTIL_OVERDUE: u32 = 2;

#[derive(Default)]
pub struct Attestations {
    /// When each node's evidence last passed.
    pub passes: Heartbeats,
    /// Refusals that are not in the registry yet. Each member has one place, and strangers have none.
    unwritten: watch::Sender<BTreeMap<NodeId, (Arc<Policy>, String)>>,
}

impl ControlPlane {
    /// Takes a member's evidence that passed the policy. Returns its record if it may have new certificates.
    pub async fn take_pass(&self, verdict: &Verdict) -> Result<Arc<Record>, Status> {
        let (id, image) = (verdict.node_id(), &verdict.image().name);
        let record = self.store.live(id).await?.ok_or_else(|| membership::not_live(id, &self.store.view()))?;
        if let Err(status) = attestation::check_fixed(&record, verdict) {
            self.take_refusal(id, &self.issuer.policy(), status.message());
            return Err(status);
        }
        if self.attestations.unwritten.borrow().contains_key(&id) {
            return Err(Status::failed_precondition("earlier evidence of this node was refused"));
        }
        if attestation::passed(id, image, &self.store.view())?.is_some() {
            let update = self.store.transact(None, |view, writes| {
                attestation::passed(id, image, view)?.inspect(|record| writes.put(record));
                Ok(())
            });
            update.await?;
        }
        self.attestations.passes.hear(id, std::time::Duration::ZERO);
        Ok(record)
    }

    /// For evidence that came under the key of `id`. Returns whether that is a node of this cluster.
    pub fn take_refusal(&self, id: NodeId, policy: &Arc<Policy>, reason: &str) -> bool {
        let Some(record) = self.store.view().live(id) else { return false };
        if attestation::can_fail(&record) {
            self.attestations.unwritten.send_modify(|unwritten| {
                unwritten.entry(id).or_insert_with(|| (policy.clone(), reason.into()));
            });
        }
        true
    }
}

/// A refusal is kept until it is written, however long etcd is away.
pub async fn write_failures(plane: Arc<ControlPlane>) -> Infallible {
    let unwritten = &plane.attestations.unwritten;
    let mut changes = unwritten.subscribe();
    loop {
        let next = changes.borrow_and_update().first_key_value().map(|(id, refusal)| (*id, refusal.clone()));
        let Some((id, (policy, reason))) = next else {
            // It fails only without a sender, and `plane` holds one.
            let _ = changes.changed().await;
            continue;
        };
        let written = plane.store.transact(None, |view, writes| {
            // Under a policy that has been replaced since, the node is simply asked again.
            if *plane.policy_in(view) == policy {
                attestation::fail(id, &reason, now(), policy.reattestation.on_failure, view, writes);
            }
            Ok(())
        });
        match written.await {
            Ok(()) => {
                tracing::warn!("refused the evidence of node {id}: {reason}");
                unwritten.send_modify(|unwritten| drop(unwritten.remove(&id)));
            }
            Err(_) => sleep(plane.store.timing.round).await,
        }
    }
}

/// The leader's duty. A new leader, a new node and a new policy each begin a node's time anew.
pub async fn settle(plane: &ControlPlane, term: &Term) {
    let (store, mut policy, mut watched) = (&plane.store, plane.issuer.policy(), HashMap::<NodeId, Instant>::new());
    loop {
        let enforced = plane.issuer.policy();
        if !Arc::ptr_eq(&policy, &enforced) {
            (policy, watched) = (enforced, HashMap::new());
        }
        let since = |id: &NodeId| (*id, watched.get(id).copied().unwrap_or_else(Instant::now));
        watched = store.view().records.keys().map(since).collect();

        let limit = policy.reattestation.interval * TURNS_UNTIL_OVERDUE + store.timing.silence;
        let (ages, at) = (plane.attestations.passes.ages(limit), Instant::now());
        let recent = |id| attestation::is_recent(ages.get(&id).copied(), at - *watched.get(&id)?, limit);
        let settled = store.transact(Some(term), |view, writes| {
            if *plane.policy_in(view) == policy {
                attestation::settle(recent, policy.reattestation.on_failure, view, writes);
            }
            Ok(!writes.is_full())
        });
        let settled = settled.await.inspect_err(|status| tracing::debug!("standings: {}", api::explain(status)));
        // After a full batch there may be more.
        if settled.unwrap_or(true) {
            sleep(store.timing.round).await;
        }
    }
}
