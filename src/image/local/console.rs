//! Follows the nodes' serial consoles, to show how a boot goes and why one failed.

use std::convert::Infallible;
use std::fs;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use tokio::time::{Instant, sleep};

use super::control::{self, POLL, Request};
use super::{Cluster, Node, Progress, machine};

/// A lone emulated node needs under a minute, but many may share few cores.
const BOOT_TIME: Duration = Duration::from_secs(600);
/// Enough to hold the cause, and few enough to read.
const TAIL_LINES: usize = 15;
/// After these, a machine has power but does nothing more.
const DEAD_ENDS: [(&str, &str); 4] = [
    ("No bootable option", "its firmware found nothing to boot"),
    ("UEFI Interactive Shell", "its firmware found nothing to boot"),
    (PANIC, "its kernel panicked"),
    ("System halted", "it halted"),
];
const PANIC: &str = "Kernel panic";
/// Linux patches its code through breakpoints. On a busy host, an emulated CPU may run one that is already gone.
const STALE_BREAKPOINT: &str = "int3: 0000";
const FIRMWARE_STARTS_LOADER: &str = "BdsDxe: starting";

pub struct Watch<'a> {
    cluster: Cluster,
    boots: Vec<(Node, Boot)>,
    progress: Progress<'a>,
}

impl<'a> Watch<'a> {
    /// Call it before power-on. What the `running` nodes have printed so far is not reported.
    pub fn new(cluster: &Cluster, nodes: &[Node], running: &[Node], progress: Progress<'a>) -> Self {
        let boot = |node: &Node| match running.contains(node) {
            true => Boot::under_way(&fs::read(cluster.console(node)).unwrap_or_default()),
            false => Boot::default(),
        };
        Self { cluster: cluster.clone(), boots: nodes.iter().map(|node| (*node, boot(node))).collect(), progress }
    }

    /// Waits until each node's agent has an address.
    pub async fn until_booted(&mut self) -> Result<()> {
        let deadline = Instant::now() + BOOT_TIME;
        loop {
            self.look().await?;
            let Some((late, _)) = self.boots.iter().find(|(_, boot)| !boot.has_address) else { return Ok(()) };
            if Instant::now() > deadline {
                return Err(failure(&self.cluster, late, &format!("it has no address after {BOOT_TIME:?}")));
            }
            sleep(POLL).await;
        }
    }

    /// Returns only when a node has failed.
    pub async fn until_failure(&mut self) -> Result<Infallible> {
        loop {
            self.look().await?;
            sleep(POLL).await;
        }
    }

    async fn look(&mut self) -> Result<()> {
        // Asked first, so that the last words of a machine that has just ended are read.
        let powered = control::call(&self.cluster, Request::Status).await?;
        for (node, boot) in &mut self.boots {
            let console = fs::read(self.cluster.console(node)).unwrap_or_default();
            boot.read(&console, &|news| (self.progress)(&format!("{}: {news}", node.name())));
            if let Some(cause) = boot.dead_end.or((!powered.contains(&node.name())).then_some("its machine stopped")) {
                return Err(failure(&self.cluster, node, cause));
            }
        }
        Ok(())
    }
}

/// What one console has shown.
#[derive(Default)]
struct Boot {
    bytes_read: usize,
    loader_started: bool,
    has_address: bool,
    hit_stale_breakpoint: bool,
    dead_end: Option<&'static str>,
    last_news: String,
}

impl Boot {
    fn under_way(console: &[u8]) -> Self {
        let mut boot = Self::default();
        boot.read(console, &|_| ());
        boot
    }

    fn read(&mut self, console: &[u8], report: Progress) {
        if console.len() < self.bytes_read {
            // The log was rotated.
            self.bytes_read = 0;
        }
        let unread = console.get(self.bytes_read..).unwrap_or_default();
        for line in unread.split_inclusive(|byte| *byte == b'\n').filter(|line| line.ends_with(b"\n")) {
            self.bytes_read += line.len();
            let line = plain(&String::from_utf8_lossy(line));
            if let Some(news) = self.read_line(&line).filter(|news| *news != self.last_news) {
                report(news);
                self.last_news = news.to_owned();
            }
        }
    }

    fn read_line<'l>(&mut self, line: &'l str) -> Option<&'l str> {
        if let Some((_, news)) = line.split_once("cairn: ") {
            let address = news.rsplit_once(", address ").and_then(|(_, rest)| rest.split([' ', '/']).next());
            let is_state = !news.starts_with("error: ");
            if is_state && address.is_some_and(|address| address.parse::<IpAddr>().is_ok()) {
                // Whatever ended an earlier boot, the machine is past it.
                (self.has_address, self.dead_end) = (true, None);
            }
            return Some(news);
        }
        self.hit_stale_breakpoint |= line.contains(STALE_BREAKPOINT);
        if self.hit_stale_breakpoint && !self.has_address && line.contains(PANIC) {
            (self.hit_stale_breakpoint, self.loader_started) = (false, false);
            return Some("a fault of the emulator crashed the kernel, which reboots by itself");
        }
        if let Some((_, cause)) = DEAD_ENDS.iter().find(|(sign, _)| line.contains(sign)) {
            self.dead_end = Some(cause);
        } else if line.contains(FIRMWARE_STARTS_LOADER) {
            if self.loader_started && !self.has_address {
                self.dead_end = Some("it started over before its agent was up");
            }
            self.loader_started = true;
            return Some("the firmware starts the boot loader");
        }
        None
    }
}

fn failure(cluster: &Cluster, node: &Node, cause: &str) -> Error {
    let folder = cluster.node_folder(node);
    let logs = [cluster.console(node), folder.join(machine::TPM_LOG), folder.join(machine::QEMU_LOG)];
    let tails = logs.iter().map(|log| (log, tail(log))).filter(|(_, tail)| !tail.is_empty());
    let shown: String = tails.map(|(log, tail)| format!("\n--- the end of {}\n{tail}", log.display())).collect();
    anyhow!("{} failed: {cause}{shown}", node.name())
}

/// The state that a node's agent has last shown in this boot, or nothing.
pub fn state(cluster: &Cluster, node: &Node) -> String {
    last_state(&plain(&String::from_utf8_lossy(&fs::read(cluster.console(node)).unwrap_or_default()))).to_owned()
}

fn last_state(console: &str) -> &str {
    let this_boot = console.lines().rev().take_while(|line| !line.contains(FIRMWARE_STARTS_LOADER));
    let mut states = this_boot.filter_map(|line| Some(line.split_once("cairn: ")?.1.split_once(", address ")?.0));
    states.find(|state| !state.contains(' ')).unwrap_or_default()
}

/// The last lines of a log, or nothing if there is none.
pub fn tail(log: &Path) -> String {
    let text = plain(&String::from_utf8_lossy(&fs::read(log).unwrap_or_default()));
    let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
    lines.rchunks(TAIL_LINES).next().unwrap_or_default().join("\n")
}

/// Drops the escape sequences with which firmware draws on a terminal.
fn plain(text: &str) -> String {
    let mut pieces = text.split("\x1b[");
    let first = pieces.next().unwrap_or_default();
    let rest = pieces.map(|piece| piece.split_once(|c: char| c.is_ascii_alphabetic()).map_or("", |(_, after)| after));
    let text: String = std::iter::once(first).chain(rest).collect();
    text.replace('\r', "").trim_end().to_owned()
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    fn after(reads: &[&str]) -> (Boot, Vec<String>) {
        let (mut boot, news) = (Boot::default(), RefCell::new(Vec::new()));
        for console in reads {
            boot.read(console.as_bytes(), &|line| news.borrow_mut().push(line.to_owned()));
        }
        (boot, news.into_inner())
    }

    #[test]
    fn a_line_counts_once_and_only_when_it_is_whole() {
        let whole = "\x1b[2J\x1b[01;01Hcairn: pristine, address 192.0.2.11\r\n";
        let (boot, news) = after(&["\x1b[2J\x1b[01;01Hcairn: pristine, address 192.0.2.1", whole, whole]);
        assert!(boot.has_address);
        assert_eq!(news, ["pristine, address 192.0.2.11"]);
    }

    #[test]
    fn what_a_running_machine_has_shown_is_neither_news_nor_a_failure() {
        let (start, member) = ("BdsDxe: starting Boot1\n", "cairn: member, address 192.0.2.1\n");
        let old = format!("{start}cairn: error: no lease\n{member}[ 9.1] Kernel panic - not syncing\n{start}{member}");
        let (mut boot, news) = (Boot::under_way(old.as_bytes()), RefCell::new(Vec::new()));
        boot.read(format!("{old}cairn: warning: new\n").as_bytes(), &|line| news.borrow_mut().push(line.to_owned()));
        assert_eq!(news.into_inner(), ["warning: new"]);
        assert!(boot.has_address && boot.dead_end.is_none());
        assert!(Boot::under_way(format!("{old}[ 9.9] reboot: System halted\n").as_bytes()).dead_end.is_some());
    }

    #[test]
    fn the_state_of_an_earlier_boot_does_not_count() {
        let before = "cairn: member, address 192.0.2.1\ncairn: error: it has, address none\n";
        assert_eq!(last_state(before), "member");
        assert_eq!(last_state(&format!("{before}BdsDxe: starting Boot1\n")), "");
    }

    #[test]
    fn an_error_of_the_agent_is_shown_but_is_not_the_end() {
        let (boot, news) = after(&["cairn: starting, address none\ncairn: error: no lease\ncairn: error: no lease\n"]);
        assert!(!boot.has_address && boot.dead_end.is_none());
        assert_eq!(news, ["starting, address none", "error: no lease"]);
    }

    #[test]
    fn a_halt_a_boot_loop_or_a_panic_that_is_not_the_emulators_is_the_end() {
        let (start, panic) = ("BdsDxe: starting Boot1\n", "[ 3.1] Kernel panic - not syncing: Fatal exception\n");
        let crashed = format!("{start}[ 3.0] Oops: int3: 0000 [#1] PREEMPT SMP NOPTI\n{panic}{start}");
        for (console, dead_end) in [
            ("[ 3.1] reboot: System halted\n".into(), Some("it halted")),
            (format!("{start}{start}"), Some("it started over before its agent was up")),
            (format!("{start}cairn: member, address 192.0.2.1\n{start}"), None),
            (format!("{start}{panic}"), Some("its kernel panicked")),
            (format!("{crashed}{panic}"), Some("its kernel panicked")),
            (crashed, None),
        ] {
            assert_eq!(after(&[&console]).0.dead_end, dead_end, "{console}");
        }
    }
}
