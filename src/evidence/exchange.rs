//! The messages between attester and verifier, and what ties them to one connection.

use std::collections::BTreeMap;

use ring::hmac;

use crate::model::{Digest, NodeKeys};

/// The attester's claims. None is believed until the evidence is verified.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Hello {
    #[prost(bytes = "vec", tag = "1")]
    pub identity_key: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    pub wireguard_key: Vec<u8>,
    /// A TPMT_PUBLIC.
    #[prost(bytes = "vec", tag = "3")]
    pub endorsement_key: Vec<u8>,
    /// DER: the endorsement key's own, then any intermediates.
    #[prost(bytes = "vec", repeated, tag = "4")]
    pub certificates: Vec<Vec<u8>>,
    /// A TPMT_PUBLIC.
    #[prost(bytes = "vec", tag = "5")]
    pub attestation_key: Vec<u8>,
}

/// A secret that a TPM gives up only if it holds both the endorsement key and the attestation key.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Challenge {
    /// The content of a TPM2B_ID_OBJECT.
    #[prost(bytes = "vec", tag = "1")]
    pub credential: Vec<u8>,
    /// The content of a TPM2B_ENCRYPTED_SECRET.
    #[prost(bytes = "vec", tag = "2")]
    pub seed: Vec<u8>,
}

#[derive(Clone, PartialEq, prost::Message)]
pub struct Evidence {
    /// See [`Binding::activation_proof`].
    #[prost(bytes = "vec", tag = "1")]
    pub activation_proof: Vec<u8>,
    /// A TPMS_ATTEST.
    #[prost(bytes = "vec", tag = "2")]
    pub quote: Vec<u8>,
    /// A TPMT_SIGNATURE.
    #[prost(bytes = "vec", tag = "3")]
    pub signature: Vec<u8>,
    /// The quoted PCRs of the SHA-256 bank.
    #[prost(btree_map = "uint32, bytes", tag = "4")]
    pub pcrs: BTreeMap<u32, Vec<u8>>,
    #[prost(bytes = "vec", tag = "5")]
    pub firmware_log: Vec<u8>,
    /// Encoded [`AgentEvent`](crate::model::AgentEvent)s.
    #[prost(bytes = "vec", repeated, tag = "6")]
    pub agent_log: Vec<Vec<u8>>,
    /// The kernel command line, to explain a refusal. It is shown only if the TPM has measured just this text.
    #[prost(string, tag = "7")]
    pub cmdline: String,
}

/// One exchange as its verifier saw it, as far as it got. Nothing in it is secret once the exchange is over.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Transcript {
    /// Unix seconds.
    #[prost(uint64, tag = "1")]
    pub time: u64,
    #[prost(bytes = "vec", tag = "2")]
    pub exporter: Vec<u8>,
    #[prost(bytes = "vec", tag = "3")]
    pub tls_key: Vec<u8>,
    #[prost(message, optional, tag = "4")]
    pub hello: Option<Hello>,
    /// What the challenge held.
    #[prost(bytes = "vec", tag = "5")]
    pub activation_secret: Vec<u8>,
    #[prost(message, optional, tag = "6")]
    pub evidence: Option<Evidence>,
}

/// Why evidence is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A node answers whoever dialled it.
    Attest,
    /// A node asks a control plane to admit it.
    Join,
    /// A member shows a control plane that it is still what it was.
    Renew,
}

/// The connection that evidence belongs to. Each end works it out for itself.
#[derive(Clone, Copy)]
pub struct Binding {
    /// The TLS exporter value.
    pub exporter: [u8; 32],
    pub purpose: Purpose,
}

impl Binding {
    /// The only value that a node ever quotes.
    pub fn quoted_value(&self, keys: &NodeKeys) -> Digest {
        let purpose = self.purpose.as_str().as_bytes();
        Digest::of_parts("cairn evidence", &[&self.exporter, purpose, &keys.identity.0, &keys.wireguard.0])
    }

    /// Shows that the challenge was opened, without making the node a decryption service.
    pub fn activation_proof(&self, keys: &NodeKeys, secret: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, secret), &self.activation_statement(keys).0).as_ref().to_vec()
    }

    pub(super) fn is_activation_proof(&self, keys: &NodeKeys, secret: &[u8], proof: &[u8]) -> bool {
        hmac::verify(&hmac::Key::new(hmac::HMAC_SHA256, secret), &self.activation_statement(keys).0, proof).is_ok()
    }

    fn activation_statement(&self, keys: &NodeKeys) -> Digest {
        Digest::of_parts("cairn activation", &[&self.quoted_value(keys).0])
    }
}

impl Purpose {
    pub(super) const ALL: [Self; 3] = [Self::Attest, Self::Join, Self::Renew];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Attest => "attest",
            Self::Join => "join",
            Self::Renew => "renew",
        }
    }
}
