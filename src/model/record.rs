//! What the registry knows of a node, and of a machine that wants to be one.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use super::{
    Addresses, Assurance, BootId, Digest, Endpoint, MachineId, NodeId, NodeName, ProviderId, Role, WireguardKey, ports,
};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Record {
    pub id: NodeId,
    pub name: NodeName,
    pub wireguard: WireguardKey,
    pub addresses: Addresses,
    pub phase: Phase,
    /// Whether its heartbeats arrive. Only the leader sets it.
    pub healthy: bool,
    /// An operator's machine on the mesh has none.
    pub node: Option<Node>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    /// The deadline is in Unix seconds.
    Joining {
        deadline: i64,
    },
    Member,
    /// Final: its credentials no longer work, and the leader is clearing it away.
    Leaving,
    /// A worker from a backup. It keeps its name and addresses, and its credentials work once the owner approves it.
    Restored,
}

/// All but the image, the status, the boot and the attestation status is fixed for life.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub role: Role,
    pub machine: MachineId,
    pub assurance: Assurance,
    /// The name in the policy of the image that its evidence last showed.
    pub image: String,
    /// The reference of its Kubernetes components.
    pub components: Digest,
    pub status: NodeStatus,
    /// The boot that holds this identity, once one has reported.
    pub boot: Option<BootId>,
    #[serde(default)]
    pub standing: AttestationStatus,
    /// Its own word when it was admitted. Only in a cluster with a `[cloud]` table.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<ProviderId>,
}

/// What a node says of itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeStatus {
    /// Where other nodes reach its WireGuard and agent ports.
    pub address: IpAddr,
    pub api_ready: bool,
}

/// What a member's latest evidence has shown.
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

impl Record {
    pub fn role(&self) -> Option<Role> {
        self.node.as_ref().map(|node| node.role)
    }

    pub fn status(&self) -> Option<NodeStatus> {
        self.node.as_ref().map(|node| node.status)
    }

    pub fn provider_id(&self) -> Option<&ProviderId> {
        self.node.as_ref()?.provider_id.as_ref()
    }

    pub fn is_instance(&self, id: &ProviderId) -> bool {
        self.provider_id().is_some_and(|own| own.is_same_instance(id))
    }

    /// Where other nodes reach its agent.
    pub fn agent(&self) -> Option<Endpoint> {
        Some(SocketAddr::new(self.status()?.address, ports::AGENT).into())
    }

    pub fn is_control_plane(&self) -> bool {
        self.role() == Some(Role::ControlPlane)
    }

    pub fn failure(&self) -> Option<&Failure> {
        self.node.as_ref()?.standing.failure()
    }

    /// It is still a member, but is out of the mesh, and its calls are refused.
    pub fn is_isolated(&self) -> bool {
        self.failure().is_some_and(|failure| failure.isolated)
    }

    pub fn is_joining(&self) -> bool {
        matches!(self.phase, Phase::Joining { .. })
    }

    /// Whether its credentials work.
    pub fn is_live(&self) -> bool {
        matches!(self.phase, Phase::Joining { .. } | Phase::Member)
    }

    /// Whether it has finished its join, and has not been removed.
    pub fn is_settled(&self) -> bool {
        matches!(self.phase, Phase::Member | Phase::Restored)
    }

    /// Whether a restore keeps it, unless the owner has removed it since the backup.
    pub fn outlives_restore(&self) -> bool {
        self.is_settled() && !self.is_control_plane()
    }
}

/// A machine that asked to join and is not in.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attempt {
    pub address: IpAddr,
    /// Unix seconds.
    pub time: i64,
    /// Unknown where the evidence was refused.
    pub applicant: Option<Applicant>,
    pub outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Applicant {
    pub id: NodeId,
    pub name: NodeName,
    pub machine: MachineId,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Outcome {
    Waiting,
    Approved,
    Refused(String),
    /// The owner removed it before it had joined. It may still be unprovisioned, and hold an approval.
    Removed,
}
