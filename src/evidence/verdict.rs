//! Proof values: holding one means that the checks were made.

use std::collections::BTreeMap;

use super::{AcceptedImage, Refusal, refuse};
use crate::model::{Assurance, Digest, Identity, MachineId, NodeConfig, NodeId, NodeKeys, PublicKey};

/// What verified evidence says about the other end of one connection. Only the verifier makes one.
#[derive(Clone, Debug)]
pub struct Verdict {
    pub(super) keys: NodeKeys,
    pub(super) machine: MachineId,
    pub(super) ours: bool,
    pub(super) assurance: Assurance,
    pub(super) image: AcceptedImage,
    pub(super) configuration: Vec<u8>,
    pub(super) identity: Option<Identity>,
    pub(super) pcrs: BTreeMap<u8, Digest>,
}

/// A node that may be given an identity: it has none, and it obeys our owner key.
#[derive(Clone, Debug)]
pub struct Pristine {
    verdict: Verdict,
    config: NodeConfig,
}

impl Verdict {
    pub fn keys(&self) -> NodeKeys {
        self.keys
    }

    pub fn node_id(&self) -> NodeId {
        self.keys.identity.node_id()
    }

    pub fn machine(&self) -> MachineId {
        self.machine
    }

    /// Whether the endorsement key is pinned, or certified by a CA that the policy marks as ours.
    pub fn ours(&self) -> bool {
        self.ours
    }

    pub fn assurance(&self) -> Assurance {
        self.assurance
    }

    pub fn image(&self) -> &AcceptedImage {
        &self.image
    }

    /// The measured bytes, which need not parse.
    pub fn configuration(&self) -> &[u8] {
        &self.configuration
    }

    pub fn identity(&self) -> Option<Identity> {
        self.identity
    }

    /// The quoted PCRs of the SHA-256 bank.
    pub fn pcrs(&self) -> &BTreeMap<u8, Digest> {
        &self.pcrs
    }

    pub fn pristine(&self, owner: &PublicKey) -> Result<Pristine, Refusal> {
        if let Some(Identity { cluster, node, role, .. }) = self.identity {
            refuse!("the node is not pristine: it is already {role} {node} of cluster {cluster}");
        }
        let config = NodeConfig::parse(&self.configuration)
            .map_err(|cause| Refusal(format!("the node's configuration is not valid: {cause}")))?;
        if config.owner_key != *owner {
            refuse!("the node's configuration names another owner key: {}, and ours is {owner}", config.owner_key);
        }
        Ok(Pristine { verdict: self.clone(), config })
    }
}

impl Pristine {
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    pub fn config(&self) -> &NodeConfig {
        &self.config
    }
}
