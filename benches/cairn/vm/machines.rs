//! Powers a local cluster's machines on, whatever they boot, and follows their consoles.

use std::collections::BTreeMap;
use std::thread;
use std::time::{Duration, Instant};

use cairn::block_on;
use cairn_image::local::control::{self, Request, Tether};
use cairn_image::local::{Accelerator, Cairn, Cluster, Node};
use cairn_model::text::printable;
use serde_json::{Value, json};

use super::follower::{Follower, POLL};
use crate::lab::{Lab, read_text};

/// Several times what an emulated node takes to reach its first step.
pub const BOOT_TIME: Duration = Duration::from_secs(10 * 60);
const CHECK_EVERY: Duration = Duration::from_secs(2);
/// Enough for all that the baseline says about a failure.
const FAILURE_LINES: usize = 300;
const DEAD_ENDS: [&str; 7] = [
    "baseline: failed",
    "No bootable option",
    "UEFI Interactive Shell",
    "Kernel panic",
    "System halted",
    "emergency mode",
    "root account is locked",
];
/// A step's line goes on from one of these: the firmware's, the agent's, the baseline's, and kubeadm's phases.
const STEPS: [&str; 12] = [
    "BdsDxe: starting",
    "cairn: ",
    "baseline: ",
    "[preflight] Running",
    "[preflight] Reading configuration",
    "[certs] Using",
    "[kubelet-start] Starting",
    "[kubelet-check] The kubelet is healthy",
    "[control-plane-check] kube-",
    "[upload-config] Storing",
    "[bootstrap-token] Creating",
    "[addons] Applied",
];

pub struct Machines {
    cluster: Cluster,
    consoles: BTreeMap<String, Follower>,
}

impl Machines {
    pub fn of(lab: &Lab) -> Self {
        Self { cluster: lab.cluster(), consoles: BTreeMap::new() }
    }

    /// Returns the moment of power-on. The nodes must never have run.
    pub fn power_on(&mut self, nodes: &[Node]) -> Instant {
        let (cluster, accelerator) = (&self.cluster, accelerator());
        // Or the images that were just copied would be written out while the clock runs.
        nix::unistd::sync();
        let started = block_on(async {
            let tether = Tether::start(&Cairn(env!("CARGO_BIN_EXE_cairn").into()), cluster).await?;
            let started = Instant::now();
            for node in nodes {
                control::call(cluster, Request::PowerOn(*node, accelerator)).await?;
            }
            tether.settle(cluster, Ok(())).await.map(|()| started)
        });
        let started = started.unwrap();
        for node in nodes {
            let name = node.name();
            let console = Follower::start(&cluster.console(node), move |line| {
                if let Some(step) = step(&line.text) {
                    eprintln!("{:7.1} s  {name}: {step}", seconds(started, line.at));
                }
            });
            self.consoles.insert(node.name(), console);
        }
        started
    }

    /// Tries until `attempt` has a result. Fails as soon as a machine does.
    #[track_caller]
    pub fn wait<T>(&self, what: &str, limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> T {
        let (deadline, mut checked) = (Instant::now() + limit, Instant::now());
        loop {
            if let Some(result) = attempt() {
                return result;
            }
            if checked.elapsed() > CHECK_EVERY {
                self.check();
                checked = Instant::now();
            }
            assert!(Instant::now() < deadline, "still waiting for {what} after {limit:?}");
            thread::sleep(POLL);
        }
    }

    /// When the node's console first showed `text`.
    #[track_caller]
    pub fn until_it_says(&self, node: &Node, text: &str, limit: Duration) -> Instant {
        let console = &self.consoles[&node.name()];
        self.wait(&format!("{} to say {text:?}", node.name()), limit, || console.first(text))
    }

    /// Each node's steps from `started` to the `last`, with when they began and how long they took.
    pub fn timeline(&self, nodes: &[Node], started: Instant, last: (Instant, &str)) -> Value {
        let rounded = |from: Instant, to: Instant| (seconds(from, to) * 100.0).round() / 100.0;
        let of = |node: &Node| {
            let mut steps = vec![(started, "power-on".to_owned())];
            let lines = self.consoles[&node.name()].after(0).into_iter().filter(|line| line.at < last.0);
            steps.extend(lines.filter_map(|line| Some((line.at, step(&line.text)?))));
            steps.push((last.0, last.1.to_owned()));
            let ends = steps.iter().skip(1).map(|(at, _)| *at).chain([last.0]);
            let rows = steps.iter().zip(ends).map(
                |((at, step), end)| json!({ "at": rounded(started, *at), "took": rounded(*at, end), "step": step }),
            );
            (node.name(), rows.collect::<Value>())
        };
        Value::Object(nodes.iter().map(of).collect())
    }

    pub fn check(&self) {
        let powered = block_on(control::call(&self.cluster, Request::Status)).unwrap();
        for (name, console) in &self.consoles {
            let dead_end = DEAD_ENDS.into_iter().find(|sign| console.first(sign).is_some());
            if let Some(cause) = dead_end.or((!powered.contains(name)).then_some("its machine stopped")) {
                let lines: Vec<String> = console.after(0).into_iter().map(|line| line.text).collect();
                let tail = printable(&lines.rchunks(FAILURE_LINES).next().unwrap_or_default().join("\n"));
                let qemu = read_text(&self.cluster.folder().join(name).join("qemu.log"));
                panic!("{name}: {cause}\n{tail}\n{qemu}");
            }
        }
    }
}

pub fn accelerator() -> Accelerator {
    Accelerator::choose(&super::tools(), &|step| eprintln!("{step}")).unwrap()
}

pub fn seconds(from: Instant, to: Instant) -> f64 {
    to.saturating_duration_since(from).as_secs_f64()
}

fn step(line: &str) -> Option<String> {
    STEPS.iter().find_map(|sign| line.find(sign)).map(|start| printable(&line[start..]))
}
