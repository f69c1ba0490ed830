//! A folder of the agent's own files, each replaced as a whole.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use cairn_api as api;
use cairn_host::tags::Tags;
use cairn_kube::kubeadm::Stage;
use cairn_model::Secret;
use cairn_os::files;
use prost::Message;
use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

/// A join bundle with the largest policy fits.
const MAX_BYTES: usize = 4 << 20;
const BUNDLE: &str = "ticket.pb";

#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
    /// Absent where the host cannot write, such as in memory.
    tags: Option<Tags>,
    /// For the files that hold secrets, so that none can be read through a block that is replayed into another file.
    key: Option<Secret>,
}

/// An empty file which says that something has happened. State disks hold these names, so they never change.
#[derive(Clone, Copy)]
pub struct Mark(&'static str);

impl Mark {
    pub const RESET_BEGUN: Self = Self("reset");
    /// The registry knows this boot.
    pub const BOOT_REPORTED: Self = Self("report");
    /// This boot has met a cluster, and then its restored successor.
    pub const RESTORE_SEEN: Self = Self("restore-seen");
    /// etcd has the backup's data.
    pub const RESTORED: Self = Self("restore");
    /// This is the earlier of two copies of a machine.
    pub const SUPERSEDED: Self = Self("superseded");
    pub const CLOUD_TOLD_READY: Self = Self("ready-report");
    pub const INSTANCE_TAGGED: Self = Self("role-tag");
    pub const ADDONS_INSTALLED: Self = Self("addons");

    pub fn kubeadm(stage: Stage) -> Self {
        Self(stage.name())
    }

    pub fn file(self) -> String {
        format!("{}.done", self.0)
    }
}

/// A JSON file of the agent's that holds no key. Other crates can name no other.
#[derive(Clone, Copy)]
pub struct Note(&'static str);

impl Note {
    /// What the cloud says of this machine.
    pub const INSTANCE: Self = Self("instance.json");
    /// A time that has passed, in Unix seconds.
    pub const CLOCK: Self = Self("clock");
    /// What the machine's clock said before this boot's first step.
    pub const CLOCK_BEFORE_STEPS: Self = Self("clock-before-steps");
    /// The settings that this boot has put in force.
    pub const SETTINGS: Self = Self("settings.json");
    /// Whether the API server may be stopped, or have other settings than the proven ones.
    pub const API_SERVER_UNSETTLED: Self = Self("api-server-unsettled.json");
    /// With which a control plane joined. Without them, an etcd that has no data yet would found a second cluster.
    pub const ETCD_MEMBERS: Self = Self("etcd-members.json");
    /// What the state disk knows of the boot slots.
    pub const IMAGES: Self = Self("images.json");
}

impl Folder {
    pub(crate) fn plain(path: PathBuf) -> Self {
        Self { path, tags: None, key: None }
    }

    /// On the state disk. With a `key`, the join bundle and the specifications are encrypted too.
    pub(crate) fn tagged(path: PathBuf, tags: Tags, key: Option<Secret>) -> Self {
        Self { path, tags: Some(tags), key }
    }

    pub(crate) fn bundle(&self) -> Result<Option<api::Ticket>> {
        self.read_secret(BUNDLE)
    }

    pub(crate) fn save_bundle(&self, bundle: &api::Ticket) -> Result<()> {
        // An agent that starts again saves it again, and must get past a disk that pods keep full.
        if self.bundle().is_ok_and(|saved| saved.as_ref() == Some(bundle)) {
            return Ok(());
        }
        self.write_secret(BUNDLE, bundle)
    }

    /// A mark that cannot be read is an error, since some steps must not be taken twice.
    pub fn has(&self, mark: Mark) -> Result<bool> {
        Ok(self.read(&mark.file())?.is_some())
    }

    pub fn mark(&self, mark: Mark) -> Result<()> {
        self.write(&mark.file(), Vec::new())
    }

    pub fn note<T: DeserializeOwned>(&self, note: Note) -> Result<Option<T>> {
        self.read_json(note.0)
    }

    pub fn save_note(&self, note: Note, value: &impl Serialize) -> Result<()> {
        self.write_json(note.0, value)
    }

    pub(crate) fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        // serde's error could quote a key.
        let parsed = self.read(name)?.map(|bytes| serde_json::from_slice(&bytes)).transpose();
        parsed.map_err(|_| self.damaged(name))
    }

    pub(crate) fn write_json(&self, name: &str, value: &(impl Serialize + ?Sized)) -> Result<()> {
        self.write(name, serde_json::to_vec(value)?)
    }

    pub(crate) fn read_secret<M: Message + Default>(&self, name: &str) -> Result<Option<M>> {
        let Some(mut bytes) = self.read(name)? else { return Ok(None) };
        if let Some(key) = &self.key {
            bytes = key.decrypt(name, &bytes).ok_or_else(|| self.damaged(name))?;
        }
        Ok(Some(M::decode(bytes.as_slice())?))
    }

    pub(crate) fn write_secret(&self, name: &str, message: &impl Message) -> Result<()> {
        let bytes = message.encode_to_vec();
        match &self.key {
            Some(key) => self.write(name, key.encrypt(name, &Zeroizing::new(bytes))?),
            None => self.write(name, bytes),
        }
    }

    fn damaged(&self, name: &str) -> anyhow::Error {
        anyhow!("{} is damaged", self.path.join(name).display())
    }

    fn read(&self, name: &str) -> Result<Option<Zeroizing<Vec<u8>>>> {
        let path = self.path.join(name);
        match &self.tags {
            Some(tags) => tags.read(&path),
            None => Ok(files::read_optional(&path, MAX_BYTES)?.map(Zeroizing::new)),
        }
    }

    fn write(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        let path = self.path.join(name);
        let bytes = Zeroizing::new(bytes);
        match &self.tags {
            Some(tags) => tags.write(&path, &bytes),
            None => files::write(&path, bytes, files::SECRET),
        }
    }
}
