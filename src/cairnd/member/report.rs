//! What a member reports of itself in its heartbeats.

use cairn_api as api;
use cairn_trust::{Spec, Status};
use tokio::sync::watch;

pub type Reports = watch::Sender<Report>;

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Report {
    pub api_ready: bool,
    pub joined: bool,
    pub outcome: Outcome,
    /// On a control plane, the version of the specification that its API server runs with.
    pub api_server_version: Option<u64>,
}

/// How the last version that the node has finished trying came out.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Outcome {
    pub version: u64,
    /// Empty if it is in force.
    pub fault: String,
    pub fails_trial: bool,
}

impl Report {
    pub fn condition(&self, spec: &Spec, status: &Status) -> api::NodeCondition {
        let unfinished = || status.explain(&format!("{}, {}", status.state(), status.current_step()));
        api::NodeCondition {
            saved_version: spec.held().version,
            wanted_version: spec.wanted().version,
            tried_version: self.tried_version(),
            fault: self.outcome.fault.clone(),
            fails_trial: self.outcome.fails_trial,
            unfinished: if self.joined { String::new() } else { unfinished() },
        }
    }

    /// The version that is in force with healthy services, or else 0.
    pub fn spec_version(&self) -> u64 {
        if self.outcome.fault.is_empty() { self.tried_version() } else { 0 }
    }

    /// A trial that has failed does not wait for the API server.
    fn tried_version(&self) -> u64 {
        let api_server = self.api_server_version.filter(|_| !self.outcome.fails_trial);
        self.outcome.version.min(api_server.unwrap_or(u64::MAX))
    }
}
