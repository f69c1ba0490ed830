//! What a boot of one image leaves in the TPM.

use serde::{Deserialize, Serialize};

use super::Digest;

/// The SHA-256 measurements of an image, as predicted from its file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ImageMeasurements {
    /// The Authenticode hash of the boot loader. A bare UKI has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loader: Option<Digest>,
    /// The Authenticode hash of the UKI.
    pub uki: Digest,
    /// The Authenticode hash of the kernel inside the UKI.
    pub kernel: Digest,
    /// The kernel command line, so that a refusal can say how a node's differs.
    pub cmdline: String,
    pub pcr9: Digest,
    pub pcr11: Digest,
}
