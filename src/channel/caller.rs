//! What the server knows about the sender of a request.

use std::net::SocketAddr;
use std::sync::Arc;

use cairn_attest::{AttestationResult, UnprovisionedNode};
use cairn_model::ClusterId;

use super::Principal;

/// An extension of every request. Each RPC is authorised from it.
#[derive(Clone, Debug)]
pub struct Caller {
    pub connection: ConnectionId,
    pub remote: SocketAddr,
    pub via: Via,
    pub who: Who,
}

/// Unique within one server. Later connections have greater IDs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(pub(super) u64);

/// The protocol that the client chose by ALPN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    /// The server gave evidence.
    Attested,
    /// The client gave evidence, and has no identity.
    Join,
    /// The client gave evidence of its identity.
    Renew,
    /// Both showed certificates.
    Mutual,
}

#[derive(Clone, Debug)]
pub enum Who {
    /// Showed no certificate that this node accepts.
    Unauthenticated,
    Certified {
        cluster: ClusterId,
        principal: Principal,
    },
    /// A node whose evidence passed the policy, and that has no identity yet.
    Candidate(Arc<UnprovisionedNode>),
    /// A node whose evidence passed the policy, and shows an identity in this cluster.
    Attested(Arc<AttestationResult>),
}

impl Via {
    pub fn alpn(self) -> &'static [u8] {
        match self {
            Self::Attested => b"cairn-attest/1",
            Self::Join => b"cairn-join/1",
            Self::Renew => b"cairn-renew/1",
            Self::Mutual => b"h2",
        }
    }
}
