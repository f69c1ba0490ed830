//! The highest revocation counter that this workspace has seen. `cairn recover` sends it with the disk key.

use anyhow::Result;
use cairn_model::text;
use cairn_os::files;
use serde::{Deserialize, Serialize};

use super::Workspace;
use crate::input::read;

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

    /// It never lowers the counter.
    pub fn note_revocations(&self, counter: u64) -> Result<()> {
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
