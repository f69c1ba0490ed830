//! A node's part in an upgrade: its other slot is written, booted once, and committed or left.

pub mod slot;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result};
use cairn_channel as channel;
use cairn_model::Digest;
use cairn_os::tasks::blocking;
use cairn_slots::Slots;
use cairn_trust::{Exit, Mounted, Note, Observer, Stored};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::console;
use crate::controller::Runner;
use crate::site::Site;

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
        Ok(stored.folder.note(Note::Images)?.unwrap_or_default())
    }

    fn save(&self, stored: &Stored) -> Result<()> {
        stored.folder.save_note(Note::Images, self)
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

/// Commits a slot on trial once it has attested. On a node that was never upgraded, it does not touch the boot disk.
pub async fn commit(site: &Site, node: &Mounted) {
    if Images::load(&node.stored).is_ok_and(|images| images.trial.is_none()) {
        return;
    }
    let attempt = || async {
        let images = Images::load(&node.stored)?;
        // The trial has failed or, if only the agent has started again, is still to come.
        if images.trial != Some(site.machine.boot_disk().await?.root_hash) {
            return Ok(());
        }
        let checked = node.check_image().await;
        if let Err(channel::Error::Refused(refusal)) = &checked {
            fall_back(site, &format!("fails the policy ({refusal})")).await;
        }
        checked?;
        with_slots(site, true, |slots| slots.commit()).await?;
        console::say("this slot is committed");
        Images { trial: None, ..images }.save(&node.stored)
    };
    site.status.step("ending the upgrade", attempt).await;
}

/// Ends a trial that takes too long.
pub fn limit_trial(runner: &Runner, site: Arc<Site>, node: Observer) {
    runner.controller("image-trial").serve(async move {
        sleep(site.environment.timing.silence * SILENCES_ON_TRIAL).await;
        if node.peers().is_none() {
            fall_back(&site, "was not unlocked and attested in time").await;
        }
    });
}

/// Reboots if this slot is on trial. The disk says whether it is, since the volume may be locked.
pub async fn fall_back(site: &Site, cause: &str) {
    if with_slots(site, false, |slots| slots.is_on_trial()).await.unwrap_or(false) {
        console::warn(&format!("the new image {cause}, so this node goes back to the old one"));
        site.shutdown.request(Exit::Reboot);
    }
}

async fn with_slots<T: Send + 'static>(
    site: &Site,
    writes: bool,
    work: impl FnOnce(&Slots) -> Result<T> + Send + 'static,
) -> Result<T> {
    let disk = site.machine.boot_disk().await?;
    blocking(move || {
        let file = File::options().read(true).write(writes).open(&disk.path).context("cannot open the boot disk")?;
        if writes {
            file.lock()?;
        }
        work(&Slots::open(&file, disk.root_hash)?)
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
