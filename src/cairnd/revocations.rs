//! Keeps what was revoked, retired or removed from coming back with an old disk.
//!
//! The registry counts such changes. Whoever gives a control plane its disk key also gives the highest count that it
//! knows: the *floor*. The node acts on nothing older, whether that is etcd's data or what it has saved of the registry.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::Result;
use cairn_model::{Digest, NodeId, OperatorId};
use cairn_registry::View;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::control_plane::ControlPlane;
use super::stored::Stored;
use super::ticket::{self, Issuer};
use super::{Agent, blocking};

/// On the state disk.
pub const FILE: &str = "revocations.json";

/// What was valid at one count. It says which of the other saved files may be believed.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Valid {
    counter: u64,
    policy: Digest,
    control_planes: Vec<NodeId>,
    operators: Vec<OperatorId>,
}

/// A restore counts anew, so the generation is the upper half.
pub fn first_of(issuer: &Issuer) -> u64 {
    u64::from(issuer.generation()) << u32::BITS
}

fn counter_in(plane: &ControlPlane, view: &View) -> u64 {
    first_of(&plane.issuer).saturating_add(view.revocations)
}

/// Raises the floor to the registry's count, in the TPM too if that unlocks this node.
pub async fn settle(agent: &Agent) -> Result<()> {
    let Some(plane) = agent.control_plane.get() else { return Ok(()) };
    let counter = counter_in(plane, &plane.store.view());
    if counter > plane.settled_revocations.load(Ordering::Relaxed) {
        agent.saved.raise_floor(counter)?;
        keep_in_tpm(agent, counter).await?;
        plane.settled_revocations.fetch_max(counter, Ordering::Relaxed);
    }
    Ok(())
}

/// The highest count that this node knows.
pub fn highest(agent: &Agent) -> Result<u64> {
    let counted = agent.control_plane.get().map_or(0, |plane| counter_in(plane, &plane.store.view()));
    Ok(agent.saved.floor()?.max(counted))
}

/// Takes the owner's count on a node that runs. A registry that is older goes out of service.
pub fn hear(agent: &Agent, counter: u64) -> Result<()> {
    if let Some(plane) = agent.control_plane.get() {
        plane.store.raise_floor(counter.saturating_sub(first_of(&plane.issuer)));
    }
    agent.saved.raise_floor(counter)
}

/// Does nothing on a node without a seal. A TPM that knows a higher count raises the floor.
pub async fn keep_in_tpm(agent: &Agent, counter: u64) -> Result<()> {
    let tpm = agent.saved.sealed_key()?.and(agent.hardware.tpm().cloned());
    let Some((tpm, claim)) = tpm.zip(agent.claimed()) else { return Ok(()) };
    let held = blocking(move || tpm.raise_counter(&claim.ticket.disk_key, counter)).await?;
    agent.saved.raise_floor(held)
}

/// The registry's copy must have been loaded.
pub async fn follow(agent: Arc<Agent>, plane: Arc<ControlPlane>) -> Infallible {
    let planes =
        |view: &View| view.control_planes().filter(|record| record.is_live()).map(|record| record.id).collect();
    loop {
        let valid = {
            let view = plane.store.view();
            Valid {
                counter: counter_in(&plane, &view),
                policy: ticket::digest_of(plane.policy_in(&view)),
                control_planes: planes(&view),
                operators: view.operators.iter().filter(|held| !held.revoked).map(|held| held.id).collect(),
            }
        };
        let save = async {
            settle(&agent).await?;
            let (folder, valid) = (plane.member.stored.folder.clone(), valid.clone());
            blocking(move || folder.write_json(FILE, &valid)).await
        };
        let saved = save.await.inspect_err(|error| tracing::warn!("cannot keep the revocation counter: {error:#}"));
        // A control plane that joins is the one change here that is not counted.
        let differs = |view: &View| counter_in(&plane, view) != valid.counter || valid.control_planes != planes(view);
        tokio::select! {
            () = plane.store.until(differs) => {}
            () = sleep(plane.store.timing.silence), if saved.is_err() => {}
        }
    }
}

/// Whether the saved policy and list of control planes are recent enough to give this node its key without quorum.
pub fn may_unlock(agent: &Agent, stored: &Stored, issuer: &Issuer, id: NodeId) -> Result<bool> {
    let floor = agent.saved.floor()?;
    Ok(match stored.folder.read_json::<Valid>(FILE)? {
        Some(valid) => {
            valid.counter >= floor && valid.policy == issuer.policy_digest() && valid.control_planes.contains(&id)
        }
        // It has not seen the registry yet, and has heard of no revocation.
        None => floor == 0,
    })
}

/// Those of the saved operators who get in before the registry has spoken. A worker believes none.
pub fn operators(agent: &Agent, stored: &Stored) -> Result<Vec<OperatorId>> {
    let floor = agent.saved.floor()?;
    let valid = stored.folder.read_json::<Valid>(FILE).ok().flatten().filter(|valid| valid.counter >= floor);
    Ok(valid.map(|valid| valid.operators).unwrap_or_default())
}
