//! One machine: a host, a TPM, a root folder and an agent, and all that a test can do to them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, OpenOptions};
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_api as api;
use cairn_channel::{Chain, Credentials};
use cairn_host::net::mesh;
use cairn_host::state_disk::VOLUME_OFFSET;
use cairn_image::go::Release;
use cairn_kube::Paths;
use cairn_model::{Components, Digest, Endpoint, NodeConfig, NodeId, Record, SigningKey, WireguardKey};
use cairn_os::files;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use prost::Message;
use serde_json::Value;
use tempfile::TempDir;

use super::cloud::USER_DATA;
use super::machine::{CALLS, DISK, FAULTS, IMPORTED};
use super::process::Settings;
use super::{Fault, Running, TIMING, TOOLS};
use crate::support::guest::Guest;
use crate::support::metadata::MetadataServer;
use crate::support::netns::{Host, PATIENCE, Process, eventually, scratch, within};
use crate::support::tpm::Swtpm;

/// Of each log, when a test fails.
const SHOWN_LINES: [(&str, usize); 4] = [("console", 24), ("agent", 40), ("etcd", 4), ("kube-apiserver", 4)];

pub struct Node {
    pub name: String,
    pub address: Ipv4Addr,
    /// The life of the certificates that it issues.
    pub certificate_life: Duration,
    /// Whether its agent is as patient as in an image, in place of [`TIMING`].
    pub usual_timing: bool,
    pub(super) agent: Mutex<Option<Process>>,
    pub(super) metadata: Option<MetadataServer>,
    pub(super) guest: Option<Guest>,
    pub host: Host,
    pub tpm: Swtpm,
    root: TempDir,
}

impl Node {
    pub(super) fn new(name: &str, address: Ipv4Addr, host: Host, tpm: Swtpm) -> Self {
        let (certificate_life, root) = (TIMING.certificate, scratch());
        let node = Self {
            name: name.into(),
            address,
            certificate_life,
            usual_timing: false,
            agent: Mutex::default(),
            metadata: None,
            guest: None,
            host,
            tpm,
            root,
        };
        fs::File::create(node.disk()).unwrap().set_len(VOLUME_OFFSET).unwrap();
        let release = format!("{}CAIRN_ETCD_VERSION=3.7.5\n", Self::components().to_os_release());
        files::write(&node.path("usr/lib/os-release"), release, files::PUBLIC).unwrap();
        fs::create_dir(node.path("logs")).unwrap();
        node
    }

    /// What every node's image says of itself.
    pub fn components() -> Components {
        Components {
            version: Release::default().kubernetes.into(),
            components: [("kubelet".into(), Digest::of("it"))].into(),
        }
    }

    pub fn endpoint(&self) -> Endpoint {
        self.address.to_string().parse().unwrap()
    }

    pub fn configuration(&self) -> PathBuf {
        self.path(if self.metadata.is_some() { USER_DATA } else { "etc/cairn/node.toml" })
    }

    pub fn kubernetes(&self) -> Paths {
        Paths::under(self.root.path())
    }

    pub fn disk(&self) -> PathBuf {
        self.path(DISK)
    }

    pub fn imported(&self) -> Vec<u8> {
        fs::read(self.path(IMPORTED)).unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    pub fn started(self) -> Self {
        self.restart_agent();
        self
    }

    /// Kills the agent alone, if it runs, and starts another.
    pub fn restart_agent(&self) {
        self.restart_agent_with(TIMING.join);
    }

    /// `join` is the time that this agent gives the nodes that it admits.
    pub fn restart_agent_with(&self, join: Duration) {
        let mut agent = self.agent.lock().unwrap();
        // It may have died in the middle of a TPM command. A guest's TPM is behind the test's own relay.
        if agent.take().map(drop).is_some() && self.guest.is_none() {
            self.tpm.release();
        }
        let (root, (tcti, firmware_log)) = (
            self.root.path().into(),
            match &self.guest {
                Some(guest) => (guest.tcti.clone(), guest.firmware_log.clone()),
                None => (self.tpm.tcti(), self.tpm.firmware_log()),
            },
        );
        let console = OpenOptions::new().create(true).append(true).open(self.path("logs/console")).unwrap();
        let (certificate, usual_timing) = (self.certificate_life, self.usual_timing);
        let mut command = Settings { root, tcti, firmware_log, join, certificate, usual_timing }.command(&self.host);
        *agent = Some(Process::start(command.stdout(console.try_clone().unwrap()).stderr(console)));
    }

    /// The ID of the agent's process.
    pub fn agent_id(&self) -> u32 {
        self.agent.lock().unwrap().as_ref().unwrap().0.id()
    }

    /// Nothing is closed, so peers see only silence.
    pub fn power_off(&self) {
        self.host.cut();
        // Stopped first, so that nothing is started again in between.
        self.signal(None, Signal::SIGSTOP);
        self.signal(None, Signal::SIGKILL);
    }

    /// Signals one program of this machine, or all of them.
    pub fn signal(&self, program: Option<&str>, signal: Signal) {
        let namespace = |id: u32| fs::read_link(format!("/proc/{id}/ns/net")).ok();
        let name = |id| fs::read_to_string(format!("/proc/{id}/comm")).unwrap_or_default();
        let own = namespace(self.host.id()).unwrap();
        let ids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        for id in ids.filter(|id| *id != self.host.id() && namespace(*id).as_ref() == Some(&own)) {
            if program.is_none_or(|program| name(id).trim_end() == program) {
                kill(Pid::from_raw(id.cast_signed()), signal).ok();
            }
        }
    }

    /// Extends a PCR behind the agent's back. The TPM serves one client at a time, so the agent is held meanwhile.
    pub fn extend_pcr(&self, pcr: u8) {
        let id = self.agent_id();
        let (agent, device) = (Pid::from_raw(id.cast_signed()), PathBuf::from(self.tpm.tcti().replace("device:", "")));
        let entries = |folder| fs::read_dir(format!("/proc/{id}/{folder}")).unwrap().map(|entry| entry.unwrap().path());
        eventually("the agent stops with its TPM closed", || {
            kill(agent, Signal::SIGCONT).unwrap();
            std::thread::sleep(Duration::from_millis(50));
            kill(agent, Signal::SIGSTOP).unwrap();
            let is_stopped =
                |task: PathBuf| fs::read_to_string(task.join("stat")).is_ok_and(|stat| stat.contains(") T "));
            eventually("the agent stops", || entries("task").all(is_stopped));
            entries("fd").all(|fd| fs::read_link(fd).ok().as_ref() != Some(&device))
        });
        self.tpm.extend(&[(pcr, b"after the join".into())]);
        kill(agent, Signal::SIGCONT).unwrap();
    }

    pub fn inject(&self, call: &str, fault: Fault) {
        files::write(&self.path(FAULTS).join(call), serde_json::to_vec(&fault).unwrap(), files::PUBLIC).unwrap();
    }

    pub fn clear(&self, call: &str) {
        fs::remove_file(self.path(FAULTS).join(call)).unwrap();
    }

    /// The calls that mount or run something, in order.
    pub fn calls(&self) -> Vec<String> {
        let calls = fs::read_to_string(self.path(CALLS)).unwrap_or_default();
        calls.lines().filter(|call| !["state_disk", "pod_logs"].contains(call)).map(Into::into).collect()
    }

    /// The times that it has set its clock to, in Unix seconds.
    pub fn clock_steps(&self) -> Vec<i64> {
        self.calls().iter().filter_map(|call| call.strip_prefix("set_clock-")?.parse().ok()).collect()
    }

    #[track_caller]
    pub fn await_call(&self, call: &str) {
        eventually(&format!("{} calls {call}", self.name), || self.calls().iter().any(|made| made == call));
    }

    /// `console`, `agent`, `etcd` or `kube-apiserver`. The agent's is a copy that lags, so see [`Self::await_log`].
    pub fn log(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path("logs").join(name)).unwrap_or_default()).into_owned()
    }

    #[track_caller]
    pub fn await_log(&self, text: &str) {
        eventually(&format!("the agent of {} logs {text:?}", self.name), || self.log("agent").contains(text));
    }

    #[track_caller]
    pub fn await_console(&self, text: &str) {
        // Several API servers may be starting at once.
        within(PATIENCE * 4, &format!("the console of {} shows {text:?}", self.name), || {
            self.log("console").contains(text)
        });
    }

    /// The node's private keys, by name.
    pub fn keys(&self) -> BTreeMap<String, String> {
        let read = |name| serde_json::from_slice::<Value>(&fs::read(self.path("run/cairn").join(name)).ok()?).ok();
        let keys = read("unlocked.json").map(|mut unlocked| unlocked["keys"].take()).or_else(|| read("keys.json"));
        serde_json::from_value(keys.unwrap()).unwrap()
    }

    /// What the node's files on the state disk are tagged with.
    pub fn tags(&self) -> cairn_host::tags::Tags {
        cairn_host::tags::Tags::new(&self.keys()["volume"].parse().unwrap())
    }

    fn key(&self) -> SigningKey {
        serde_json::from_value(self.keys()["identity"].as_str().into()).unwrap()
    }

    pub fn id(&self) -> NodeId {
        self.key().public().node_id()
    }

    pub fn ticket(&self) -> api::Ticket {
        api::Ticket::decode(fs::read(self.path("run/cairn/ticket.pb")).unwrap().as_slice()).unwrap()
    }

    /// As it was at admission.
    pub fn record(&self) -> Record {
        self.ticket().record.unwrap().try_into().unwrap()
    }

    pub fn credentials(&self) -> Credentials {
        let owner = NodeConfig::parse(&fs::read(self.configuration()).unwrap()).unwrap().owner_key;
        let api::Ticket { cluster_id, certificates, .. } = self.ticket();
        Credentials::for_node(owner, cluster_id.parse().unwrap(), self.key(), Chain::from_der(certificates)).unwrap()
    }

    /// As `wg` lists them.
    pub fn peers(&self) -> BTreeSet<WireguardKey> {
        let key = |line| WireguardKey(BASE64_STANDARD.decode(line).unwrap().try_into().unwrap());
        self.host.run(&format!("wg show {} peers", mesh::LINK)).lines().map(key).collect()
    }

    /// Asks this control plane's etcd, past the agent.
    pub fn etcdctl(&self, line: &str) -> Value {
        let mut command = self.host.command(TOOLS.path("usr/bin/etcdctl"));
        for (flag, file) in [("--cacert", "etcd/ca.crt"), ("--cert", "etcd/server.crt"), ("--key", "etcd/server.key")] {
            command.arg(flag).arg(self.kubernetes().pki(file));
        }
        command.args(["--endpoints=https://127.0.0.1:2379", "--write-out=json"]);
        command.args(["--dial-timeout=30s", "--command-timeout=30s"]);
        Running::start(command.args(line.split_whitespace()), "").finish().json()
    }

    /// The records in etcd.
    pub fn stored(&self) -> BTreeMap<NodeId, Record> {
        let found = self.etcdctl("get --prefix /cairn/v1/nodes/");
        let values = found["kvs"].as_array().unwrap().iter().map(|pair| pair["value"].as_str().unwrap());
        let records = values.map(|value| serde_json::from_slice(&BASE64_STANDARD.decode(value).unwrap()).unwrap());
        records.map(|record: Record| (record.id, record)).collect()
    }

    #[track_caller]
    pub fn await_no_holds(&self) {
        eventually("no addresses are held back", || self.etcdctl("get --prefix /cairn/v1/held/")["kvs"].is_null());
    }

    /// The names of etcd's voters, and the number of its learners.
    pub fn etcd_members(&self) -> (Vec<String>, usize) {
        let list = self.etcdctl("member list");
        let (learners, voters): (Vec<_>, Vec<_>) =
            list["members"].as_array().unwrap().iter().partition(|member| member["isLearner"] == true);
        let mut names: Vec<_> = voters.iter().map(|member| member["name"].as_str().unwrap().to_owned()).collect();
        names.sort();
        (names, learners.len())
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            return;
        }
        for (name, shown) in SHOWN_LINES {
            let log = self.log(name);
            let lines: Vec<_> = log.lines().filter(|line| !line.is_empty()).collect();
            for line in &lines[lines.len().saturating_sub(shown)..] {
                eprintln!("[{} {name}] {line:.300}", self.name);
            }
        }
    }
}
