//! The process behind a running local cluster. It owns the network and every machine, and none outlives it.

mod forward;
mod network;
mod process;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use cairn_model::{Role, ports};
use cairn_os::namespace::{self, HostNetwork};
use forward::Forward;
use process::Process;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{interval, timeout};

use super::control::{self, Reply, Request};
use super::machine::{self, Accelerator, QEMU_LOG, QMP_SOCKET, TPM_LOG, TPM_SOCKET};
use super::{Cluster, Node, cluster};
use crate::tools::Tools;

/// Requests are served in turn, so a silent client must not hold up the rest for long.
const CLIENT_TIME: Duration = Duration::from_secs(10);
/// How soon the TPM of a machine that powered itself off is ended.
const SWEEP: Duration = Duration::from_secs(1);
/// QEMU's monitor answers at once, whatever the guest does.
const QMP_TIME: Duration = Duration::from_secs(20);
const MAX_QMP_BYTES: u64 = 1 << 20;

/// Runs until it is told to exit, or until standard input closes before it is detached. Needs a single thread.
pub fn run(workspace: &Path) -> Result<()> {
    let cluster = Cluster::open(workspace)?;
    let mut pid_file = cluster::try_lock(&cluster.pid_file())?.context("the cluster has a supervisor already")?;
    pid_file.set_len(0)?;
    writeln!(pid_file, "{}", std::process::id())?;
    nix::unistd::setsid().context("cannot leave the terminal's session")?;
    // A killed sandbox orphans its program, and the host's init may be slow to reap it.
    nix::sys::prctl::set_child_subreaper(true)?;
    let tools = Tools::ensure(&|_| ())?;
    let host = namespace::isolate_network()?;

    // One thread, because a child is killed when the thread that spawned it ends.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let api = Forward::listen(&host, cluster.plan.api_port)?;
        let services = network::start(&tools, &cluster, &host).await?;
        let (agents, taps, vms) = (BTreeMap::new(), BTreeSet::new(), BTreeMap::new());
        let mut supervisor = Supervisor { cluster, tools, host, api, agents, taps, vms, detached: false };
        let outcome = supervisor.serve().await;
        futures::future::join_all(supervisor.vms.into_values().map(Vm::cut_power)).await;
        for service in services {
            service.kill().await;
        }
        outcome
    })
}

struct Supervisor {
    cluster: Cluster,
    tools: Tools,
    host: HostNetwork,
    api: Forward,
    /// By node name. A port stays bound while its node is off, so that nothing else takes it.
    agents: BTreeMap<String, Forward>,
    taps: BTreeSet<String>,
    vms: BTreeMap<String, Vm>,
    detached: bool,
}

impl Supervisor {
    async fn serve(&mut self) -> Result<()> {
        let folder = self.cluster.folder();
        cluster::remove(&folder.join(control::SOCKET))?;
        let listener =
            control::with_short_path(&folder, control::SOCKET, async |path| UnixListener::bind(path)).await?;
        let mut tether = pipe::Receiver::from_owned_fd(std::io::stdin().as_fd().try_clone_to_owned()?)?;
        let mut terminate = signal(SignalKind::terminate())?;
        let mut sweep = interval(SWEEP);
        // With its folder deleted, no command could end the cluster any more.
        while self.cluster.pid_file().exists() {
            tokio::select! {
                accepted = listener.accept() => {
                    if let Some(Request::Exit) = self.answer(accepted?.0).await {
                        break;
                    }
                }
                _ = sweep.tick() => self.sweep().await,
                _ = tether.read_u8(), if !self.detached => break,
                _ = terminate.recv() => break,
            }
        }
        Ok(())
    }

    async fn answer(&mut self, mut client: UnixStream) -> Option<Request> {
        let request = timeout(CLIENT_TIME, control::receive(&mut client)).await.ok()?.ok()?;
        self.sweep().await;
        let outcome = self.carry_out(&request).await;
        let reply: Reply = outcome.map(|()| self.vms.keys().cloned().collect()).map_err(|error| format!("{error:#}"));
        // The work is done, whether or not the client is still there.
        let _ = timeout(CLIENT_TIME, control::send(&mut client, &reply)).await;
        Some(request)
    }

    async fn carry_out(&mut self, request: &Request) -> Result<()> {
        match request {
            Request::Detach => self.detached = true,
            Request::PowerOn(node, accelerator) => {
                self.power_on(node, *accelerator).await.with_context(|| format!("cannot power on {}", node.name()))?;
            }
            Request::PowerOff(node) => self.power_off(&node.name()).await,
            Request::PressButton(node) if self.vms.contains_key(&node.name()) => {
                let failed = || format!("cannot press the button of {}", node.name());
                let pressed = timeout(QMP_TIME, press_button(&self.cluster.node_folder(node))).await;
                pressed.context("QEMU does not answer").flatten().with_context(failed)?;
            }
            Request::PressButton(_) | Request::Status | Request::Exit => {}
        }
        Ok(())
    }

    async fn power_on(&mut self, node: &Node, accelerator: Accelerator) -> Result<()> {
        let name = node.name();
        if !self.agents.contains_key(&name) {
            self.agents.insert(name.clone(), Forward::listen(&self.host, node.port)?);
        }
        if !self.taps.contains(&node.tap()) {
            network::plug_in(&self.tools, &node.tap())?;
            self.taps.insert(node.tap());
        }
        if !self.vms.contains_key(&name) {
            self.vms.insert(name, Vm::start(&self.tools, &self.cluster, *node, accelerator).await?);
            self.route();
        }
        Ok(())
    }

    async fn power_off(&mut self, name: &str) {
        if let Some(vm) = self.vms.remove(name) {
            self.route();
            vm.cut_power().await;
        }
    }

    async fn sweep(&mut self) {
        let ended: Vec<String> =
            self.vms.iter_mut().filter_map(|(name, vm)| vm.qemu.has_ended().then(|| name.clone())).collect();
        for name in ended {
            self.power_off(&name).await;
        }
    }

    /// Points the host's ports at the nodes that have power.
    fn route(&self) {
        let port_of = |vm: &Vm, port| SocketAddr::from((vm.node.address(), port));
        for (name, forward) in &self.agents {
            forward.lead_to(self.vms.get(name).map(|vm| port_of(vm, ports::AGENT)));
        }
        let control_planes = self.vms.values().filter(|vm| vm.node.role == Role::ControlPlane);
        self.api.lead_to(control_planes.map(|vm| port_of(vm, ports::KUBERNETES_API)));
    }
}

/// A machine that has power.
struct Vm {
    node: Node,
    qemu: Process,
    tpm: Process,
}

impl Vm {
    async fn start(tools: &Tools, cluster: &Cluster, node: Node, accelerator: Accelerator) -> Result<Self> {
        let folder = cluster.node_folder(&node);
        let qemu = machine::qemu(tools, cluster, &node, accelerator)?;
        let socket = folder.join(TPM_SOCKET);
        cluster::remove(&socket)?;
        let tpm = Process::spawn(machine::swtpm(tools, cluster, &node), &folder.join(TPM_LOG), None)?;
        let tpm = tpm.until("swtpm", || socket.exists()).await?;
        let qemu = Process::spawn(qemu, &folder.join(QEMU_LOG), Some(&cluster.console(&node)))?;
        Ok(Self { node, qemu, tpm })
    }

    async fn cut_power(self) {
        self.qemu.kill().await;
        self.tpm.kill().await;
    }
}

/// Through the monitor of the QEMU that runs in `folder`.
async fn press_button(folder: &Path) -> Result<()> {
    let (reader, mut writer) = control::with_short_path(folder, QMP_SOCKET, UnixStream::connect).await?.into_split();
    let mut lines = BufReader::new(reader.take(MAX_QMP_BYTES)).lines();
    for command in ["qmp_capabilities", "system_powerdown"] {
        writer.write_all(json!({ "execute": command }).to_string().as_bytes()).await?;
        // The greeting and events come between the replies.
        loop {
            let message: Value = serde_json::from_str(&lines.next_line().await?.context("QEMU hung up")?)?;
            if let Some(error) = message.get("error") {
                bail!("QEMU refuses {command}: {error}");
            }
            if message.get("return").is_some() {
                break;
            }
        }
    }
    Ok(())
}
