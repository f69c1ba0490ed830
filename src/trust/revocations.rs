//! Keeps what was revoked, retired or removed from coming back with an old disk.
//!
//! The registry counts such changes. Whoever gives a control plane its disk key also gives the highest count that it
//! knows: the *floor*. The node acts on nothing older, whether that is etcd's data or what it has saved of the registry.

use anyhow::Result;
use cairn_model::{Digest, NodeId, OperatorId};
use serde::{Deserialize, Serialize};

use crate::issuer::Issuer;
use crate::saved::Saved;
use crate::stored::{REVOCATIONS, Stored};

/// What was valid at one count. It says which of the other saved files may be believed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Valid {
    pub counter: u64,
    pub policy: Digest,
    pub control_planes: Vec<NodeId>,
    pub operators: Vec<OperatorId>,
}

/// Whether the saved policy and list of control planes are recent enough to give this node its key without quorum.
pub(crate) fn may_unlock(saved: &Saved, stored: &Stored, issuer: &Issuer, id: NodeId) -> Result<bool> {
    let floor = saved.floor()?;
    Ok(match stored.folder.read_json::<Valid>(REVOCATIONS)? {
        Some(valid) => {
            valid.counter >= floor && valid.policy == issuer.policy_digest() && valid.control_planes.contains(&id)
        }
        // It has not seen the registry yet, and has heard of no revocation.
        None => floor == 0,
    })
}

/// Those of the saved operators who get in before the registry has spoken. A worker believes none.
pub(crate) fn operators(saved: &Saved, stored: &Stored) -> Result<Vec<OperatorId>> {
    let floor = saved.floor()?;
    let valid = stored.folder.read_json::<Valid>(REVOCATIONS).ok().flatten().filter(|valid| valid.counter >= floor);
    Ok(valid.map(|valid| valid.operators).unwrap_or_default())
}
