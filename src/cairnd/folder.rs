//! A folder of the agent's own files, each replaced as a whole.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use cairn_api as api;
use cairn_host::tags::Tags;
use cairn_model::Secret;
use cairn_os::files;
use prost::Message;
use serde::Serialize;
use serde::de::DeserializeOwned;
use zeroize::Zeroizing;

use super::cipher;

/// A ticket with the largest policy fits.
const MAX_BYTES: usize = 4 << 20;
const TICKET: &str = "ticket.pb";

#[derive(Clone)]
pub struct Folder(pub PathBuf, Option<Protection>);

#[derive(Clone)]
struct Protection {
    tags: Tags,
    /// For the files that hold secrets, so that none can be read through a block that is replayed into another file.
    key: Option<Secret>,
}

impl Folder {
    /// Where the host cannot write, such as in memory.
    pub fn plain(path: PathBuf) -> Self {
        Self(path, None)
    }

    /// On the state disk. With a `key`, the ticket and the specifications are encrypted too.
    pub fn tagged(path: PathBuf, tags: Tags, key: Option<Secret>) -> Self {
        Self(path, Some(Protection { tags, key }))
    }

    pub fn ticket(&self) -> Result<Option<api::Ticket>> {
        Ok(self.read_secret(TICKET)?.map(|bytes| api::Ticket::decode(bytes.as_slice())).transpose()?)
    }

    pub fn save_ticket(&self, ticket: &api::Ticket) -> Result<()> {
        // An agent that starts again saves it again, and must get past a disk that pods keep full.
        if self.ticket().is_ok_and(|saved| saved.as_ref() == Some(ticket)) {
            return Ok(());
        }
        self.write_secret(TICKET, ticket.encode_to_vec())
    }

    pub fn spec(&self, name: &str) -> Result<Option<api::VersionedSpec>> {
        Ok(self.read_secret(name)?.map(|bytes| api::VersionedSpec::decode(bytes.as_slice())).transpose()?)
    }

    pub fn save_spec(&self, name: &str, spec: &api::VersionedSpec) -> Result<()> {
        self.write_secret(name, spec.encode_to_vec())
    }

    /// A mark that cannot be read is an error, since some steps must not be taken twice.
    pub fn is_done(&self, step: &str) -> Result<bool> {
        Ok(self.read(&format!("{step}.done"))?.is_some())
    }

    pub fn mark_done(&self, step: &str) -> Result<()> {
        self.write(&format!("{step}.done"), Vec::new())
    }

    pub fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        // serde's error could quote a key.
        let parsed = self.read(name)?.map(|bytes| serde_json::from_slice(&bytes)).transpose();
        parsed.map_err(|_| self.damaged(name))
    }

    pub fn write_json(&self, name: &str, value: &(impl Serialize + ?Sized)) -> Result<()> {
        self.write(name, serde_json::to_vec(value)?)
    }

    fn key(&self) -> Option<&Secret> {
        self.1.as_ref()?.key.as_ref()
    }

    fn read_secret(&self, name: &str) -> Result<Option<Zeroizing<Vec<u8>>>> {
        match (self.read(name)?, self.key()) {
            (Some(bytes), Some(key)) => cipher::decrypt(key, name, &bytes).map(Some).ok_or_else(|| self.damaged(name)),
            (bytes, _) => Ok(bytes),
        }
    }

    fn write_secret(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        match self.key() {
            Some(key) => self.write(name, cipher::encrypt(key, name, &Zeroizing::new(bytes))?),
            None => self.write(name, bytes),
        }
    }

    fn damaged(&self, name: &str) -> anyhow::Error {
        anyhow!("{} is damaged", self.0.join(name).display())
    }

    fn read(&self, name: &str) -> Result<Option<Zeroizing<Vec<u8>>>> {
        let path = self.0.join(name);
        match &self.1 {
            Some(Protection { tags, .. }) => tags.read(&path),
            None => Ok(files::read_optional(&path, MAX_BYTES)?.map(Zeroizing::new)),
        }
    }

    fn write(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        let (path, bytes) = (self.0.join(name), Zeroizing::new(bytes));
        match &self.1 {
            Some(Protection { tags, .. }) => tags.write(&path, &bytes),
            None => files::write(&path, bytes, files::SECRET),
        }
    }
}
