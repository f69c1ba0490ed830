//! Whose turn it is to start its API server with new settings.

use cairn_model::{NodeId, Record};
use serde::{Deserialize, Serialize};

use super::View;

/// Absent while no API server is changing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    Turn(NodeId),
    /// No other API server tries this version of the specification.
    Failed {
        version: u64,
        cause: String,
    },
}

impl View {
    /// Whether a control plane may stop its API server for `version`. `serving` says that the server is ready.
    pub fn may_restart(&self, id: NodeId, version: u64, serving: bool) -> bool {
        let is_up = |record: &Record| record.is_live() && record.healthy;
        let is_free = match &self.restart {
            None => true,
            // One that has lost power must not keep the turn.
            Some(Restart::Turn(holder)) => *holder == id || !self.records.get(holder).is_some_and(|it| is_up(it)),
            Some(Restart::Failed { version: failed, .. }) => version > *failed,
        };
        let others = self.control_planes().filter(|other| other.id != id && is_up(other));
        let ready: Vec<_> = others.map(|other| other.status().is_some_and(|status| status.api_ready)).collect();
        // The last one that serves lets those go first that have nothing to lose.
        is_free && (!serving || ready.is_empty() || ready.contains(&true))
    }
}
