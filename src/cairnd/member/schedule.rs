//! When a member attests next.

use std::time::Duration;

use cairn_api as api;
use cairn_attest::Reattestation;
use rand_core::{OsRng, RngCore};
use tokio::time::Instant;

/// After a change of policy, members share this much time for each of them.
const SPREAD_PER_NODE: Duration = Duration::from_millis(20);

pub struct Schedule {
    /// The digest of the policy, once a control plane has named it.
    policy: Option<String>,
    interval: Duration,
    due: Instant,
}

impl Schedule {
    pub fn new() -> Self {
        let interval = Reattestation::default().interval;
        Self { policy: None, interval, due: Instant::now() + interval }
    }

    pub fn is_due(&self) -> bool {
        self.due <= Instant::now()
    }

    /// At a random point in the interval's second half, so that nodes that began together drift apart.
    pub fn begin_again(&mut self) {
        self.due = Instant::now() + self.interval / 2 + part_of(self.interval / 2);
    }

    /// Takes the reply to a heartbeat. A policy that is new to this agent brings the next turn forward.
    pub fn follow(&mut self, terms: &api::UpdateNodeStatusResponse, nodes: usize) {
        if terms.attestation_interval > 0 && self.policy.as_ref() != Some(&terms.policy_digest) {
            self.policy = Some(terms.policy_digest.clone());
            self.interval = Duration::from_secs(terms.attestation_interval.into());
            let spread = SPREAD_PER_NODE.saturating_mul(nodes.try_into().unwrap_or(u32::MAX));
            self.due = self.due.min(Instant::now() + part_of(spread.min(self.interval)));
        }
    }
}

fn part_of(whole: Duration) -> Duration {
    whole.mul_f64(f64::from(OsRng.next_u32()) / f64::from(u32::MAX))
}
