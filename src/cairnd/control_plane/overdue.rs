//! The leader's duty to say whose evidence is overdue, and who is isolated.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use cairn_attest::Policy;
use cairn_model::NodeId;
use cairn_registry::attestation;
use tokio::time::Instant;

use super::leader::Leading;
use crate::controller::{Next, Reconcile};

/// A node may miss one interval, as when the control plane that heard it is lost.
const INTERVALS_UNTIL_OVERDUE: u32 = 2;

/// A new leader, a new node and a new policy each begin a node's time anew.
pub struct Overdue {
    leading: Leading,
    policy: Arc<Policy>,
    /// Since when it has watched each node under this policy.
    watched: HashMap<NodeId, Instant>,
}

impl Overdue {
    pub fn new(leading: Leading) -> Self {
        Self { policy: leading.plane.authority.policy(), leading, watched: HashMap::new() }
    }
}

impl Reconcile for Overdue {
    async fn reconcile(&mut self) -> Result<Next> {
        let Self { leading: Leading { plane, term, .. }, policy, watched } = self;
        let store = &plane.store;
        let enforced = plane.authority.policy();
        if *policy != enforced {
            *policy = enforced;
            watched.clear();
        }
        let since = |id: &NodeId| (*id, watched.get(id).copied().unwrap_or_else(Instant::now));
        *watched = store.view().records.keys().map(since).collect();

        let limit = policy.reattestation.interval * INTERVALS_UNTIL_OVERDUE + store.timing.silence;
        let ages = plane.authority.passes.ages(limit);
        let now = Instant::now();
        let recent = |id| attestation::is_recent(ages.get(&id).copied(), now - *watched.get(&id)?, limit);
        let settled = store.transact(Some(term), |view, writes| {
            if plane.authority.policy_in(view) == *policy {
                attestation::settle(recent, policy.reattestation.on_failure, view, writes);
            }
            Ok(writes.is_full())
        });
        // After a full batch there may be more.
        Ok(Next::After(if settled.await? { Duration::ZERO } else { store.timing.round }))
    }
}
