//! The node: its lifecycle, supervised tasks and RPC services.
//!
//! [`boot`] leads to a node that serves evidence. In its first [`life`], [`founding`] or [`joining`] gets it a
//! [`ticket`]. In later ones, [`unlocking`] opens the [`disk`] that has it. [`member`] takes it from there.

mod audit;
mod boot;
mod calling;
mod cipher;
mod clock;
mod cloud;
mod configuring;
mod control_plane;
mod diagnosis;
mod disk;
mod folder;
mod founding;
pub mod header;
pub mod init;
mod joining;
mod life;
mod logs;
mod machine;
mod member;
mod needed_hosts;
mod operators;
mod process;
mod revocations;
mod rpc;
mod saved;
mod spec;
mod status;
mod stored;
mod supervisor;
mod systemd;
mod ticket;
mod unlocking;
mod upgrade;
mod vouching;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};
pub use boot::run;
use cairn_channel::{ConnectionId, Deed, Server};
use cairn_cloud::{Metadata, Services};
use cairn_host::guest::KernelFiles;
use cairn_host::hardware::Hardware;
use cairn_host::net::underlay::Underlay;
use cairn_host::tpm::Measured;
use cairn_kube::Paths;
use cairn_model::{BootId, Components, Endpoint, Instance, MachineId, NodeConfig, NodeName};
use cairn_registry::Timing;
use cairn_trust::Attester;
pub use clock::ClockReading;
pub use diagnosis::{LogSource, pod_logs};
pub use logs::Logs;
pub use machine::{Archive, Machine};
pub use process::main;
use status::{State, Status};
pub use supervisor::{Conditions, Supervisor};
use ticket::Ticket;
use tokio::sync::{Mutex, watch};
use wireguard_control::Backend;

/// Where the agent finds its surroundings.
#[derive(Clone)]
pub struct Environment {
    /// What `/etc`, `/run`, `/sys` and `/usr` are under.
    pub root: PathBuf,
    pub tcti: String,
    pub firmware_log: PathBuf,
    pub kernel: Arc<dyn KernelFiles>,
    pub wireguard: Backend,
    pub network: Network,
    /// Used only where the firmware under `root` names a cloud.
    pub services: Services,
    pub timing: Timing,
}

/// Who configures the underlay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    Own,
    /// The agent only follows the address and the MTU.
    System,
}

/// What the agent wants of the machine.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    PowerOff,
    Reboot,
}

/// Why one [`Agent`] ends.
#[derive(Clone, Copy)]
enum Next {
    /// Another follows, with the keys that the disk held.
    Unlocked,
    Exit(Exit),
}

/// What the agent's tasks share, from the moment that the configuration is measured.
struct Agent {
    environment: Environment,
    machine: Arc<dyn Machine>,
    logs: Logs,
    audit: audit::Audit,
    status: Status,
    image: Image,
    config: NodeConfig,
    /// What the cloud says of this machine, if it is in one.
    instance: Option<Instance>,
    metadata: Option<Metadata>,
    paths: Paths,
    saved: saved::Saved,
    boot: BootId,
    keys: saved::Keys,
    /// The identity of a node that has been unlocked.
    returning: Option<Measured>,
    /// What a locked node found on its disk.
    header: OnceLock<header::Header>,
    /// Whose disk this is, or is to be.
    deed: watch::Sender<Option<Deed>>,
    /// Held to write the header or the seal.
    disk_turn: Mutex<()>,
    /// Where others have said that control planes are.
    hints: watch::Sender<Vec<Endpoint>>,
    next: watch::Sender<Option<Next>>,
    hardware: Hardware,
    /// Known once the hardware has been seen to work.
    machine_id: watch::Sender<Option<MachineId>>,
    attester: Attester,
    server: Server,
    underlay: watch::Sender<Option<Underlay>>,
    /// Empty until a source of time has answered, and where the system keeps the time.
    clock: watch::Sender<Option<ClockReading>>,
    /// Held to compare the clock with the saved time and set it.
    clock_turn: Mutex<()>,
    /// Where the owner or the configuration says to join.
    invitation: watch::Sender<Option<joining::Invitation>>,
    /// Set once, by whichever of Init and Join comes first.
    claim: watch::Sender<Option<Arc<Claim>>>,
    member: OnceLock<Arc<member::Member>>,
    control_plane: OnceLock<Arc<control_plane::ControlPlane>>,
}

/// What the image says of itself.
struct Image {
    kubernetes: Components,
    etcd_version: String,
}

struct Claim {
    ticket: Ticket,
    /// The attested connection that brought it, which may stay open to follow the progress.
    connection: Option<ConnectionId>,
}

impl Agent {
    /// Takes this ticket, unless the node has one. Returns the one that holds.
    fn claim(&self, ticket: Ticket, connection: Option<ConnectionId>) -> Arc<Claim> {
        let mut claim = Arc::new(Claim { ticket, connection });
        self.claim.send_modify(|held| match held {
            Some(held) => claim = held.clone(),
            None => {
                self.deed.send_replace(Some(claim.ticket.deed.clone()));
                *held = Some(claim.clone());
            }
        });
        self.status.set_node(claim.ticket.record.id, &claim.ticket.record.name);
        claim
    }

    /// The first reason stands, unless a later one stops the machine.
    fn end(&self, next: Next) {
        self.next.send_modify(|held| *held = held.filter(|held| matches!(held, Next::Exit(_))).or(Some(next)));
    }

    fn claimed(&self) -> Option<Arc<Claim>> {
        self.claim.borrow().clone()
    }

    /// Enters a state that only others can end, once they can reach the node.
    async fn wait_in(&self, state: State) {
        self.status.set_address(Some(filled(&self.underlay).await.address.addr()));
        self.status.set_state(state);
    }

    fn underlay(&self) -> Result<Underlay> {
        self.underlay.borrow().clone().context("the node has no network address")
    }

    fn cloud(&self) -> Option<(&Metadata, &Instance)> {
        self.metadata.as_ref().zip(self.instance.as_ref())
    }

    /// The name that the node has, or would ask for.
    fn name(&self) -> Result<NodeName> {
        let offered = || NodeName::from_hostname(self.underlay.borrow().as_ref()?.hostname.as_deref()?);
        let kept = self.claimed().map(|claim| claim.ticket.record.name.clone());
        let listed = || self.instance.as_ref()?.node_name();
        match kept.or_else(|| self.config.name.clone()).or_else(listed).or_else(offered) {
            Some(name) => Ok(name),
            None => Ok(format!("node-{:.8}", self.keys.id()).parse()?),
        }
    }
}

/// Runs work that blocks, such as a TPM command.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// The value in a slot, once there is one.
async fn filled<T: Clone>(slot: &watch::Sender<Option<T>>) -> T {
    let mut changes = slot.subscribe();
    loop {
        if let Some(value) = changes.borrow_and_update().clone() {
            return value;
        }
        // It fails only without a sender, and `slot` is one.
        let _ = changes.changed().await;
    }
}
