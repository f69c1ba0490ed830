//! The sealed disk key of a control plane that has two images.

use anyhow::{Context, Result, ensure};
use cairn_attest::{Bank, EventLog};
use cairn_host::tpm::Tpm;
use cairn_model::{Assurance, Digest, ImageMeasurements, Secret};

use crate::member::Member;
use crate::ticket::Ticket;
use crate::{Agent, blocking, disk};

/// Makes the seal open under `next` too. The parent stays, so the header's seal works until the new one is there.
pub async fn for_both(
    agent: &Agent,
    member: &Member,
    ticket: &Ticket,
    next: ImageMeasurements,
    predates_acpi_seals: bool,
) -> Result<()> {
    disk::seal(agent, ticket).await?;
    let own = disk::assurance(ticket);
    let assurances = [own, if predates_acpi_seals { Assurance::Tpm } else { own }];
    replace(agent, member, ticket, move |tpm, key, held| {
        let changed = [(4, applications(tpm.firmware_log(), &next)?), (9, next.pcr9), (11, next.pcr11)];
        tpm.seal_for_both(key, assurances, held, &changed)
    })
    .await
}

/// Seals for the running image under a new parent, which ends every copy of an earlier seal.
pub async fn for_this_alone(agent: &Agent, member: &Member, ticket: &Ticket) -> Result<()> {
    disk::seal(agent, ticket).await?;
    let assurance = disk::assurance(ticket);
    replace(agent, member, ticket, move |tpm, key, _| tpm.seal(key, assurance)).await
}

/// Does nothing on a node without a seal.
async fn replace(
    agent: &Agent,
    member: &Member,
    ticket: &Ticket,
    make: impl FnOnce(&Tpm, &Secret, &[u8]) -> Result<Vec<u8>> + Send + 'static,
) -> Result<()> {
    let turn = agent.disk_turn.lock().await;
    let Some((tpm, held)) = agent.hardware.tpm().cloned().zip(agent.saved.sealed_key()?) else { return Ok(()) };
    ensure!(!disk::is_being_reset(agent)?, "the node is being reset");
    let key = ticket.disk_key.clone();
    let sealed = blocking(move || make(&tpm, &key, &held)).await?;
    agent.saved.save_sealed_key(&sealed)?;
    drop(turn);
    disk::write_header(agent, ticket, member.other_control_planes()).await
}

/// PCR 4 after a boot like this one, but for its last two programs: the UKI and its kernel.
fn applications(firmware_log: &[u8], next: &ImageMeasurements) -> Result<Digest> {
    let log = EventLog::parse(firmware_log)?;
    let events = log.events().iter().filter(|event| event.pcr == 4 && event.is_extended());
    let digests: Vec<Digest> = events.filter_map(|event| event.digest(Bank::Sha256)?.try_into().ok()).collect();
    let (before, _) = digests.split_last_chunk::<2>().context("the firmware's log shows no UKI")?;
    Ok(before.iter().copied().chain([next.uki, next.kernel]).fold(Digest::ZERO, Digest::extended))
}
