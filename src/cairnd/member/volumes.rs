//! The volumes on this node's state disk. Only a control plane's word deletes one, never its absence from a list.

use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cairn_host::tpm::Measured;
use cairn_host::volume_file::{self, Space};
use cairn_kube::volumes::{DATA, MIB, MOUNTS};
use cairn_model::VolumeName;
use cairn_os::files;
use cairn_os::tasks::blocking;
use tokio::sync::Mutex;

use crate::controller::{Next, Runner};
use crate::machine::Machine;

const FILES: &str = "var/lib/cairn/volumes";
const ENDING: &str = ".ext4";
/// A volume's file, or its [`DATA`], until it is whole.
const DRAFT: &str = "draft";
const MAX_VOLUMES: usize = 256;
/// Left free besides a fifth of the disk. The kubelet evicts pods when under 15% is free.
const RESERVE: u64 = 1 << 30;
const MOUNT_RETRY: Duration = Duration::from_secs(60);

pub struct Volumes {
    machine: Arc<dyn Machine>,
    measured: Measured,
    files: PathBuf,
    mounts: PathBuf,
}

/// The lock is held for each piece of work on them.
pub type SharedVolumes = Arc<Mutex<Volumes>>;

impl Volumes {
    pub fn shared(machine: Arc<dyn Machine>, measured: Measured, root: &Path) -> SharedVolumes {
        Arc::new(Mutex::new(Self { machine, measured, files: root.join(FILES), mounts: root.join(MOUNTS) }))
    }

    /// Mounts the volumes of earlier boots. One that is damaged holds up only its own pods.
    pub fn start_mounting(volumes: &SharedVolumes, runner: &Runner) {
        let controller = runner.controller("volume-mounts").retry(MOUNT_RETRY, MOUNT_RETRY);
        controller.start_with(volumes.clone(), |volumes| async move {
            volumes.lock().await.mount_all().await.map(|()| Next::Never)
        });
    }

    /// The size of the largest volume that may be made.
    pub async fn room(&self) -> Result<u64> {
        let Space { total, available } = self.machine.state_space().await?;
        let names = self.names()?;
        // A trim, or zeroing, makes holes in a volume's file. That room is still the volume's.
        let files = names.iter().filter_map(|name| fs::metadata(self.file(name)).ok());
        let holes: u64 = files.map(|file| file.len().saturating_sub(file.blocks() * 512)).sum();
        Ok(if names.len() < MAX_VOLUMES { available.saturating_sub(total / 5 + RESERVE + holes) } else { 0 })
    }

    pub async fn make(&self, name: &VolumeName, bytes: u64) -> Result<()> {
        let (folder, file, draft) = (self.files.clone(), self.file(name), self.files.join(DRAFT));
        if !file.try_exists()? {
            let room = self.room().await?;
            ensure!(bytes <= room, "it has room for {} MiB, not {}", room / MIB, bytes / MIB);
            let made = blocking(move || {
                fs::create_dir_all(&folder)?;
                files::remove(&draft)?;
                volume_file::format(&draft, bytes).inspect_err(|_| drop(files::remove(&draft)))?;
                fs::rename(&draft, file)?;
                Ok(File::open(folder)?.sync_all()?)
            });
            made.await.with_context(|| format!("cannot make the volume {name}"))?;
            tracing::info!("made the volume {name} of {} MiB", bytes / MIB);
        }
        self.mount(name).await
    }

    pub async fn delete(&self, name: &VolumeName) -> Result<()> {
        self.machine.unmount_volume(&self.mounts.join(name.as_str())).await?;
        let (folder, file) = (self.files.clone(), self.file(name));
        let deleted = blocking(move || {
            fs::create_dir_all(&folder)?;
            files::remove(&file)?;
            Ok(File::open(folder)?.sync_all()?)
        });
        deleted.await?;
        tracing::info!("deleted the volume {name}");
        Ok(())
    }

    async fn mount_all(&self) -> Result<()> {
        let mut outcome = files::remove(&self.files.join(DRAFT));
        for name in self.names()? {
            let mounted = self.mount(&name).await;
            outcome = outcome.and(mounted);
        }
        outcome
    }

    async fn mount(&self, name: &VolumeName) -> Result<()> {
        let (file, place) = (self.file(name), self.mounts.join(name.as_str()));
        let mounted = self.machine.mount_volume(&self.measured, &file, &place).await;
        mounted.with_context(|| format!("cannot mount the volume {name}"))?;
        let opened = blocking(move || {
            let (data, draft) = (place.join(DATA), place.join(DRAFT));
            if !data.try_exists()? {
                fs::create_dir_all(&draft)?;
                // As an emptyDir is, for pods of any user.
                fs::set_permissions(&draft, Permissions::from_mode(0o777))?;
                fs::rename(draft, data)?;
            }
            Ok(())
        });
        opened.await.with_context(|| format!("cannot write to the volume {name}"))
    }

    fn file(&self, name: &VolumeName) -> PathBuf {
        self.files.join(format!("{name}{ENDING}"))
    }

    pub fn names(&self) -> Result<Vec<VolumeName>> {
        let entries = match fs::read_dir(&self.files) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            other => other.context("cannot list the volumes")?,
        };
        let entries = entries.collect::<Result<Vec<_>, _>>()?;
        Ok(entries.iter().filter_map(|entry| entry.file_name().to_str()?.strip_suffix(ENDING)?.parse().ok()).collect())
    }
}
