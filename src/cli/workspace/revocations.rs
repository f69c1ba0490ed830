//! The highest revocation counter that this workspace has seen. `cairn recover` sends it with the disk key.

use anyhow::{Context as _, Result};
use serde::{Deserialize, Serialize};
use tonic::metadata::MetadataMap;

use super::{Workspace, read};
use crate::channel::api;
use crate::host::files;
use crate::model::text;

const FILE: &str = "revocations.toml";
const HEADER: &str =
    "# With this, `cairn recover` keeps an old disk from undoing a revocation. Keep it with nodes.toml.\n";

#[derive(Serialize, Deserialize)]
struct Seen {
    counter: u64,
}

impl Workspace {
    pub fn revocations(&self) -> Result<u64> {
        let path = self.path(FILE);
        if path.exists() { Ok(read(&path, text::parse_toml::<Seen>)?.counter) } else { Ok(0) }
    }

    /// Takes the counter from a control plane's reply, which has one only for the owner.
    pub fn note_revocations(&self, reply: &MetadataMap) -> Result<()> {
        let Some(counter) = reply.get(api::REVOCATIONS) else { return Ok(()) };
        let counter = counter.to_str()?.parse().context("cannot read the cluster's revocation counter")?;
        let _lock = self.lock()?;
        if counter <= self.revocations()? {
            return Ok(());
        }
        files::write(&self.path(FILE), format!("{HEADER}{}", toml::to_string(&Seen { counter })?), files::PUBLIC)
    }

    /// A new cluster counts from the start.
    pub fn forget_revocations(&self) -> Result<()> {
        files::remove(&self.path(FILE))
    }
}
