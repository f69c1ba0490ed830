//! Runs kubeadm for this node, one stage at a time.

use std::sync::Arc;

use anyhow::Result;
use cairn_host::cpu;
use cairn_host::tpm::Measured;
use cairn_kube::Paths;
use cairn_kube::kubeadm::{Setup, Stage};
use cairn_model::{ClusterSpec, Record, Role};
use cairn_trust::{Mark, Member, Note, Spec, Stored, Versioned};
use tokio::sync::{Mutex, MutexGuard};

use crate::site::Site;

pub struct Kubeadm {
    pub site: Arc<Site>,
    pub paths: Paths,
    pub record: Record,
    measured: Measured,
    spec: Spec,
    stored: Stored,
    is_founder: bool,
    /// Its runs share their files.
    lock: Mutex<()>,
}

/// The right to run kubeadm.
pub struct Exclusive<'a> {
    kubeadm: &'a Kubeadm,
    _held: MutexGuard<'a, ()>,
}

impl Kubeadm {
    pub fn new(site: Arc<Site>, Member { bundle, measured, stored, .. }: &Member) -> Self {
        Self {
            paths: Paths::under(&site.environment.root),
            record: bundle.record.clone(),
            measured: measured.clone(),
            spec: bundle.spec.clone(),
            stored: stored.clone(),
            is_founder: bundle.founds_cluster(),
            lock: Mutex::default(),
            site,
        }
    }

    pub fn setup<'a>(&'a self, spec: &'a ClusterSpec) -> Result<Setup<'a>> {
        Ok(Setup {
            paths: &self.paths,
            spec,
            record: &self.record,
            kubernetes_version: &self.site.image.kubernetes.version,
            etcd_version: &self.site.image.etcd_version,
            founder: self.is_founder,
            enrolled: self.stored.folder.has(Mark::kubeadm(Stage::Controllers))?,
            etcd_members: self.stored.folder.note::<String>(Note::ETCD_MEMBERS)?,
            emulated: cpu::is_emulated(),
        })
    }

    /// What the API server starts with: the last specification that it came up with, or else its first.
    ///
    /// So not even a cold start gives untried settings to all API servers at once.
    pub fn proven(&self) -> Result<Arc<ClusterSpec>> {
        if let Some(saved) = self.stored.proven_spec()? {
            return Ok(Versioned::try_from(saved)?.spec);
        }
        let first = self.spec.held();
        self.set_proven(&first)?;
        Ok(first.spec)
    }

    pub fn set_proven(&self, spec: &Versioned) -> Result<()> {
        self.stored.save_proven_spec(&spec.message(Role::ControlPlane))
    }

    pub async fn lock(&self) -> Exclusive<'_> {
        Exclusive { kubeadm: self, _held: self.lock.lock().await }
    }

    /// A worker's stage runs once in its life, and those that write static pods once in each boot.
    pub async fn run_once(&self, stage: Stage) -> Result<()> {
        let exclusive = self.lock().await;
        let mark = Mark::kubeadm(stage);
        let is_worker = stage == Stage::Join;
        if (if is_worker { &self.stored.folder } else { &self.site.this_boot }).has(mark)? {
            return Ok(());
        }
        let spec = if is_worker { self.spec.get() } else { self.proven()? };
        exclusive.run(&spec, stage).await?;
        self.stored.folder.mark(mark)?;
        self.site.this_boot.mark(mark)
    }

    pub async fn start_kubelet(&self) -> Result<()> {
        self.site.machine.start_kubelet(&self.measured, &self.setup(&self.spec.get())?).await
    }

    /// Renews the certificates that it has made in this boot. etcd and the API server read theirs again by themselves.
    pub async fn renew_control_plane(&self) -> Result<()> {
        let exclusive = self.lock().await;
        let spec = self.proven()?;
        for (after, stage) in [(Stage::Etcd, Stage::Renew), (Stage::Controllers, Stage::Controllers)] {
            if self.site.this_boot.has(Mark::kubeadm(after))? {
                exclusive.run(&spec, stage).await?;
            }
        }
        Ok(())
    }
}

impl Exclusive<'_> {
    pub async fn run(&self, spec: &ClusterSpec, stage: Stage) -> Result<()> {
        let kubeadm = self.kubeadm;
        kubeadm.site.machine.kubeadm(&kubeadm.measured, &kubeadm.setup(spec)?, stage).await
    }
}
