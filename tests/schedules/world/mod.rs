//! Five machines, a network, etcd and an owner, all in one thread on paused time.
//!
//! The lifecycle, the admission, the gate, the registry's store, the verifier, the agent's files and the disk's header
//! are the real ones. The doubles are the guest's kernel and processor, the volume's encryption, TLS and etcd.

pub mod agent;
pub mod disk;
mod etcd;
pub mod guest;
pub mod host;
pub mod hostile;
pub mod ledger;
pub mod machine;
mod mending;
pub mod network;
pub mod owner;
mod probes;
pub mod process;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use cairn_host::tags::Tags;
use cairn_model::{ClusterId, NodeId, PublicKey, Role, Secret};
use cairn_trust::Member;
use tempfile::TempDir;

use etcd::Etcd;
use ledger::Ledger;
use machine::Machine;
use network::Network;
use owner::Owner;
use process::Outage;

pub const FOUNDER: u8 = 0;
pub const CONTROL_PLANES: Range<u8> = 0..3;
/// The owner adds it.
pub const WORKER: u8 = 3;
/// A worker whose configuration names the cluster.
pub const SELF_JOINER: u8 = 4;

pub struct World {
    pub owner: Owner,
    pub etcd: Etcd,
    seed: u64,
    folder: PathBuf,
    machines: Vec<Machine>,
    network: Mutex<Network>,
    ledger: Arc<Mutex<Ledger>>,
}

/// Runs a test in a new world, and fails if it leaves a violation in the ledger.
///
/// The seed fixes the nodes' IDs and the jitter of their back-off.
pub fn simulate<T>(seed: u64, owner: Owner, test: impl AsyncFnOnce(&Arc<World>) -> T) -> T {
    // In memory, since the agent syncs every write.
    let folder =
        TempDir::new_in(if takes_tags("/dev/shm") { "/dev/shm".into() } else { std::env::temp_dir() }).unwrap();
    fastrand::seed(seed);
    process::runtime().block_on(async {
        let world = Arc::new(World::new(seed, owner, folder.path()));
        let outcome = test(&world).await;
        let violation = world.ledger().violation.clone();
        assert!(violation.is_none(), "{}", world.ledger().history.join("\n"));
        // Or the world and its agents would keep each other alive.
        world.numbers().for_each(|number| world.stop(number, Outage::PowerCut));
        outcome
    })
}

/// tmpfs has users' extended attributes only since Linux 6.6.
fn takes_tags(folder: &str) -> bool {
    TempDir::new_in(folder).is_ok_and(|it| Tags::new(&Secret::random()).write(&it.path().join("file"), b"").is_ok())
}

/// With a `cluster`, the node asks to join it by itself.
fn configuration(owner: PublicKey, cluster: Option<ClusterId>) -> String {
    let endpoints: Vec<_> = CONTROL_PLANES.map(|number| machine::endpoint(number).to_string()).collect();
    let join = cluster.map(|cluster| format!("[join]\ncluster_id = '{cluster}'\nendpoints = {endpoints:?}\n"));
    format!("owner_key = '{owner}'\n{}", join.unwrap_or_default())
}

impl World {
    fn new(seed: u64, owner: Owner, folder: &Path) -> Self {
        let machines = (0..=SELF_JOINER).map(|number| {
            let role = if CONTROL_PLANES.contains(&number) { Role::ControlPlane } else { Role::Worker };
            let cluster = (number == SELF_JOINER).then(|| owner.cluster());
            Machine::new(folder, number, role, configuration(owner.key.public(), cluster))
        });
        let ledger = Arc::new(Mutex::new(Ledger::new(owner.key.public(), owner.secrets.clone())));
        Self {
            machines: machines.collect(),
            etcd: Etcd::new(ledger.clone()),
            folder: folder.into(),
            network: Mutex::default(),
            owner,
            seed,
            ledger,
        }
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.ledger.lock().unwrap()
    }

    pub fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock().unwrap()
    }

    pub fn numbers(&self) -> Range<u8> {
        0..self.machines.len() as u8
    }

    pub fn machine(&self, number: u8) -> &Machine {
        &self.machines[usize::from(number)]
    }

    /// The machines that have been switched on, and so are meant to be members.
    pub fn used(&self) -> Vec<u8> {
        self.numbers().filter(|number| self.machine(*number).state().boots > 0).collect()
    }

    pub fn member(&self, number: u8) -> Option<Arc<Member>> {
        self.machine(number).agent()?.member()
    }

    /// Those that the owner knows, with their machines.
    pub fn control_planes(&self) -> Vec<(u8, NodeId)> {
        CONTROL_PLANES.filter_map(|number| Some((number, self.ledger().member_on(number)?))).collect()
    }
}
