//! The kinds of machine that can prove their boot.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Assurance, Invalid};

/// What vouches for a node's registers. The numbers are those on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, prost::Enumeration)]
#[serde(rename_all = "kebab-case")]
pub enum Platform {
    /// A TPM whose endorsement key the policy accepts.
    Tpm = 0,
    /// A NitroTPM.
    Aws = 1,
    /// The virtual TPM in the paravisor of a confidential VM.
    Azure = 2,
    /// The virtual TPM that Google certifies.
    Gcp = 3,
    /// The virtual TPM in the service module of a SEV-SNP guest.
    Svsm = 4,
    /// The TDX module's own registers.
    Tdx = 5,
}

impl Platform {
    /// Whether only credential activation ties its attestation key to its TPM.
    pub fn needs_activation(self) -> bool {
        matches!(self, Self::Tpm | Self::Svsm)
    }

    /// The most that a machine of this platform can prove.
    pub fn best_assurance(self) -> Assurance {
        match self {
            Self::Tpm | Self::Aws => Assurance::Tpm,
            Self::Azure | Self::Gcp | Self::Svsm | Self::Tdx => Assurance::Confidential,
        }
    }
}

impl FromStr for Platform {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let all = [Self::Tpm, Self::Aws, Self::Azure, Self::Gcp, Self::Svsm, Self::Tdx];
        let found = all.into_iter().find(|platform| platform.to_string().eq_ignore_ascii_case(text.trim()));
        found.ok_or_else(|| Invalid(format!("{text:.40?} is not a platform: write aws, azure, gcp, svsm or tdx")))
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tpm => "tpm",
            Self::Aws => "aws",
            Self::Azure => "azure",
            Self::Gcp => "gcp",
            Self::Svsm => "svsm",
            Self::Tdx => "tdx",
        })
    }
}

/// The technology that encrypts a guest's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Processor {
    SevSnp,
    Tdx,
}

impl fmt::Display for Processor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::SevSnp => "SEV-SNP",
            Self::Tdx => "TDX",
        })
    }
}
