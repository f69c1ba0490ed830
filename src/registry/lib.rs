//! Who is in the cluster: records in etcd, admission and watches.
//!
//! Errors are gRPC statuses, since nearly all of them end at a caller who acts on the code.

pub mod admission;
pub mod attestation;
pub mod backup;
mod election;
pub mod etcd;
pub mod etcd_file;
pub mod etcd_members;
pub mod heartbeats;
pub mod holds;
mod index;
pub mod kms;
pub mod membership;
pub mod operators;
pub mod restore;
mod store;
pub mod trial;
pub mod vanished;
mod view;
pub mod watch;

use std::time::Duration;

pub use election::Term;
pub use heartbeats::Heartbeats;
pub use store::{Store, Writes};
pub use view::View;

/// How patient the cluster is.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// Between a node's heartbeats.
    pub heartbeat: Duration,
    /// A node that is silent for this long is unhealthy.
    pub silence: Duration,
    /// How long a leader that has gone quiet keeps its place. Whole seconds.
    pub lease: Duration,
    /// Between the leader's rounds, and between checks for quorum.
    pub round: Duration,
    /// For one request to etcd.
    pub etcd: Duration,
    /// From admission until a join must have finished.
    pub join: Duration,
    /// How long a node's and a kubelet's certificates last.
    pub certificate: Duration,
}

impl Default for Timing {
    fn default() -> Self {
        Self {
            heartbeat: Duration::from_secs(5),
            // Time for a node to notice a dead control plane and report to another.
            silence: Duration::from_secs(40),
            lease: Duration::from_secs(20),
            round: Duration::from_secs(2),
            // Longer than an election in etcd on a slow machine.
            etcd: Duration::from_secs(10),
            // Control planes join one after the other, and take minutes each under emulation.
            join: Duration::from_secs(3600),
            certificate: Duration::from_secs(365 * 24 * 3600),
        }
    }
}

impl Timing {
    /// For slow machines. A join has time enough already.
    pub fn stretched(self, factor: u32) -> Self {
        let [heartbeat, silence, lease, round, etcd] =
            [self.heartbeat, self.silence, self.lease, self.round, self.etcd].map(|time| time * factor);
        Self { heartbeat, silence, lease, round, etcd, ..self }
    }
}

/// Unix seconds.
pub fn now() -> i64 {
    time::OffsetDateTime::now_utc().unix_timestamp()
}
