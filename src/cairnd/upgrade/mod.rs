//! A node's part in an upgrade: its other slot is written, booted once, and committed or left.

mod seal;
pub mod slot;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::fs::File;

use anyhow::{Context, Result};
use cairn_attest::Refusal;
use cairn_model::Digest;
use cairn_slots::Slots;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::stored::Stored;
use super::ticket::Ticket;
use super::{Agent, Exit, Next, blocking, filled, status};

const IMAGES: &str = "images.json";
/// How many times `silence` a slot on trial has to be unlocked and to attest.
const SILENCES_ON_TRIAL: u32 = 10;

/// What the encrypted volume knows of the slots, by root hash.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Images {
    /// The one that is to be committed if it boots.
    trial: Option<Digest>,
    /// The Kubernetes versions of those that have run here.
    versions: BTreeMap<Digest, String>,
    /// Those among them whose agent opens a seal that covers the ACPI tables. The first release's does not.
    acpi_seals: BTreeSet<Digest>,
}

impl Images {
    fn load(stored: &Stored) -> Result<Self> {
        Ok(stored.folder.read_json(IMAGES)?.unwrap_or_default())
    }

    fn save(&self, stored: &Stored) -> Result<()> {
        stored.folder.write_json(IMAGES, self)
    }

    /// Notes what this agent knows of its own image, and forgets those that are in neither slot.
    fn begin_trial(&mut self, running: Digest, version: &str, target: Digest) {
        self.trial = Some(target);
        self.versions.retain(|image, _| *image == target);
        self.versions.insert(running, version.into());
        self.acpi_seals.retain(|image| *image == target);
        self.acpi_seals.insert(running);
    }

    /// Whether a rollback to this image needs a seal without the ACPI tables. An image that is new here never does.
    fn predates_acpi_seals(&self, image: Digest) -> bool {
        self.versions.contains_key(&image) && !self.acpi_seals.contains(&image)
    }
}

/// Commits a slot on trial once it has attested. On a node that was never upgraded, this does not touch the boot disk.
pub async fn commit(agent: &Agent, stored: &Stored, ticket: &Ticket) {
    if Images::load(stored).is_ok_and(|images| images.trial.is_none()) {
        return;
    }
    let attempt = || async {
        let images = Images::load(stored)?;
        // The trial has failed or, if only the agent has started again, is still to come.
        if images.trial != Some(agent.machine.boot_disk().await?.root_hash) {
            return Ok(());
        }
        if let Err(error) = attest(agent, stored, ticket).await {
            if error.is::<Refusal>() {
                fall_back(agent, &format!("fails the policy ({error:#})")).await;
            }
            return Err(error);
        }
        with_slots(agent, true, |slots| slots.commit()).await?;
        status::console("this slot is committed");
        Images { trial: None, ..images }.save(stored)
    };
    agent.status.step("ending the upgrade", attempt).await;
}

/// A worker has its disk key only because its evidence passed. A control plane may have it from its own TPM.
async fn attest(agent: &Agent, stored: &Stored, ticket: &Ticket) -> Result<()> {
    let Some(issuer) = &ticket.issuer else { return Ok(()) };
    filled(&agent.machine_id).await;
    let (attester, policy) = (agent.attester.clone(), stored.policy()?.map_or_else(|| issuer.policy(), Into::into));
    let verdict = blocking(move || attester.judge_self(&policy).map_err(cairn_channel::Error::into_inner)).await?;
    Ok(verdict.image().check_role(ticket.role)?)
}

/// Ends a trial that takes too long.
pub async fn limit_trial(agent: &Agent) -> Infallible {
    sleep(agent.environment.timing.silence * SILENCES_ON_TRIAL).await;
    if agent.member.get().is_none() {
        fall_back(agent, "was not unlocked and attested in time").await;
    }
    std::future::pending().await
}

/// Reboots if this slot is on trial. The disk says whether it is, since the volume may be locked.
pub async fn fall_back(agent: &Agent, cause: &str) {
    if with_slots(agent, false, |slots| slots.is_on_trial()).await.unwrap_or(false) {
        status::warn(&format!("the new image {cause}, so this node goes back to the old one"));
        agent.end(Next::Exit(Exit::Reboot));
    }
}

async fn with_slots<T: Send + 'static>(
    agent: &Agent,
    writes: bool,
    work: impl FnOnce(&Slots) -> Result<T> + Send + 'static,
) -> Result<T> {
    let disk = agent.machine.boot_disk().await?;
    blocking(move || {
        let file = File::options().read(true).write(writes).open(&disk.path).context("cannot open the boot disk")?;
        if writes {
            file.lock()?;
        }
        let slots = Slots::open(&file, disk.root_hash)?;
        work(&slots)
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rollback_to_the_first_release_gets_the_weaker_seal() {
        let [first, second, third] = ["first", "second", "third"].map(Digest::of);
        let written_by_first = format!(r#"{{"trial": null, "versions": {{"{first}": "v1"}}}}"#);
        let mut images: Images = serde_json::from_str(&written_by_first).unwrap();
        assert!(images.predates_acpi_seals(first) && !images.predates_acpi_seals(third));
        images.begin_trial(second, "v1", first);
        assert!(images.predates_acpi_seals(first), "a rollback that failed is tried again");

        images.begin_trial(second, "v1", third);
        for _ in 0..2 {
            assert!(!images.predates_acpi_seals(second));
            images.begin_trial(third, "v1", second);
        }
    }
}
