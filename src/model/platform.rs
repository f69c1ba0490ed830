//! The kinds of machine that can prove their boot.

use serde::{Deserialize, Serialize};

use super::{Assurance, from_spelling, spellings};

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

spellings!(Platform { Tpm => "tpm", Aws => "aws", Azure => "azure", Gcp => "gcp", Svsm => "svsm", Tdx => "tdx" });
from_spelling!(Platform, lenient: true, "is not a platform: write aws, azure, gcp, svsm or tdx");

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

/// The technology that encrypts a guest's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Processor {
    SevSnp,
    Tdx,
}

spellings!(Processor { SevSnp => "SEV-SNP", Tdx => "TDX" });
