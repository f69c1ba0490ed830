//! The node's private keys. They are made at its first boot, and leave its memory only under its disk key.

use anyhow::Result;
use cairn_kube::kubelet::KubeletKey;
use cairn_model::{NodeId, Secret, SigningKey};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Keys {
    pub identity: SigningKey,
    pub wireguard: Secret,
    pub kubelet: KubeletKey,
    pub volume: Secret,
    /// It is here, under the disk key, so that a host cannot say that the files need no tags.
    #[serde(default)]
    pub state: StateFormat,
}

/// How the agent's files on the state disk are protected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum StateFormat {
    /// A release that sets no tags wrote the header last.
    #[default]
    Plain,
    /// Version 1 with tags, which such a release can still read after a rollback.
    Tagged,
    /// Version 2, which every new disk has.
    Encrypted,
}

impl Keys {
    pub fn generate() -> Result<Self> {
        Ok(Self {
            identity: SigningKey::random(),
            wireguard: Secret::random(),
            kubelet: KubeletKey::generate()?,
            volume: Secret::random(),
            state: StateFormat::Encrypted,
        })
    }

    pub fn id(&self) -> NodeId {
        self.identity.public().node_id()
    }
}
