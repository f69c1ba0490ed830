//! `cairn logs`, `cairn status NODE`, `cairn support` and the metrics.

mod logs;
mod report;
mod support;

use std::fs::{self, OpenOptions};
use std::io::Write;

use cairn_os::files;
use serde_json::Value;

use crate::support::cluster::{Lab, Node, Pool};
use crate::support::netns::eventually;

const BAD_GATE: &str = "unrecognized feature gate: NoSuchGate";
/// Stands in for the worker's kubelet, under the real supervisor. It says whatever is added to `run/said`.
const KUBELET: &str = r#"#!/bin/sh
cd "$(dirname "$0")/.."
if [ -e broken ]; then echo 'reading the configuration'; cat broken >&2; exit 1; fi
: > run/said
: > run/kubelet-up
exec tail -n +1 -f run/said
"#;

struct Cluster {
    first: Node,
    worker: Node,
    lab: Lab,
}

static CLUSTERS: Pool<Cluster> = Pool::new(Cluster::new);

#[test]
fn status_and_logs_show_why_a_kubelet_does_not_start() {
    let cluster @ Cluster { lab, worker, .. } = &Cluster::before_the_join();
    let (add, status) = (format!("node add {}", worker.address), format!("status {}", worker.address));
    assert_eq!(lab.cairn(&status).json()["state"], "pristine");
    lab.cairn(&format!("logs {} --previous", worker.address)).assert_failed(1, "which is not open");

    fs::write(worker.path("broken"), format!("{BAD_GATE}\n")).unwrap();
    lab.cairn(&add).assert_failed(1, BAD_GATE);
    eventually("the kubelet is restarted", || kubelet(&lab.cairn(&status).json())["restarts"].as_u64() > Some(0));
    let report = lab.cairn(&status).json();
    assert!(report["state"] == "joining" && report["step"] == "starting the kubelet", "{report:#}");
    assert!(
        kubelet(&report)["last_exit"] == "exit status: 1" && kubelet(&report)["last_words"] == BAD_GATE,
        "{report:#}"
    );
    let plain = lab.start_plain(&status).finish();
    assert!(plain.text().lines().any(|line| line.starts_with("kubelet") && line.ends_with(BAD_GATE)), "{plain:#?}");
    let said = cluster.log(&worker.address.to_string(), "kubelet", "");
    assert!(said.contains(&format!("reading the configuration\n{BAD_GATE}\n")), "{said}");

    // The host reads the console.
    let console = worker.log("console");
    assert!(console.contains("kubelet ended") && !console.contains(BAD_GATE), "{console}");

    fs::remove_file(worker.path("broken")).unwrap();
    worker.await_console("cairn: member");
    lab.cairn(&add).json();
}

fn kubelet(report: &Value) -> &Value {
    named(&report["services"], "kubelet")
}

#[track_caller]
fn named<'a>(rows: &'a Value, name: &str) -> &'a Value {
    let found = rows.as_array().unwrap().iter().find(|row| row["name"] == name);
    found.unwrap_or_else(|| panic!("no {name} in {rows:#}"))
}

impl Cluster {
    fn new() -> Self {
        let cluster = Self::before_the_join();
        cluster.lab.cairn(&format!("node add {}", cluster.worker.address)).json();
        cluster
    }

    fn before_the_join() -> Self {
        let lab = Lab::new();
        let (first, worker) = (lab.founder("first"), lab.pristine("worker"));
        files::write(&worker.path("bin/kubelet"), KUBELET, 0o755).unwrap();
        Self { first, worker, lab }
    }

    /// Waits until a log of the worker's first boot has this text on the disk.
    #[track_caller]
    fn await_saved(&self, name: &str, text: &str) {
        eventually(&format!("{name} has {text:?} on the disk"), || {
            let boots = fs::read_dir(self.worker.path("var/lib/cairn/logs")).into_iter().flatten().flatten();
            boots.filter_map(|boot| fs::read_to_string(boot.path().join(name)).ok()).any(|saved| saved.contains(text))
        });
    }

    #[track_caller]
    fn log(&self, node: &str, service: &str, options: &str) -> String {
        let result = self.lab.cairn(&format!("logs {node} {service} {options}")).json();
        result["logs"][service].as_str().unwrap_or_else(|| panic!("no {service} in {result:#}")).to_owned()
    }

    /// Has the worker's kubelet say these lines, and waits until the agent has the last, which must be new and text.
    #[track_caller]
    fn say(&self, lines: impl AsRef<[u8]>) {
        let mut said = OpenOptions::new().append(true).open(self.worker.path("run/said")).unwrap();
        said.write_all(&[lines.as_ref(), b"\n".as_slice()].concat()).unwrap();
        let last = format!("{}\n", String::from_utf8_lossy(lines.as_ref()).lines().next_back().unwrap());
        eventually(&format!("the kubelet says {last:?}"), || self.log("worker", "kubelet", "--tail 1") == last);
    }

    /// As containerd would on the worker. `run` is `NAMESPACE_POD_UID/CONTAINER/NUMBER`.
    fn write_pod_log(&self, run: &str, text: &str) {
        files::write(&self.worker.path(&format!("var/log/pods/{run}.log")), text, files::PUBLIC).unwrap();
    }
}
