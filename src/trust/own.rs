//! A node's own keys, and what acts with them. A locked node has those that this boot made, until it gets its own back.

use std::sync::Arc;

use anyhow::Result;
use cairn_attest::{AttestationResult, Policy};
use cairn_channel::{self as channel, Server};
use cairn_model::Endpoint;

use crate::attester::Attester;
use crate::boot::Boot;
use crate::calling::{Call, Hints};
use crate::disk::Disk;
use crate::keys::Keys;

pub(crate) struct Own {
    pub boot: Arc<Boot>,
    pub keys: Arc<Keys>,
    pub attester: Attester,
    pub server: Server,
    pub disk: Disk,
    pub hints: Hints,
}

impl Own {
    pub fn new(boot: Arc<Boot>, keys: Keys) -> Result<Self> {
        let keys = Arc::new(keys);
        let attester = boot.attester.for_keys(&keys);
        Ok(Self {
            server: Server::new(attester.clone(), boot.config.owner_key)?,
            disk: Disk::new(boot.clone(), keys.clone()),
            hints: Hints::new(boot.config.join.as_ref()),
            attester,
            keys,
            boot,
        })
    }

    pub fn call<'a>(&'a self, to: &'a Endpoint) -> Call<'a> {
        Call { to, attester: &self.attester, owner: self.boot.config.owner_key }
    }

    /// Holds this node to a policy, as a verifier would.
    pub async fn judge_self(&self, policy: Arc<Policy>) -> Result<AttestationResult, channel::Error> {
        let attester = self.attester.clone();
        let judged = tokio::task::spawn_blocking(move || attester.judge_self(&policy)).await;
        judged.map_err(|error| channel::Error::Local(error.into()))?
    }
}
