//! The hash algorithms that registers are kept in.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ring::digest;
use serde::{Deserialize, Serialize};

/// Only a dynamic launch clears these, and only then can they be extended.
const DYNAMIC_PCRS: RangeInclusive<u32> = 17..=22;

/// PCR values by bank and index.
pub type Banks = BTreeMap<Bank, BTreeMap<u32, Vec<u8>>>;

/// A set of PCRs that share a hash algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Bank {
    /// Read only for inspection; it admits no node.
    Sha1,
    /// The bank by which a TPM's boot is judged.
    Sha256,
    /// Also the hash of RTMRs, and of a NitroTPM's documents.
    Sha384,
    /// Read only for inspection.
    Sha512,
}

impl Bank {
    /// In lower case, as in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sha1 => "sha1",
            Self::Sha256 => "sha256",
            Self::Sha384 => "sha384",
            Self::Sha512 => "sha512",
        }
    }

    /// The length of a digest in bytes.
    pub fn size(self) -> usize {
        self.algorithm().output_len()
    }

    /// The digest of `bytes` under this bank's algorithm.
    pub fn hash(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.algorithm(), bytes).as_ref().to_vec()
    }

    /// What a PCR holds while nothing has extended it.
    pub fn resting_value(self, pcr: u32) -> Vec<u8> {
        vec![if DYNAMIC_PCRS.contains(&pcr) { 0xff } else { 0 }; self.size()]
    }

    /// Takes a TPM_ALG_ID.
    pub(crate) fn from_id(id: u16) -> Option<Self> {
        match id {
            0x04 => Some(Self::Sha1),
            0x0b => Some(Self::Sha256),
            0x0c => Some(Self::Sha384),
            0x0d => Some(Self::Sha512),
            _ => None,
        }
    }

    fn algorithm(self) -> &'static digest::Algorithm {
        match self {
            Self::Sha1 => &digest::SHA1_FOR_LEGACY_USE_ONLY,
            Self::Sha256 => &digest::SHA256,
            Self::Sha384 => &digest::SHA384,
            Self::Sha512 => &digest::SHA512,
        }
    }
}
