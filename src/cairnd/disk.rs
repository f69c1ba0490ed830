//! The state disk through a node's life: found, mounted, given its header, and destroyed.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use cairn_host::state_disk::Volume;
use cairn_host::state_disk::header::{self, Found};
use cairn_host::tpm::Measured;
use cairn_model::{Assurance, Endpoint, Role, Unlock};
use cairn_registry::now;

use super::header::Header;
use super::stored::Stored;
use super::ticket::Ticket;
use super::{Agent, Exit, Next, blocking, filled, revocations, status};

const RESET: &str = "reset";

pub enum Content {
    Blank,
    Ours(Box<Header>),
    /// Why no key can open it.
    Unusable(String),
}

pub async fn look(agent: &Agent) -> Result<Content> {
    let (machine, device) = (filled(&agent.machine_id).await, agent.machine.state_disk().await?);
    Ok(match blocking(move || header::read(&device)).await? {
        Found::Blank => Content::Blank,
        Found::Other(cause) => Content::Unusable(cause),
        Found::Header(bytes) => match Header::parse(&bytes, agent.config.owner_key, machine) {
            Ok(header) => Content::Ours(header.into()),
            Err(cause) => Content::Unusable(format!("{cause:#}")),
        },
    })
}

/// Mounts the volume, and puts the clock forward to the time that is saved there.
pub async fn mount(agent: &Agent, measured: &Measured, volume: Volume) -> Result<Stored> {
    agent.machine.mount_state(measured, &agent.keys.volume, volume).await?;
    let stored = Stored::open(&agent.environment.root, &agent.keys)?;
    if agent.saved.unlocked()?.is_some_and(|unlocked| unlocked.untagged) {
        let stored = stored.clone();
        blocking(move || stored.adopt()).await?;
    }
    let _turn = agent.clock_turn.lock().await;
    if let Some(saved) = stored.clock()?.filter(|saved| *saved > now()) {
        tracing::warn!("the clock was {} seconds behind the time that this node has seen", saved - now());
        agent.machine.set_clock(SystemTime::UNIX_EPOCH + Duration::from_secs(saved.try_into()?)).await?;
    }
    Ok(stored)
}

/// Seals the disk key, if the cluster wants that and no seal is known to open.
pub async fn seal(agent: &Agent, ticket: &Ticket) -> Result<()> {
    let _turn = agent.disk_turn.lock().await;
    if ticket.role == Role::ControlPlane && ticket.spec.unlock == Unlock::Tpm && agent.saved.sealed_key()?.is_none() {
        ensure!(!is_being_reset(agent)?, "the node is being reset");
        let assurance = assurance(ticket);
        let Some(tpm) = agent.hardware.tpm_for_seal(assurance).cloned() else {
            status::warn("no TPM inside this guest can keep the disk key; a cold start will need `cairn recover`");
            return Ok(());
        };
        let key = ticket.disk_key.clone();
        let sealed = blocking(move || tpm.seal(&key, assurance)).await;
        agent.saved.save_sealed_key(&sealed.context("the TPM cannot keep the key, as `unlock = \"tpm\"` asks")?)?;
    }
    revocations::keep_in_tpm(agent, agent.saved.floor()?).await
}

/// What the node was admitted with, and so what its seal must uphold.
pub fn assurance(ticket: &Ticket) -> Assurance {
    ticket.record.node.as_ref().map_or(Assurance::Confidential, |node| node.assurance)
}

/// From the first of these on, the disk is not blank. What the node needs to go on must be stored before.
pub async fn write_header(agent: &Agent, ticket: &Ticket, hints: Vec<Endpoint>) -> Result<()> {
    let _turn = agent.disk_turn.lock().await;
    ensure!(!is_being_reset(agent)?, "the node is being reset");
    let (deed, device) = (filled(&agent.deed).await, agent.machine.state_disk().await?);
    let bytes = Header::new(deed, &ticket.disk_key, &agent.keys, agent.saved.sealed_key()?, hints)?.encode();
    blocking(move || header::write(&device, &bytes)).await
}

/// Destroys the keys and reboots. Once this has begun, no agent of this boot writes a header or a seal.
pub async fn reset(agent: Arc<Agent>) -> Result<()> {
    let _turn = agent.disk_turn.lock().await;
    let (device, tpm) = (agent.machine.state_disk().await?, agent.hardware.tpm().cloned());
    agent.saved.folder.mark_done(RESET)?;
    blocking(move || tpm.map_or(Ok(()), |tpm| tpm.destroy_seal()).and_then(|()| header::wipe(&device))).await?;
    agent.end(Next::Exit(Exit::Reboot));
    Ok(())
}

pub fn is_being_reset(agent: &Agent) -> Result<bool> {
    agent.saved.folder.is_done(RESET)
}
