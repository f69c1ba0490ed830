//! A node with a measured identity and an open state disk, and what it can do with its keys.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use cairn_attest::{Bank, EventLog, Refusal};
use cairn_channel::DiskKeyBinding;
use cairn_host::net::mesh::{self, Mesh};
use cairn_host::tpm::Measured;
use cairn_kube::{Paths, kubelet};
use cairn_model::{Assurance, Digest, Endpoint, ImageMeasurements};
use tokio::sync::watch;
use wireguard_control::Backend;

use crate::bundle::JoinBundle;
use crate::operators::Operators;
use crate::own::Own;
use crate::peers::Peers;
use crate::stored::Stored;

pub struct Member {
    /// The one that this agent began with. Its certificates may have been renewed since.
    pub bundle: Arc<JoinBundle>,
    pub measured: Measured,
    pub stored: Stored,
    pub peers: Arc<Peers>,
    pub operators: Arc<Operators>,
    /// Whether an earlier boot made its state disk.
    pub is_returning: bool,
    pub(crate) own: Arc<Own>,
    /// As last renewed.
    pub(crate) binding: watch::Sender<DiskKeyBinding>,
}

impl Member {
    /// Brings up the WireGuard link with this node's key.
    pub async fn open_mesh(&self, backend: Backend, mtu: u16) -> Result<Mesh> {
        let ranges = self.bundle.spec.get().ranges;
        Mesh::up(backend, mesh::LINK, &self.own.keys.wireguard, self.bundle.record.addresses, &ranges, mtu).await
    }

    pub fn write_kubelet_credentials(&self, paths: &Paths) -> Result<()> {
        kubelet::write_credentials(paths, &self.bundle.kubernetes, &self.own.keys.kubelet)
    }

    /// `hints` are where the next boot asks for its disk key.
    pub async fn write_header(&self, hints: Vec<Endpoint>) -> Result<()> {
        let binding = self.binding.borrow().clone();
        self.own.disk.write_header(&self.bundle.disk_key, binding, hints).await
    }

    /// Has a control plane take the evidence of others. A worker takes none. `on_refusal` must not block.
    pub fn take_evidence(&self, on_refusal: impl Fn(SocketAddr, &Refusal) + Send + Sync + 'static) {
        if let Some(issuer) = self.bundle.issuer.clone() {
            self.own.server.set_admission(Arc::new(move || issuer.policy()), Arc::new(on_refusal));
        }
    }

    /// Makes the seal open under the image `next` too. The parent stays, so the header's seal works meanwhile.
    pub async fn seal_for_both(&self, next: ImageMeasurements, predates_acpi_seals: bool) -> Result<()> {
        let own = self.bundle.assurance();
        let assurances = [own, if predates_acpi_seals { Assurance::Tpm } else { own }];
        let resealed = self.own.disk.reseal(&self.bundle, move |tpm, key, held| {
            let changed = [(4, applications(tpm.firmware_log(), &next)?), (9, next.pcr9), (11, next.pcr11)];
            tpm.seal_for_both(key, assurances, held, &changed)
        });
        self.keep_seal(resealed.await?).await
    }

    /// Seals for the running image under a new parent, which ends every copy of an earlier seal.
    pub async fn seal_for_this_alone(&self) -> Result<()> {
        let assurance = self.bundle.assurance();
        let resealed = self.own.disk.reseal(&self.bundle, move |tpm, key, _| tpm.seal(key, assurance));
        self.keep_seal(resealed.await?).await
    }

    async fn keep_seal(&self, is_new: bool) -> Result<()> {
        if is_new { self.write_header(self.peers.other_control_planes()).await } else { Ok(()) }
    }
}

/// PCR 4 after a boot like this one, but for its last two programs: the UKI and its kernel.
fn applications(firmware_log: &[u8], next: &ImageMeasurements) -> Result<Digest> {
    let log = EventLog::parse(firmware_log)?;
    let events = log.events().filter(|event| event.pcr == 4);
    let digests: Vec<Digest> = events.filter_map(|event| event.digest(Bank::Sha256)?.try_into().ok()).collect();
    let (before, _) = digests.split_last_chunk::<2>().context("the firmware's log shows no UKI")?;
    Ok(before.iter().copied().chain([next.uki, next.kernel]).fold(Digest::ZERO, Digest::extended))
}
