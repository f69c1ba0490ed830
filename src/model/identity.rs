//! Who a node is, and the events in which it measures that.

use ring::digest;
use serde::{Deserialize, Serialize};

use super::{
    ClusterId, Digest, Invalid, NodeId, OwnerId, PublicKey, WireguardKey, from_spelling, serde_as_text, spellings,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    ControlPlane,
    Worker,
}

spellings!(Role { ControlPlane => "control-plane", Worker => "worker" });
serde_as_text!(Role);
from_spelling!(Role, lenient: true, "is not a role: write control-plane or worker");

/// The root of trust that an attestation result rests on, weakest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Assurance {
    /// Whoever runs the TPM or the hypervisor can still forge or read.
    Tpm,
    /// Only the CPU vendor and the pinned firmware can.
    Confidential,
}

spellings!(Assurance { Tpm => "tpm", Confidential => "confidential" });
from_spelling!(Assurance, lenient: false, "is not an assurance level that this version knows");

/// The public keys that a node's evidence vouches for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeKeys {
    /// The key in the node's TLS certificates. The node ID derives from it.
    pub identity: PublicKey,
    pub wireguard: WireguardKey,
}

/// What a node becomes at Init or Join.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub owner: OwnerId,
    pub cluster: ClusterId,
    pub node: NodeId,
    pub role: Role,
}

/// An entry in the agent's log: first the configuration, then at most one identity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AgentEvent {
    /// The bytes as the platform gave them, since they are measured before they are parsed.
    Configuration(Vec<u8>),
    Identity(Identity),
}

impl AgentEvent {
    /// The register that takes the agent's events.
    pub const PCR: u8 = 15;

    const CONFIGURATION: &[u8] = b"cairn configuration\n";
    const IDENTITY: &[u8] = b"cairn identity\n";

    /// The bytes whose hash extends each bank.
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Configuration(bytes) => [Self::CONFIGURATION, bytes].concat(),
            Self::Identity(Identity { owner, cluster, node, role }) => {
                [Self::IDENTITY, format!("{owner} {cluster} {node} {role}").as_bytes()].concat()
            }
        }
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Invalid> {
        if let Some(configuration) = bytes.strip_prefix(Self::CONFIGURATION) {
            return Ok(Self::Configuration(configuration.to_vec()));
        }
        let unknown = || Invalid("the agent's log holds an event of an unknown kind".into());
        let text = bytes.strip_prefix(Self::IDENTITY).and_then(|rest| str::from_utf8(rest).ok());
        let fields: Vec<&str> = text.ok_or_else(unknown)?.splitn(5, ' ').collect();
        let [owner, cluster, node, role] = fields[..] else { return Err(unknown()) };
        let event = Self::Identity(Identity {
            owner: owner.parse()?,
            cluster: cluster.parse()?,
            node: node.parse()?,
            role: role.parse()?,
        });
        // The parsers above are lenient, and one event must have one encoding.
        if event.encode() == bytes { Ok(event) } else { Err(unknown()) }
    }

    /// The value of a register with this hash after these events.
    pub fn replay_with(hash: &'static digest::Algorithm, events: &[Self]) -> Vec<u8> {
        let of = |bytes: &[u8]| digest::digest(hash, bytes).as_ref().to_vec();
        events.iter().fold(vec![0; hash.output_len()], |value, event| of(&[value, of(&event.encode())].concat()))
    }

    /// The SHA-256 value of the register after these events.
    pub fn replay<'a>(events: impl IntoIterator<Item = &'a Self>) -> Digest {
        events.into_iter().fold(Digest::ZERO, |pcr, event| pcr.extended(Digest::of(event.encode())))
    }
}
