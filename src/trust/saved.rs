//! What an agent leaves in `/run` for the next one of the same boot.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use cairn_host::tags::Tags;
use cairn_model::{BootId, Secret};
use cairn_os::tasks::lock;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::folder::Folder;
use crate::keys::Keys;

const KEYS: &str = "keys.json";
const UNLOCKED: &str = "unlocked.json";
const BOOT: &str = "boot.json";
const FLOOR: &str = "floor.json";
const SEAL: &str = "seal.json";

#[derive(Clone)]
pub struct Saved {
    pub folder: Folder,
    /// Held to raise the floor.
    raising: Arc<Mutex<()>>,
}

/// What a checked disk key gave. One file, so that no agent has a member's keys without the duty to measure them.
#[derive(Serialize, Deserialize)]
pub(crate) struct Unlocked {
    /// The encoded binding of the disk key.
    pub binding: Vec<u8>,
    pub keys: Keys,
    /// The seal, if that is what opened.
    pub sealed_key: Option<Vec<u8>>,
    /// Whether the header said [`StateFormat::Plain`], so that the files are still to get their tags.
    pub untagged: bool,
}

impl Saved {
    pub fn under(root: &Path) -> Result<Self> {
        let folder = root.join("run/cairn");
        fs::create_dir_all(&folder)
            // Others may reach resolv.conf, but not look around.
            .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o711)))
            .with_context(|| format!("cannot make {}", folder.display()))?;
        Ok(Self { folder: Folder::plain(folder), raising: Arc::default() })
    }

    /// For logs in this folder. Every agent of this boot has the same, also before the node is unlocked.
    pub fn tags(&self) -> Result<Tags> {
        Ok(Tags::new(&self.new_keys()?.volume))
    }

    /// A locked node uses these only until it has its own again.
    pub(crate) fn new_keys(&self) -> Result<Keys> {
        self.once(KEYS, Keys::generate)
    }

    /// Whether an earlier agent of this boot has got a join bundle.
    pub fn has_bundle(&self) -> Result<bool> {
        Ok(self.folder.bundle()?.is_some())
    }

    pub fn boot(&self) -> Result<BootId> {
        self.once(BOOT, || Ok(Secret::random().expose()[..size_of::<BootId>()].try_into()?))
    }

    pub(crate) fn unlocked(&self) -> Result<Option<Unlocked>> {
        self.folder.read_json(UNLOCKED)
    }

    pub(crate) fn save_unlocked(&self, unlocked: &Unlocked) -> Result<()> {
        self.folder.write_json(UNLOCKED, unlocked)
    }

    /// The seal that is known to open. A new one would end it.
    pub(crate) fn sealed_key(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.folder.read_json(SEAL)?.or(self.unlocked()?.and_then(|unlocked| unlocked.sealed_key)))
    }

    pub(crate) fn save_sealed_key(&self, sealed: &[u8]) -> Result<()> {
        self.folder.write_json(SEAL, sealed)
    }

    /// The highest revocation counter that this boot has heard of.
    pub(crate) fn floor(&self) -> Result<u64> {
        Ok(self.folder.read_json(FLOOR)?.unwrap_or(0))
    }

    pub(crate) fn raise_floor(&self, counter: u64) -> Result<()> {
        let _held = lock(&self.raising);
        if counter > self.floor()? { self.folder.write_json(FLOOR, &counter) } else { Ok(()) }
    }

    fn once<T: Serialize + DeserializeOwned>(&self, name: &str, make: impl FnOnce() -> Result<T>) -> Result<T> {
        if let Some(value) = self.folder.read_json(name)? {
            return Ok(value);
        }
        let value = make()?;
        self.folder.write_json(name, &value)?;
        Ok(value)
    }
}
