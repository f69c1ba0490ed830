//! Clusters of real agents in network namespaces, with real TPMs, WireGuard, etcd and API servers.
//!
//! The owner is the `cairn` binary, on a host of the same network. Only [`machine`] is a double.

mod calls;
mod candidate;
mod cloud;
mod command;
mod crashes;
mod firmware;
mod machine;
mod node;
mod pool;
mod power;
pub mod process;
mod static_pods;

use std::cell::Cell;
use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU8, Ordering};
use std::sync::{Condvar, LazyLock, Mutex, OnceLock};

use cairn_attest::Policy;
use cairn_image::tools::Tools;
use cairn_model::{ClusterSecrets, SigningKey};
use serde_json::Value;
use tempfile::TempDir;

use super::netns::{Host, Network, Process, eventually, scratch};
use super::tpm::{EkCa, Image, Swtpm};
pub use calls::{Owner, assert_code};
pub use candidate::Candidate;
pub use command::{Ran, Running};
pub use firmware::DiskImage;
pub use machine::{Fault, HYPERVISOR_AHEAD};
pub use node::Node;
pub use pool::Pool;
pub use process::TIMING;

/// API servers that start together starve each other.
const LABS_AT_ONCE: usize = 2;

static TOOLS: LazyLock<Tools> = LazyLock::new(|| Tools::ensure(&|line| eprintln!("{line}")).unwrap());

/// A network, and an owner with a workspace whose policy accepts `image` on the TPMs of `ek_ca`.
pub struct Lab {
    /// The owner's machine.
    pub desk: Host,
    pub network: Network,
    pub ek_ca: EkCa,
    pub image: Image,
    folder: TempDir,
    hosts: AtomicU8,
    /// Runs once there is a machine in a cloud.
    dhcp: OnceLock<Process>,
    _turn: Option<Turn>,
}

impl Lab {
    pub fn new() -> Self {
        Self::with("")
    }

    /// With more arguments for `cairn new`.
    pub fn with(arguments: &str) -> Self {
        LazyLock::force(&TOOLS);
        for name in ["etcd", "kube-apiserver", "kubectl"] {
            crate::support::go_program(name);
        }
        let (turn, network) = (Turn::wait(), Network::new());
        let lab = Self {
            desk: network.host("192.0.2.250/24"),
            network,
            ek_ca: EkCa::new(),
            image: Image::new("v1"),
            folder: scratch(),
            hosts: AtomicU8::new(1),
            dhcp: OnceLock::new(),
            _turn: turn,
        };
        let ca = lab.ek_ca.file("issuercert.pem");
        lab.cairn(&format!("new lab --endorsement-ca {} {arguments}", ca.display())).json();
        lab.edit_policy(|policy| policy.images.push(lab.image.accepted()));
        lab
    }

    /// A file in the workspace.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn policy(&self) -> Policy {
        Policy::parse(&fs::read(self.path("policy.toml")).unwrap()).unwrap()
    }

    pub fn edit_policy(&self, edit: impl FnOnce(&mut Policy)) {
        let mut policy = self.policy();
        edit(&mut policy);
        fs::write(self.path("policy.toml"), policy.to_toml()).unwrap();
    }

    /// Lets a namespace run pods on control planes, in a cluster that is yet to begin.
    pub fn list_for_control_planes(&self, namespace: &str) {
        let file = fs::read_to_string(self.path("cluster.toml")).unwrap();
        let listed = format!("control_plane_namespaces = ['{namespace}']");
        fs::write(self.path("cluster.toml"), file.replace("control_plane_namespaces = []", &listed)).unwrap();
    }

    pub fn owner(&self) -> Owner {
        let read = |name| fs::read_to_string(self.path("secrets").join(name)).unwrap();
        let key = SigningKey::from_pkcs8(pem::parse(read("owner.key")).unwrap().contents()).unwrap();
        let (master, salt) = (read("master.secret").parse().unwrap(), read("measurement.salt").parse().unwrap());
        Owner { key, secrets: ClusterSecrets { master, salt } }
    }

    /// Runs `cairn --json` with a line of words.
    pub fn cairn(&self, line: &str) -> Ran {
        self.start(line).finish()
    }

    pub fn start(&self, line: &str) -> Running {
        self.start_plain(&format!("--json {line}"))
    }

    pub fn start_plain(&self, line: &str) -> Running {
        let mut command = self.desk.command(env!("CARGO_BIN_EXE_cairn"));
        Running::start(command.env("CAIRN_WORKSPACE", self.folder.path()).args(line.split_whitespace()), "")
    }

    /// Runs kubectl with the kubeconfig that `cairn init` wrote.
    pub fn kubectl(&self, line: &str, input: &str) -> Ran {
        self.kubectl_on(&self.desk, &self.path("kubeconfig"), line, input)
    }

    pub fn kubectl_on(&self, host: &Host, kubeconfig: &Path, line: &str, input: &str) -> Ran {
        let mut command = host.command(crate::support::go_program("kubectl"));
        command.env_clear().env("PATH", "/usr/bin:/bin").env("KUBECONFIG", kubeconfig);
        command.env("KUBECACHEDIR", self.path("kubectl-cache")).arg("--request-timeout=20s");
        Running::start(command.args(line.split_whitespace()), input).finish()
    }

    pub fn tpm(&self) -> Swtpm {
        Swtpm::booted(&self.ek_ca, &self.image)
    }

    /// A machine whose agent has not started. `arguments` are more for `cairn config node`.
    pub fn machine(&self, name: &str, tpm: Swtpm, arguments: &str) -> Node {
        let node = Node::new(name, self.new_address(), self.network.bare_host(), tpm);
        self.configure(&node, arguments);
        node
    }

    pub fn new_address(&self) -> Ipv4Addr {
        [192, 0, 2, self.hosts.fetch_add(1, Ordering::Relaxed)].into()
    }

    fn configure(&self, node: &Node, arguments: &str) {
        let (name, address, file) = (&node.name, node.address, node.configuration().display().to_string());
        self.cairn(&format!("config node --name {name} --address {address}/24 --output {file} {arguments}")).json();
    }

    pub fn pristine(&self, name: &str) -> Node {
        let node = self.machine(name, self.tpm(), "").started();
        node.await_console("pristine");
        node
    }

    /// A node that asks `control_plane` by itself to join.
    pub fn applicant(&self, name: &str, tpm: Swtpm, control_plane: &Node) -> Node {
        self.machine(name, tpm, &format!("--join {}", control_plane.address)).started()
    }

    pub fn founder(&self, name: &str) -> Node {
        let node = self.pristine(name);
        self.cairn(&format!("init {}", node.address)).json();
        node
    }

    pub fn worker(&self, name: &str) -> Node {
        let node = self.pristine(name);
        self.cairn(&format!("node add {}", node.address)).json();
        node
    }

    /// The row of `cairn node list` with this name, among `nodes` or `attempts`. It is null where there is none.
    pub fn listed(&self, table: &str, name: &str) -> Value {
        let list = self.cairn("node list").json();
        list[table].as_array().unwrap().iter().find(|row| row["name"] == name).cloned().unwrap_or_default()
    }

    pub fn await_healthy(&self, node: &Node, healthy: bool) {
        let what = format!("the health of {} is {healthy}", node.name);
        eventually(&what, || self.listed("nodes", &node.name)["healthy"] == healthy);
    }
}

/// The right to have clusters at work. A test has one at most.
struct Turn;

static LABS: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());

thread_local! {
    static HAS_TURN: Cell<bool> = const { Cell::new(false) };
}

impl Turn {
    /// `None` if this test has its turn already. So a lab that a [`Pool`] makes holds none while it is idle.
    fn wait() -> Option<Self> {
        if HAS_TURN.replace(true) {
            return None;
        }
        *LABS.1.wait_while(LABS.0.lock().unwrap(), |running| *running >= LABS_AT_ONCE).unwrap() += 1;
        Some(Self)
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        HAS_TURN.set(false);
        *LABS.0.lock().unwrap() -= 1;
        LABS.1.notify_one();
    }
}
