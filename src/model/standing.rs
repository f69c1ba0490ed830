//! What a member's latest evidence has shown.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AttestationStatus {
    #[default]
    Good,
    /// No evidence has come for too long.
    Overdue,
    /// Evidence under its own key was refused. No later evidence ends this without the owner's pardon.
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub reason: String,
    /// Unix seconds.
    pub time: i64,
    /// It is out of the mesh, and its credentials do not work. Never a control plane.
    pub isolated: bool,
    /// The owner lets its next evidence decide.
    pub pardoned: bool,
}

impl AttestationStatus {
    pub fn failure(&self) -> Option<&Failure> {
        match self {
            Self::Failed(failure) => Some(failure),
            Self::Good | Self::Overdue => None,
        }
    }

    pub fn as_str(&self) -> &'static str {
        match self {
            Self::Good => "good",
            Self::Overdue => "overdue",
            Self::Failed(_) => "failed",
        }
    }
}
