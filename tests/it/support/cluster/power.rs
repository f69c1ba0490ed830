//! Machines that lose power, come back, move and are copied.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::Value;

use super::machine::{CALLS, DISK, VOLUMES};
use super::{Lab, Node, Ran, Running, crashes};
use crate::support::tpm::Boot;

/// For a command whose node dies some seventy times.
const CRASHES_LIMIT: Duration = Duration::from_secs(900);

impl Lab {
    /// Boots a machine that is off. It keeps its disk and its TPM's storage, and its calls and console start anew.
    pub fn power_on(&self, node: &Node) {
        self.power_on_with(node, &self.image.boot());
    }

    pub fn power_on_with(&self, node: &Node, boot: &Boot) {
        *node.agent.lock().unwrap() = None;
        for memory in ["run", "etc/kubernetes", "etc/cni", "var"] {
            fs::remove_dir_all(node.path(memory)).ok();
        }
        for record in [CALLS, "logs/console"] {
            fs::remove_file(node.path(record)).ok();
        }
        for line in ["nft flush ruleset", "ip address flush dev eth0", "rm -rf /run/wireguard"] {
            node.host.run(line);
        }
        node.tpm.power_cycle(boot);
        node.guest.iter().for_each(|guest| guest.power_cycle());
        node.host.restore();
        node.restart_agent();
    }

    pub fn power_cycle(&self, node: &Node) {
        node.power_off();
        self.power_on(node);
    }

    /// For a machine that is off. The address is part of its configuration, so its seal no longer opens.
    pub fn move_to(&self, node: &mut Node, address: Ipv4Addr) {
        node.address = address;
        self.configure(node, "");
    }

    /// Runs a command that reboots a node, and does PID 1's part.
    pub fn rebooting(&self, node: &Node, line: &str) -> Value {
        let client = self.start(line);
        node.await_console("the agent asks for Reboot");
        self.power_cycle(node);
        client.finish().json()
    }

    /// Runs a command while the node's agent dies at every point that it comes to. Returns those points too.
    pub fn crashing(&self, node: &Node, line: &str, revive: impl Fn()) -> (Ran, Vec<String>) {
        fs::write(node.path(crashes::POINTS), "").unwrap();
        node.restart_agent();
        let (mut client, deadline) = (self.start(line), Instant::now() + CRASHES_LIMIT);
        let points = || fs::read_to_string(node.path(crashes::POINTS)).unwrap();
        let is_dead = || node.agent.lock().unwrap().as_mut().unwrap().0.try_wait().unwrap().is_some();
        while !client.has_ended() {
            assert!(Instant::now() < deadline, "`{line}` does not end:\n{}\n{}", client.stderr(), points());
            if is_dead() {
                assert!(!node.log("console").contains("panicked"), "{}", points());
                revive();
            }
            sleep(Duration::from_millis(20));
        }
        let points = points().lines().map(Into::into).collect();
        fs::remove_file(node.path(crashes::POINTS)).unwrap();
        sleep(Duration::from_millis(100));
        if is_dead() {
            revive();
        }
        (client.finish(), points)
    }
}

impl Node {
    pub fn copy_disk_from(&self, other: &Node) {
        let mut copy = Command::new("cp");
        copy.arg("-a").args([DISK, VOLUMES].map(|name| other.path(name))).arg(self.path(""));
        Running::start(&mut copy, "").finish().text();
    }
}
