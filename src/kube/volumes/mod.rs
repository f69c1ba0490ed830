//! Persistent volumes on the nodes' state disks, as Kubernetes sees them: `local` PersistentVolumes of one provisioner,
//! and what a claim or a volume needs next.

pub mod inventory;
mod requests;
mod watch;

use cairn_model::{NodeId, VolumeName, settings};
use serde_json::Value;

pub use requests::Requests;
pub use watch::Backlog;

/// Under the root. Each volume is mounted at its name.
pub const MOUNTS: &str = "run/cairn/volumes";
/// What pods get of a volume. It is inside, so while the volume is not mounted the kubelet finds nothing to give them.
pub const DATA: &str = "data";
pub const MIB: u64 = 1 << 20;
/// An ext4 with a journal fits.
pub const MIN_BYTES: u64 = 16 * MIB;

const PROVISIONER: &str = "cairn.io/local";
/// On a claim, from the scheduler. Removing it has the scheduler choose again.
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// On a PersistentVolume. It keeps Kubernetes from looking for a deleter of its own.
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
/// On a PersistentVolume. A node's name can be used again; its ID cannot.
const NODE_ID: &str = "cairn.io/node-id";
/// On a PersistentVolume, until its node has made it.
const UNMADE: &str = "cairn.io/unmade";
/// The label by which a PersistentVolume names its node to the scheduler.
const HOSTNAME: &str = "kubernetes.io/hostname";
const FINALIZER: &str = "cairn.io/volume-data";
/// On a claim, once Kubernetes has found no volume for it.
const WANTED_FROM: &str = "volume.kubernetes.io/storage-provisioner";
/// Kubernetes' own finalizer, which stays while a claim is bound.
const IN_USE: &str = "kubernetes.io/pv-protection";

#[derive(Clone, Debug)]
pub enum Job {
    Provision(Claim),
    Make(Volume),
    /// Its claim is gone.
    Delete(Volume),
    /// It is being deleted, and its data goes first.
    Erase(Volume),
    /// It is being deleted, and its data stays.
    LetGo(Volume),
}

#[derive(Clone, Debug)]
pub struct Claim {
    pub namespace: String,
    pub name: String,
    pub node: String,
    uid: String,
    version: String,
    spec: Value,
}

#[derive(Clone, Debug)]
pub struct Volume {
    pub name: VolumeName,
    pub node: NodeId,
    pub bytes: u64,
    uid: String,
    version: String,
    other_finalizers: Vec<String>,
}

impl Job {
    pub fn of_claim(claim: &Value) -> Option<Self> {
        let (metadata, spec) = (&claim["metadata"], &claim["spec"]);
        let is_waiting = metadata["annotations"][WANTED_FROM] == PROVISIONER
            && metadata["deletionTimestamp"].is_null()
            && spec["volumeName"].as_str().is_none_or(str::is_empty);
        if !is_waiting {
            return None;
        }
        Some(Self::Provision(Claim {
            namespace: text(&metadata["namespace"])?,
            name: text(&metadata["name"])?,
            node: text(&metadata["annotations"][SELECTED_NODE])?,
            uid: text(&metadata["uid"])?,
            version: text(&metadata["resourceVersion"])?,
            spec: spec.clone(),
        }))
    }

    pub fn of_volume(object: &Value) -> Option<Self> {
        let (metadata, spec) = (&object["metadata"], &object["spec"]);
        if metadata["annotations"][PROVISIONED_BY] != PROVISIONER {
            return None;
        }
        let finalizers = items(&metadata["finalizers"]).filter_map(text);
        let (ours, other_finalizers): (Vec<_>, Vec<_>) = finalizers.partition(|name| name == FINALIZER);
        let is_released = object["status"]["phase"] == "Released";
        let is_unused = is_released || other_finalizers.iter().all(|name| name != IN_USE);
        let is_deleted = !metadata["deletionTimestamp"].is_null();
        let is_retained = spec["persistentVolumeReclaimPolicy"] != "Delete";
        let volume = Volume {
            name: metadata["name"].as_str()?.parse().ok()?,
            node: metadata["annotations"][NODE_ID].as_str()?.parse().ok()?,
            bytes: bytes(&spec["capacity"]["storage"])?,
            uid: text(&metadata["uid"])?,
            version: text(&metadata["resourceVersion"])?,
            other_finalizers,
        };
        if is_deleted && is_unused {
            (!ours.is_empty()).then_some(if is_retained { Self::LetGo(volume) } else { Self::Erase(volume) })
        } else if is_released {
            (!is_retained).then_some(Self::Delete(volume))
        } else {
            metadata["annotations"].get(UNMADE).map(|_| Self::Make(volume))
        }
    }

    /// Differs for each object, and after each change to it.
    pub fn key(&self) -> String {
        match self {
            Self::Provision(Claim { uid, version, .. }) => format!("{uid}/{version}"),
            Self::Make(volume) | Self::Delete(volume) | Self::Erase(volume) | Self::LetGo(volume) => {
                format!("{}/{}", volume.uid, volume.version)
            }
        }
    }
}

impl Claim {
    /// The size of its volume, or why it can have none.
    pub fn size(&self) -> Result<u64, &'static str> {
        let spec = &self.spec;
        if items(&spec["accessModes"]).any(|mode| *mode != "ReadWriteOnce" && *mode != "ReadWriteOncePod") {
            return Err("a volume is on one node; ask for ReadWriteOnce or ReadWriteOncePod");
        }
        if spec["volumeMode"] == "Block" {
            return Err("there are no block volumes; ask for the volumeMode Filesystem");
        }
        if ["dataSource", "dataSourceRef", "selector"].iter().any(|field| !spec[*field].is_null()) {
            return Err("a new volume is empty and has no labels; leave out dataSource, dataSourceRef and selector");
        }
        let wanted = bytes(&spec["resources"]["requests"]["storage"]).ok_or("its size is not understood")?;
        Ok(wanted.max(MIN_BYTES).div_ceil(MIB).saturating_mul(MIB))
    }

    fn volume_name(&self) -> String {
        format!("pvc-{}", self.uid)
    }
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(String::from)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A Kubernetes quantity, rounded up.
fn bytes(quantity: &Value) -> Option<u64> {
    Some(settings::quantity(quantity.as_str()?)?.ceil() as u64)
}
