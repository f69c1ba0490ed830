//! Public values of a fixed length, written as lower-case hex.

use std::fmt;
use std::str::FromStr;

use sha2::{Digest as _, Sha256, Sha384};

use super::{Invalid, serde_as_text, text};

macro_rules! hex_values {
    ($($(#[$doc:meta])* $name:ident, $length:literal, $what:literal;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub [u8; $length]);

        impl TryFrom<&[u8]> for $name {
            type Error = Invalid;

            fn try_from(bytes: &[u8]) -> Result<Self, Invalid> {
                let wrong = |_| Invalid(format!("{} has {} bytes, not {}", $what, $length, bytes.len()));
                bytes.try_into().map(Self).map_err(wrong)
            }
        }

        impl FromStr for $name {
            type Err = Invalid;

            fn from_str(text: &str) -> Result<Self, Invalid> {
                text::parse_hex(text, $what).map(Self)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        serde_as_text!($name);
    )+};
}

hex_values! {
    /// A SHA-256 digest, or a PCR in that bank.
    Digest, 32, "a SHA-256 digest";
    /// A SHA-384 digest, or an RTMR.
    Digest384, 48, "a SHA-384 digest";
    /// An Ed25519 public key.
    PublicKey, 32, "a public key";
    /// An X25519 public key.
    WireguardKey, 32, "a WireGuard key";
    /// Derived from the owner's public key.
    OwnerId, 32, "an owner ID";
    /// Derived from the master secret and the measurement salt.
    ClusterId, 32, "a cluster ID";
    /// Derived from the node's public key.
    NodeId, 16, "a node ID";
    /// Derived from the public key of one credential.
    OperatorId, 16, "an operator ID";
    /// Tells one boot of a node from another. It is random.
    BootId, 16, "a boot ID";
    /// The machine under a node: SHA-256 of the TPM endorsement key's SubjectPublicKeyInfo.
    MachineId, 32, "an endorsement key digest";
    /// Keeps the measured identities of two clusters apart, even under one master secret.
    Salt, 32, "a measurement salt";
}

impl Digest {
    /// A PCR after reset.
    pub const ZERO: Self = Self([0; 32]);

    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha256::digest(bytes).into())
    }

    /// Hashes a list so that no other list, and no other label, gives the same input.
    pub fn of_parts(label: &str, parts: &[&[u8]]) -> Self {
        let mut hash = Sha256::new();
        for part in std::iter::once(&label.as_bytes()).chain(parts) {
            hash.update((part.len() as u64).to_be_bytes());
            hash.update(part);
        }
        Self(hash.finalize().into())
    }

    /// The value of a PCR that held `self`, after an event with this digest.
    pub fn extended(self, event: Self) -> Self {
        Self::of([self.0, event.0].concat())
    }
}

impl Digest384 {
    pub const ZERO: Self = Self([0; 48]);

    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(Sha384::digest(bytes).into())
    }

    /// The value of a register after events with these digests.
    pub fn replay(events: impl IntoIterator<Item = Self>) -> Self {
        events.into_iter().fold(Self::ZERO, |value, event| Self::of([value.0, event.0].concat()))
    }
}

impl PublicKey {
    pub fn owner_id(&self) -> OwnerId {
        OwnerId(Digest::of_parts("cairn owner id", &[&self.0]).0)
    }

    pub fn node_id(&self) -> NodeId {
        NodeId::derive("cairn node id", &self.0)
    }

    pub fn operator_id(&self) -> OperatorId {
        OperatorId(NodeId::derive("cairn operator id", &self.0).0)
    }
}

impl WireguardKey {
    /// The ID of a mesh peer that is not a node, and so has no other key.
    pub fn peer_id(&self) -> NodeId {
        NodeId::derive("cairn peer id", &self.0)
    }
}

impl NodeId {
    fn derive(label: &str, key: &[u8]) -> Self {
        let digest = Digest::of_parts(label, &[key]);
        Self(std::array::from_fn(|i| digest.0[i]))
    }
}
