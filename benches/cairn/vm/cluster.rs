//! One boot of a cluster gives its time to Ready, a worker's memory, one more worker's time, and pods' throughput.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use cairn_image::local::{Node, Options};
use serde_json::{Value, json};

use super::baseline::{self, nodes};
use super::kubernetes::{self, UP_TIME};
use super::machines::{Machines, accelerator, seconds};
use super::probe::Probe;
use crate::lab::{Lab, Running, image};
use crate::report::Report;

/// Lets a cluster whose pods are Ready finish what starting them set off.
const REST: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
enum Side<'a> {
    Cairn,
    /// With its disk image.
    Baseline(&'a Path),
}

#[derive(Default)]
struct Figures {
    cluster: Vec<f64>,
    join: Vec<f64>,
    memory: Vec<f64>,
    throughput: Vec<f64>,
    /// The timelines, versions and restarts of each run.
    runs: Vec<Value>,
}

pub fn measure(report: &mut Report) {
    let disk = baseline::image::ensure();
    let (mut ours, mut theirs, mut failed) = (Figures::default(), Figures::default(), false);
    for _ in 0..crate::runs(3) {
        // Boots are dear, so the figures from before a failure are kept, and the other side still has its turn.
        for (side, figures) in [(Side::Baseline(&disk), &mut theirs), (Side::Cairn, &mut ours)] {
            failed |= catch_unwind(AssertUnwindSafe(|| side.run(figures))).is_err();
        }
        if failed {
            break;
        }
    }

    for (key, ours, theirs) in [
        ("cluster_ratio", &ours.cluster, &theirs.cluster),
        ("join_ratio", &ours.join, &theirs.join),
        ("pod_throughput_ratio", &ours.throughput, &theirs.throughput),
    ] {
        eprintln!("{key}: {ours:.1?} against {theirs:.1?}");
        if !ours.is_empty() && !theirs.is_empty() {
            report.ratio(key, ours, theirs);
        }
    }
    if !ours.memory.is_empty() {
        report.samples("worker_pss_mib", &ours.memory);
    }
    let runs = json!({ "cairn": ours.runs, "baseline": theirs.runs, "baseline_tuned": nodes::is_tuned() });
    report.detail("cluster_runs", runs);
    report.detail("accelerator", serde_json::to_value(accelerator()).unwrap());
    assert!(!failed, "a cluster failed, for the cause that is shown above");
    for part in ["kubelet", "runtime"] {
        assert_eq!(ours.runs[0]["versions"][part], theirs.runs[0]["versions"][part], "the baseline's {part} differs");
    }
}

impl Side<'_> {
    fn run(self, figures: &mut Figures) {
        let lab = Lab::new();
        match self {
            Self::Cairn => drop(lab.prepare(Options { image: Some(image()), ..Options::default() })),
            Self::Baseline(disk) => nodes::prepare(&lab, disk),
        }
        let mut machines = Machines::of(&lab);
        figures.runs.push(json!({}));
        let details = figures.runs.last_mut().unwrap();

        let first_two = lab.cluster().plan.nodes[..2].to_vec();
        let (time, timeline) = self.bring_up(&lab, &mut machines, &first_two);
        figures.cluster.push(time);
        details["cluster_timeline"] = timeline;
        details["versions"] = kubernetes::versions(&lab, &first_two[1]);

        // The baseline gets the pod now too, so that both are in the same state for the next worker.
        let server = self.probe(&lab, first_two[1]);
        details["restarts"] = kubernetes::settle(&lab, &machines, 2);
        thread::sleep(REST);
        if let Self::Cairn = self {
            let [init, agent] = server.memory();
            figures.memory.push(init + agent);
            details["worker_pss_mib"] = json!({ "pid_1": init, "agent": agent });
            lab.prepare(Options { workers: Some(2), ..Options::default() });
        }

        let one_more = lab.cluster().plan.nodes[2];
        let (time, timeline) = self.bring_up(&lab, &mut machines, &[one_more]);
        figures.join.push(time);
        details["join_timeline"] = timeline;

        let client = self.probe(&lab, one_more);
        details["restarts"] = kubernetes::settle(&lab, &machines, 3);
        if let Self::Baseline(_) = self {
            client.link_by_hand(&server);
        }
        thread::sleep(REST);
        figures.throughput.push(client.throughput_from(&server));
    }

    /// The seconds from the nodes' power-on until all are Ready, and their timeline.
    fn bring_up(self, lab: &Lab, machines: &mut Machines, new: &[Node]) -> (f64, Value) {
        let started = machines.power_on(new);
        let ready = match self {
            Self::Cairn => admit(lab, machines, new),
            Self::Baseline(_) => {
                nodes::fetch_kubeconfig(lab, machines);
                kubernetes::until_ready(lab, machines, new, || ())
            }
        };
        eprintln!("{:7.1} s  Ready", seconds(started, ready));
        (seconds(started, ready), machines.timeline(new, started, (ready, "all are Ready")))
    }

    fn probe(self, lab: &Lab, node: Node) -> Probe<'_> {
        match self {
            Self::Cairn => Probe::on_cairn(lab, node),
            Self::Baseline(_) => Probe::on_baseline(lab, node),
        }
    }
}

/// `cairn local up` finds the machines running, and does the rest as it would for a user.
fn admit(lab: &Lab, machines: &Machines, new: &[Node]) -> Instant {
    let mut up = Some(Running::start(&mut lab.cairn(&["local", "up"])));
    let ready = kubernetes::until_ready(lab, machines, new, || {
        if let Some(ended) = up.take_if(|up| up.child.try_wait().unwrap().is_some()) {
            ended.finish(UP_TIME).text();
        }
    });
    if let Some(up) = up {
        up.finish(UP_TIME).text();
    }
    ready
}
