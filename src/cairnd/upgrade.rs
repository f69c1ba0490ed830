//! A node's part in an upgrade: its other slot is written, booted once, and committed or left.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cairn_api::{self as api, NodeState, field, missing};
use cairn_attest::AcceptedImage;
use cairn_channel as channel;
use cairn_kube::{Paths, client, rollout};
use cairn_model::{Digest, Invalid};
use cairn_os::tasks::blocking;
use cairn_slots::{self as slots, Manifest, Slots};
use cairn_trust::{Exit, Member, Mounted, Node, Note, Observer, Stored};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::time::{sleep, timeout};
use tonic::{Status, Streaming};

use crate::console;
use crate::control_plane::{ControlPlane, within};
use crate::controller::Runner;
use crate::site::Site;

const KERNEL_BOOT_ID: &str = "proc/sys/kernel/random/boot_id";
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
        Ok(stored.folder.note(Note::IMAGES)?.unwrap_or_default())
    }

    fn save(&self, stored: &Stored) -> Result<()> {
        stored.folder.save_note(Note::IMAGES, self)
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

pub async fn describe(site: &Site, node: &Node, plane: Option<&ControlPlane>) -> Result<api::GetSlotsResponse, Status> {
    check_staying(site)?;
    let running = site.machine.boot_disk().await.map_err(refusal)?.root_hash;
    let other = with_slots(site, false, |slots| slots.other()).await.map_err(refusal)?;
    let images = node.member().ok().map(|member| Images::load(&member.stored)).transpose().map_err(refusal)?;
    let checked =
        within(site.environment.timing.etcd * 2, "Kubernetes does not answer", check_ready(site, node, plane)).await;
    Ok(api::GetSlotsResponse {
        boot_id: node.boot_id.to_string(),
        running: running.to_string(),
        kubernetes_version: site.image.kubernetes.version.clone(),
        etcd_version: site.image.etcd_version.clone(),
        components: site.image.kubernetes.reference().to_string(),
        other: other.map(|other| other.to_string()).unwrap_or_default(),
        other_kubernetes_version: other.and_then(|other| images?.versions.remove(&other)).unwrap_or_default(),
        not_ready: checked.err().map(|error| format!("{error:#}")).unwrap_or_default(),
    })
}

/// A worker reaches the API, and a control plane etcd's quorum, only through the mesh.
async fn check_ready(site: &Site, node: &Node, plane: Option<&ControlPlane>) -> Result<()> {
    let state = site.status.state();
    ensure!(state == NodeState::Member, site.status.explain(&format!("it is {state}")));
    if let Some(plane) = plane {
        let caught_up = plane.store.catch_up().await;
        caught_up.map_err(|status| anyhow!("its etcd has not caught up: {}", api::explain(&status)))?;
        client::check_ready(&plane.kubernetes).await.context("its API server is not ready")?;
    }
    let boot = std::fs::read_to_string(site.environment.root.join(KERNEL_BOOT_ID)).ok();
    let kubernetes = client::as_kubelet(&Paths::under(&site.environment.root)).await?;
    let name = node.observer().name().context("it has no name")?;
    rollout::check_ready(&kubernetes, &name, boot.as_deref().map(str::trim)).await
}

/// Returns the image's root hash.
pub async fn write(site: &Site, node: &Node, mut requests: Streaming<api::WriteSlotRequest>) -> Result<Digest, Status> {
    let patience = site.environment.timing.silence;
    let first = timeout(patience, requests.message()).await.map_err(|_| Status::unavailable("no image came"))??;
    let stated = first.and_then(|first| first.manifest).ok_or_else(|| missing("manifest"))?;
    let manifest = Manifest {
        root_hash: field("root_hash", &stated.root_hash)?,
        lengths: [stated.root_bytes, stated.verity_bytes, stated.uki_bytes],
        digest: field("digest", &stated.digest)?,
    };
    opened(site, node)?;
    let mut content = Chunks { requests, patience, runtime: Handle::current(), current: Cursor::default() };
    tracing::info!("writing the image {} to the other slot", manifest.root_hash);
    with_slots(site, true, move |slots| slots.write(&manifest, &mut content)).await.map_err(refusal)?;
    Ok(manifest.root_hash)
}

pub async fn boot(site: Arc<Site>, node: Node, target: Digest) -> Result<(), Status> {
    let member = opened(&site, &node)?;
    if with_slots(&site, false, |slots| slots.other()).await.map_err(refusal)? != Some(target) {
        return Err(Status::failed_precondition("the other slot does not hold this image"));
    }
    let mut images = Images::load(&member.stored).map_err(refusal)?;
    if let Some(issuer) = &member.bundle.issuer {
        let policy = issuer.policy();
        let is_it = |image: &&AcceptedImage| slots::root_hash(&image.measurements.cmdline) == Some(target);
        let image = policy.images.iter().filter(is_it).find(|image| image.control_plane);
        let image =
            image.ok_or_else(|| Status::unavailable("the policy does not let this image be a control plane"))?;
        member.seal_for_both(image.measurements.clone(), images.predates_acpi_seals(target)).await.map_err(refusal)?;
    }
    let running = site.machine.boot_disk().await.map_err(refusal)?.root_hash;
    images.begin_trial(running, &site.image.kubernetes.version, target);
    images.save(&member.stored).map_err(refusal)?;
    with_slots(&site, true, |slots| slots.arm()).await.map_err(refusal)?;
    tracing::info!("booting the image {target} once");
    site.shutdown.request(Exit::Reboot);
    Ok(())
}

pub async fn retire(site: Arc<Site>, node: Node, image: Digest) -> Result<(), Status> {
    let member = opened(&site, &node)?;
    if site.machine.boot_disk().await.map_err(refusal)?.root_hash == image {
        return Err(Status::failed_precondition("this node runs the image"));
    }
    let emptied = with_slots(&site, true, move |slots| match slots.other()? {
        Some(other) if other == image => slots.discard(),
        _ => Ok(()),
    });
    emptied.await.map_err(refusal)?;
    // Whatever the slot held, since the host may have kept the image and its seal.
    member.seal_for_this_alone().await.map_err(refusal)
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

fn opened(site: &Site, node: &Node) -> Result<Arc<Member>, Status> {
    check_staying(site)?;
    node.member()
}

/// A slot that is about to be booted must be neither written nor planned with.
fn check_staying(site: &Site) -> Result<(), Status> {
    if site.shutdown.is_requested() { Err(Status::unavailable("the node is shutting down")) } else { Ok(()) }
}

fn refusal(error: anyhow::Error) -> Status {
    let cause = format!("{error:#}");
    if error.is::<Invalid>() { Status::invalid_argument(cause) } else { Status::failed_precondition(cause) }
}

/// The owner's stream, for a thread that may block.
struct Chunks {
    requests: Streaming<api::WriteSlotRequest>,
    patience: Duration,
    runtime: Handle,
    current: Cursor<Vec<u8>>,
}

impl Read for Chunks {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            let (requests, patience) = (&mut self.requests, self.patience);
            let next = self.runtime.block_on(async { timeout(patience, requests.message()).await })?;
            let next = next.map_err(|status| io::Error::other(api::explain(&status)))?;
            self.current = Cursor::new(next.unwrap_or_default().chunk);
        }
        self.current.read(buffer)
    }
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
