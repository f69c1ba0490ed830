//! Whether a service that has started, or was found down, has settled.

use cairn_api::ServiceReport;
use cairn_registry::Timing;
use tokio::time::Instant;

/// How often a service must have ended before it counts as broken. A kubelet ends while containerd restarts.
pub const FAILURES: u32 = 3;
/// For how many heartbeats it must stay up. A kubelet listens before it has checked all its arguments.
const STEADY_HEARTBEATS: u32 = 3;
/// How many times `silence` it has to come up.
const PATIENCE: u32 = 3;

pub struct Probation {
    began: Instant,
    /// The count of its restarts at the beginning.
    earlier_restarts: u32,
    /// Since when it has been up, and with which count.
    up: Option<(Instant, u32)>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Health {
    Unknown,
    Good,
    /// It may still recover.
    Bad(String),
}

impl Probation {
    pub fn begin(now: Instant) -> Self {
        Self { began: now, earlier_restarts: u32::MAX, up: None }
    }

    pub fn observe(&mut self, now: Instant, is_up: bool, service: &ServiceReport, timing: Timing) -> Health {
        let ServiceReport { name, restarts, last_exit, last_words, .. } = service;
        // systemd counts from zero again after a restart that was asked for.
        self.earlier_restarts = self.earlier_restarts.min(*restarts);
        let unbroken = self.up.filter(|(_, count)| count == restarts);
        self.up = is_up.then(|| unbroken.unwrap_or((now, *restarts)));

        let ends = restarts - self.earlier_restarts;
        let is_late = !is_up && now - self.began > timing.silence * PATIENCE;
        if self.up.is_some_and(|(since, _)| now - since >= timing.heartbeat * STEADY_HEARTBEATS) {
            Health::Good
        } else if ends >= FAILURES || (is_late && !service.running && !last_exit.is_empty()) {
            Health::Bad(format!("{name} keeps ending ({last_exit}): {last_words}"))
        } else if is_late {
            Health::Bad(format!("{name} does not answer"))
        } else {
            Health::Unknown
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Each look has its second, whether the service is up, and its count of restarts.
    fn after(looks: &[(u64, bool, u32)]) -> Health {
        let (began, mut health) = (Instant::now(), Health::Unknown);
        let mut probation = Probation::begin(began);
        for &(second, running, restarts) in looks {
            let (last_exit, last_words) = ("exit status: 1".into(), "no such flag".into());
            let service = ServiceReport { name: "kubelet".into(), running: true, restarts, last_exit, last_words };
            health = probation.observe(began + Duration::from_secs(second), running, &service, Timing::default());
        }
        health
    }

    #[test]
    fn a_service_is_good_only_once_it_has_stayed_up() {
        assert_eq!(after(&[(0, true, 9), (15, true, 9)]), Health::Good);
        assert_eq!(after(&[(0, true, 9), (5, false, 9), (15, true, 9)]), Health::Unknown);
        assert_eq!(after(&[(0, true, 9), (15, true, 10)]), Health::Unknown, "it ended between two looks");
    }

    #[test]
    fn one_that_keeps_ending_or_never_answers_is_bad_until_it_recovers() {
        let ending = [(0, true, 9), (5, true, 0), (10, true, 3)];
        assert_eq!(after(&ending), Health::Bad("kubelet keeps ending (exit status: 1): no such flag".into()));
        assert_eq!(after(&[&ending[..], &[(25, true, 3)]].concat()), Health::Good);
        assert_eq!(after(&[(0, false, 0), (121, false, 0)]), Health::Bad("kubelet does not answer".into()));
    }
}
