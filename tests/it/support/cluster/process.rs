//! A node's process: the test binary, run again to be one agent.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;
use std::{env, thread};

use cairn_registry::Timing;
use cairnd::{self as agent, Environment, Logs};
use serde::{Deserialize, Serialize};
use tracing_subscriber::prelude::*;
use wireguard_control::Backend;

use super::crashes;
use super::machine::Double;
use crate::support::guest::{Files, Kernel};
use crate::support::metadata;
use crate::support::netns::Host;

/// Quick, yet with room for a loaded machine.
pub const TIMING: Timing = Timing {
    heartbeat: Duration::from_secs(1),
    silence: Duration::from_secs(8),
    lease: Duration::from_secs(5),
    round: Duration::from_millis(500),
    etcd: Duration::from_secs(4),
    join: Duration::from_secs(600),
    certificate: Duration::from_secs(86_400),
};
/// Where the test plays the kernel of a confidential guest.
pub const KERNEL_SOCKET: &str = "kernel.sock";
const VARIABLE: &str = "CAIRN_TEST_NODE";

#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub root: PathBuf,
    pub tcti: String,
    pub firmware_log: PathBuf,
    pub join: Duration,
    pub certificate: Duration,
    pub usual_timing: bool,
}

impl Settings {
    pub fn command(&self, host: &Host) -> Command {
        let mut command = host.command(env::current_exe().unwrap());
        command.args([
            "--exact",
            "support::cluster::process::be_a_node",
            "--ignored",
            "--nocapture",
            "--test-threads=1",
        ]);
        command.env(VARIABLE, serde_json::to_string(self).unwrap());
        command
    }
}

#[test]
#[ignore = "not a test: the entry point of a node's process"]
fn be_a_node() {
    run_if_node();
}

/// Returns only in a process that was not started as a node. A binary without libtest calls it first.
pub fn run_if_node() {
    let Ok(settings) = env::var(VARIABLE) else { return };
    let Settings { root, tcti, firmware_log, join, certificate, usual_timing } =
        serde_json::from_str(&settings).unwrap();
    let link = |process| fs::read_link(format!("/proc/{process}/ns/net")).unwrap();
    let parent = std::os::unix::process::parent_id().to_string();
    assert_ne!(link("self"), link(&parent), "an agent takes over the network, so it needs one of its own");

    let logs = Logs::default();
    tracing_subscriber::registry().with(logs.layer()).with(crashes::arm(&root)).init();
    let (copied, file) = (logs.clone(), root.join("logs/agent"));
    thread::spawn(move || copy_log(&copied, &file));
    let machine = Arc::new(Double::new(&root, certificate, logs.clone()));
    let pace = if usual_timing { Timing::default() } else { TIMING };
    let timing = Timing { join, certificate, ..pace };
    let socket = root.join(KERNEL_SOCKET);
    let kernel = Arc::new(if socket.exists() { Files::Behind(socket) } else { Files::Here(Kernel::default()) });
    let services = metadata::services(metadata::NODE_PORT);
    let environment = Environment {
        root,
        tcti,
        firmware_log,
        kernel,
        wireguard: Backend::Userspace,
        init: agent::Init::Own,
        services,
        timing,
    };
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    let exit = runtime.block_on(agent::run(environment, machine, logs)).unwrap();
    println!("the agent asks for {exit:?}");
    std::process::exit(0)
}

/// The log is in memory, and a test wants it even from an agent that it killed.
fn copy_log(logs: &Logs, path: &Path) {
    let mut file = OpenOptions::new().create(true).append(true).open(path).unwrap();
    let mut copied = 0;
    loop {
        let text = logs.read("agent", 0);
        file.write_all(text.as_bytes().get(copied..).unwrap_or_default()).unwrap();
        copied = text.len();
        thread::sleep(Duration::from_millis(200));
    }
}
