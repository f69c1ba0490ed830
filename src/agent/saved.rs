//! What an agent leaves in `/run` for the next one of the same boot.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use prost::Message;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::channel::api;
use crate::host::files;
use crate::kube::kubeadm::Stage;
use crate::kube::kubelet::KubeletKey;
use crate::model::{NodeId, Record, Secret, SigningKey};

/// A ticket with the largest policy fits.
const MAX_BYTES: usize = 4 << 20;
const KEYS: &str = "keys.json";
const TICKET: &str = "ticket.pb";
const CONTROL_PLANES: &str = "control-planes.json";
const INSTALLED: &str = "addons.done";

pub struct Saved {
    folder: PathBuf,
}

/// The node's private keys. They are made at boot and never leave it.
#[derive(Serialize, Deserialize)]
pub struct Keys {
    pub identity: SigningKey,
    pub wireguard: Secret,
    pub kubelet: KubeletKey,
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
        Ok(Self { folder })
    }

    pub fn folder(&self) -> PathBuf {
        self.folder.clone()
    }

    pub fn resolv_conf(&self) -> PathBuf {
        self.folder.join("resolv.conf")
    }

    pub fn keys(&self) -> Result<Keys> {
        if let Some(keys) = self.read_json(KEYS)? {
            return Ok(keys);
        }
        let keys =
            Keys { identity: SigningKey::random(), wireguard: Secret::random(), kubelet: KubeletKey::generate()? };
        self.write(KEYS, serde_json::to_vec(&keys)?)?;
        Ok(keys)
    }

    pub fn ticket(&self) -> Result<Option<api::Ticket>> {
        Ok(self.read(TICKET)?.map(|bytes| api::Ticket::decode(bytes.as_slice())).transpose()?)
    }

    pub fn save_ticket(&self, ticket: &api::Ticket) -> Result<()> {
        self.write(TICKET, ticket.encode_to_vec())
    }

    /// As last seen. Those in the ticket may all have been replaced since.
    pub fn control_planes(&self) -> Result<Option<Vec<Record>>> {
        self.read_json(CONTROL_PLANES)
    }

    pub fn save_control_planes(&self, records: &[Record]) -> Result<()> {
        self.write(CONTROL_PLANES, serde_json::to_vec(records)?)
    }

    pub fn is_done(&self, stage: Stage) -> bool {
        self.folder.join(marker(stage)).exists()
    }

    pub fn mark_done(&self, stage: Stage) -> Result<()> {
        self.write(&marker(stage), Vec::new())
    }

    /// Whether the first node has installed the add-ons.
    pub fn is_installed(&self) -> bool {
        self.folder.join(INSTALLED).exists()
    }

    pub fn mark_installed(&self) -> Result<()> {
        self.write(INSTALLED, Vec::new())
    }

    fn read_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        // serde's error could quote a key.
        let parsed = self.read(name)?.map(|bytes| serde_json::from_slice(&bytes)).transpose();
        parsed.map_err(|_| anyhow!("{} is damaged", self.folder.join(name).display()))
    }

    fn read(&self, name: &str) -> Result<Option<Zeroizing<Vec<u8>>>> {
        Ok(files::read_optional(&self.folder.join(name), MAX_BYTES)?.map(Zeroizing::new))
    }

    fn write(&self, name: &str, bytes: Vec<u8>) -> Result<()> {
        files::write(&self.folder.join(name), Zeroizing::new(bytes), files::SECRET)
    }
}

fn marker(stage: Stage) -> String {
    format!("kubeadm-{stage:?}.done")
}
