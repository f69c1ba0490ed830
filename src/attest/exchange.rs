//! The messages between attester and verifier, and what ties them to one connection.

use std::collections::BTreeMap;

use cairn_model::{Digest, NodeKeys, Platform};
use ring::{digest, hmac};

use super::{Collateral, Refusal, refusal, refuse};

/// The attester's claims. None is believed until the evidence is verified.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Hello {
    /// An Ed25519 key, which must be the one that signed the TLS handshake.
    #[prost(bytes = "vec", tag = "1")]
    pub identity_key: Vec<u8>,
    /// An X25519 key.
    #[prost(bytes = "vec", tag = "2")]
    pub wireguard_key: Vec<u8>,
    /// A TPMT_PUBLIC.
    #[prost(bytes = "vec", tag = "3")]
    pub endorsement_key: Vec<u8>,
    /// DER: the endorsement key's own or, on GCP and Azure, the attestation key's. Then any intermediates.
    #[prost(bytes = "vec", repeated, tag = "4")]
    pub certificates: Vec<Vec<u8>>,
    /// A TPMT_PUBLIC.
    #[prost(bytes = "vec", tag = "5")]
    pub attestation_key: Vec<u8>,
    /// Decides which fields of the evidence are read.
    #[prost(enumeration = "Platform", tag = "6")]
    pub platform: i32,
}

/// A secret that a TPM gives up only if it holds both the endorsement key and the attestation key.
/// It is empty on a platform that needs no activation.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Challenge {
    /// The content of a TPM2B_ID_OBJECT.
    #[prost(bytes = "vec", tag = "1")]
    pub credential: Vec<u8>,
    /// The content of a TPM2B_ENCRYPTED_SECRET.
    #[prost(bytes = "vec", tag = "2")]
    pub seed: Vec<u8>,
}

/// The attester's answer to a [`Challenge`]. Each field has one form, and no other is read.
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
    /// The TCG's binary log, in the crypto-agile format.
    #[prost(bytes = "vec", tag = "5")]
    pub firmware_log: Vec<u8>,
    /// Encoded [`AgentEvent`](cairn_model::AgentEvent)s.
    #[prost(bytes = "vec", repeated, tag = "6")]
    pub agent_log: Vec<Vec<u8>>,
    /// The kernel command line, to explain a refusal. It is shown only if the TPM has measured just this text.
    #[prost(string, tag = "7")]
    pub cmdline: String,
    /// As the processor wrote it. This and the rest are empty where the platform has no such thing.
    #[prost(bytes = "vec", tag = "8")]
    pub snp_report: Vec<u8>,
    /// Of version 4 or 5, with its PCK chain.
    #[prost(bytes = "vec", tag = "9")]
    pub tdx_quote: Vec<u8>,
    /// The data of a TDX guest's firmware log.
    #[prost(bytes = "vec", tag = "10")]
    pub ccel: Vec<u8>,
    /// On Azure: what the paravisor left in the TPM.
    #[prost(bytes = "vec", tag = "11")]
    pub paravisor_report: Vec<u8>,
    /// On AWS: a COSE_Sign1 whose `public_key` is the attestation key's TPMT_PUBLIC.
    #[prost(bytes = "vec", tag = "12")]
    pub nitro_document: Vec<u8>,
    /// The cloud's signed word on the instance and its account: binary PKCS#7.
    #[prost(bytes = "vec", tag = "13")]
    pub identity_document: Vec<u8>,
    /// Vendors' items that the verifier may lack. They are verified like its own.
    #[prost(message, optional, tag = "14")]
    pub collateral: Option<Collateral>,
}

/// One exchange as its verifier saw it, as far as it got. Nothing in it is secret once the exchange is over.
#[derive(Clone, PartialEq, prost::Message)]
pub struct Transcript {
    /// Unix seconds.
    #[prost(uint64, tag = "1")]
    pub time: u64,
    /// The connection's TLS exporter value.
    #[prost(bytes = "vec", tag = "2")]
    pub exporter: Vec<u8>,
    /// The key with which the attester signed the handshake.
    #[prost(bytes = "vec", tag = "3")]
    pub tls_key: Vec<u8>,
    /// Absent if the attester sent none.
    #[prost(message, optional, tag = "4")]
    pub hello: Option<Hello>,
    /// What the challenge held.
    #[prost(bytes = "vec", tag = "5")]
    pub activation_secret: Vec<u8>,
    /// Absent if the exchange ended before it.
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
    /// Evidence for one purpose is refused for any other.
    pub purpose: Purpose,
}

impl Hello {
    pub(crate) fn checked_platform(&self) -> Result<Platform, Refusal> {
        let unknown =
            |_| refusal!(Unsupported, "this release does not know platform {}; use a newer one", self.platform);
        Platform::try_from(self.platform).map_err(unknown)
    }
}

impl Binding {
    /// The only value that a node's TPM ever signs.
    pub fn quoted_value(&self, keys: &NodeKeys) -> Digest {
        let purpose = self.purpose.as_str().as_bytes();
        Digest::of_parts("cairn evidence", &[&self.exporter, purpose, &keys.identity.0, &keys.wireguard.0])
    }

    /// The same for a processor or a paravisor, which take 64 bytes.
    pub fn report_data(&self, keys: &NodeKeys) -> [u8; 64] {
        let mut data = [0; 64];
        let statement = [b"cairn report".as_slice(), &self.quoted_value(keys).0].concat();
        data.copy_from_slice(digest::digest(&digest::SHA512, &statement).as_ref());
        data
    }

    /// Whether `signed` is what `value` gives for this very connection and purpose.
    pub(super) fn check(&self, signed: &[u8], value: impl Fn(Self) -> Vec<u8>) -> Result<(), Refusal> {
        match Purpose::ALL.into_iter().find(|&purpose| value(Self { purpose, ..*self }) == signed) {
            Some(purpose) if purpose == self.purpose => Ok(()),
            Some(other) => {
                refuse!(
                    WrongBinding,
                    "the evidence was made for another purpose: {}, not {}",
                    other.as_str(),
                    self.purpose.as_str()
                )
            }
            None => refuse!(
                WrongBinding,
                "the evidence was made for another connection or other keys: it quotes {:.128}, not {}; \
                 something may be relaying it",
                hex::encode(signed),
                hex::encode(value(*self))
            ),
        }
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
    const ALL: [Self; 3] = [Self::Attest, Self::Join, Self::Renew];

    /// The word that goes into the quoted value.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Attest => "attest",
            Self::Join => "join",
            Self::Renew => "renew",
        }
    }
}
