//! What an agent leaves in `/run` for the next one of the same boot.

use std::fs::{self, Permissions};
use std::net::Ipv4Addr;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use cairn_kube::kubelet::KubeletKey;
use cairn_model::{BootId, NodeId, Secret, SigningKey};
use cairn_os::files;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::folder::Folder;

const KEYS: &str = "keys.json";
const UNLOCKED: &str = "unlocked.json";
const BOOT: &str = "boot.json";
const FLOOR: &str = "floor.json";
const SEAL: &str = "seal.json";
const NETWORK_RESOLV_CONF: &str = "network-resolv.conf";
const CLUSTER_RESOLV_CONF: &str = "cluster-resolv.conf";

pub struct Saved {
    pub folder: Folder,
    /// Held to raise the floor.
    raising: Mutex<()>,
}

/// The node's private keys. They are made at its first boot, and leave its memory only under its disk key.
#[derive(Serialize, Deserialize)]
pub struct Keys {
    pub identity: SigningKey,
    pub wireguard: Secret,
    pub kubelet: KubeletKey,
    pub volume: Secret,
    /// It is here, under the disk key, so that a host cannot say that the files need no tags.
    #[serde(default)]
    pub state: StateFormat,
}

/// How the agent's files on the state disk are protected.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StateFormat {
    /// A release that sets no tags wrote the header last.
    #[default]
    Plain,
    /// Version 1 with tags, which such a release can still read after a rollback.
    Tagged,
    /// Version 2, which every new disk has.
    Encrypted,
}

/// What a checked disk key gave. One file, so that no agent has a member's keys without the duty to measure them.
#[derive(Serialize, Deserialize)]
pub struct Unlocked {
    /// An encoded [`Deed`](cairn_api::Deed).
    pub deed: Vec<u8>,
    pub keys: Keys,
    /// The seal, if that is what opened.
    pub sealed_key: Option<Vec<u8>>,
    /// Whether the header said [`StateFormat::Plain`], so that the files are still to get their tags.
    pub untagged: bool,
}

impl Keys {
    pub fn id(&self) -> NodeId {
        self.identity.public().node_id()
    }
}

impl Saved {
    pub fn under(root: &Path) -> Result<Self> {
        let folder = root.join("run/cairn");
        fs::create_dir_all(&folder)
            // Others may reach resolv.conf, but not look around.
            .and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o711)))
            .with_context(|| format!("cannot make {}", folder.display()))?;
        let saved = Self { folder: Folder::plain(folder), raising: Mutex::default() };
        if !saved.resolv_conf().is_symlink() {
            saved.use_name_servers(&[])?;
        }
        Ok(saved)
    }

    /// A link to the name servers that are in use.
    pub fn resolv_conf(&self) -> PathBuf {
        self.folder.0.join("resolv.conf")
    }

    pub fn network_resolv_conf(&self) -> PathBuf {
        self.folder.0.join(NETWORK_RESOLV_CONF)
    }

    /// With none, the network's are used.
    pub fn use_name_servers(&self, servers: &[Ipv4Addr]) -> Result<()> {
        let mut target = NETWORK_RESOLV_CONF;
        if !servers.is_empty() {
            target = CLUSTER_RESOLV_CONF;
            let lines: String = servers.iter().map(|server| format!("nameserver {server}\n")).collect();
            files::write(&self.folder.0.join(target), lines, files::PUBLIC)?;
        }
        let link = self.folder.0.join("resolv.conf.new");
        // It is there only after a crash.
        let _ = fs::remove_file(&link);
        symlink(target, &link)
            .and_then(|()| fs::rename(&link, self.resolv_conf()))
            .context("cannot set the name servers")
    }

    /// A locked node uses these only until it has its own again.
    pub fn new_keys(&self) -> Result<Keys> {
        self.once(KEYS, || {
            let (identity, kubelet) = (SigningKey::random(), KubeletKey::generate()?);
            let state = StateFormat::Encrypted;
            Ok(Keys { identity, wireguard: Secret::random(), kubelet, volume: Secret::random(), state })
        })
    }

    pub fn boot(&self) -> Result<BootId> {
        self.once(BOOT, || Ok(Secret::random().expose()[..size_of::<BootId>()].try_into()?))
    }

    pub fn unlocked(&self) -> Result<Option<Unlocked>> {
        self.folder.read_json(UNLOCKED)
    }

    pub fn save_unlocked(&self, unlocked: &Unlocked) -> Result<()> {
        self.folder.write_json(UNLOCKED, unlocked)
    }

    /// The seal that is known to open. A new one would end it.
    pub fn sealed_key(&self) -> Result<Option<Vec<u8>>> {
        Ok(self.folder.read_json(SEAL)?.or(self.unlocked()?.and_then(|unlocked| unlocked.sealed_key)))
    }

    pub fn save_sealed_key(&self, sealed: &[u8]) -> Result<()> {
        self.folder.write_json(SEAL, sealed)
    }

    /// The highest [revocation counter](super::revocations) that this boot has heard of.
    pub fn floor(&self) -> Result<u64> {
        Ok(self.folder.read_json(FLOOR)?.unwrap_or(0))
    }

    pub fn raise_floor(&self, counter: u64) -> Result<()> {
        let _turn = self.raising.lock().unwrap_or_else(PoisonError::into_inner);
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
