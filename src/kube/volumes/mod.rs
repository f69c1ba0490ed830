//! Persistent volumes on the nodes' state disks, as Kubernetes sees them: `local` PersistentVolumes of one provisioner.

mod inventory;
mod jobs;
mod requests;
mod shield;
mod watch;

pub use inventory::Inventory;
pub use jobs::{Claim, Job, Volume};
pub use requests::Requests;
pub use shield::Shield;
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
