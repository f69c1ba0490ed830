//! One control plane and one worker go to the next Kubernetes, and the worker through upgrades that fail.
//!
//! `$CAIRN_STAGES` may name some of the stages, with commas between them, for a cluster that was kept.

mod failures;
pub mod images;
pub mod workload;

use std::ffi::OsStr;
use std::time::{Duration, Instant};

use cairn_image::go::Release;
use cairn_image::local::{Cluster, Node};
use cairn_image::measure;

use super::cluster::{TwoNodes, UP_TIME};
use super::lab::{Finished, Lab, Running, eventually, image, read_text, run};
use super::stages::{Stage, chosen, run_all, tell};

/// For two nodes, each of which is drained, written and booted.
const UPGRADE_TIME: Duration = Duration::from_secs(60 * 60);

const STAGES: [Stage; 5] = [
    ("workload", &workload::deploy),
    ("upgrade", &both_nodes_go_to_the_next_kubernetes),
    ("power-cut", &failures::a_power_cut_while_the_slot_is_written_is_harmless),
    ("unbootable", &failures::an_image_that_cannot_boot_is_left),
    ("unattested", &failures::an_image_that_fails_attestation_is_left),
];

#[test]
#[ignore = "boots two VMs, and then one or the other seven times"]
fn a_cluster_is_upgraded_and_outlives_upgrades_that_fail() {
    let began = Instant::now();
    let stages = chosen(&STAGES);
    let nodes = up();
    tell(&format!("up: ok in {:.0?}", began.elapsed()));
    run_all(&nodes, &stages, |nodes| nodes.lab.print_consoles());
}

fn up() -> TwoNodes {
    let lab = Lab::new_or_kept();
    let is_new = Cluster::open(&lab.workspace).is_err();
    let mut command = lab.cairn(&["local", "up"]);
    if is_new {
        command.arg("--image").arg(images::old());
    }
    Running::start(&mut command).finish(UP_TIME).text();
    let [control_plane, worker] = lab.cluster().plan.nodes[..] else { panic!("not two nodes") };
    let nodes = TwoNodes { lab, control_plane, worker };
    if is_new {
        assert_eq!(
            nodes.get(&["node", &worker.name()])["status"]["nodeInfo"]["kubeletVersion"],
            images::old_release().kubernetes
        );
    }
    nodes
}

fn both_nodes_go_to_the_next_kubernetes(nodes: &TwoNodes) {
    let TwoNodes { lab, control_plane, worker } = nodes;
    let (before, components) = (console(nodes, control_plane), measure::measure(&image()).unwrap().kubernetes.unwrap());
    upgrade(nodes, &[image().as_os_str()]).text();
    let said = console_since(nodes, control_plane, &before);
    assert!(!said.contains("cairn: locked"), "the seal did not open in the new slot:\n{said}");

    for node in [control_plane, worker] {
        let found = nodes.get(&["node", &node.name()]);
        assert_eq!(found["status"]["nodeInfo"]["kubeletVersion"], Release::default().kubernetes);
        let annotation = &found["metadata"]["annotations"]["cairn.io/kubernetes-components"];
        assert_eq!(*annotation, components.reference().to_string());
        assert!(found["spec"]["unschedulable"].is_null(), "{found}");
    }
    let server = eventually(|| run(&mut nodes.kubectl(&["get", "--raw=/version"])).result());
    assert!(server.contains(Release::default().kubernetes), "{server}");
    let kubeadm = nodes.get(&["--namespace=kube-system", "configmap", "kubeadm-config"])["data"].to_string();
    assert!(kubeadm.contains(&format!("kubernetesVersion: {}", Release::default().kubernetes)), "{kubeadm}");
    assert_eq!(run(&mut lab.cairn(&["apply", "--dry-run"])).json()["changed"], false);
    workload::assert_kept(nodes);

    // The old slots are of another minor version.
    run(&mut lab.cairn(&["upgrade", "--rollback", "--dry-run"])).assert_fails(2, "within one minor version");
}

fn start_upgrade(nodes: &TwoNodes, arguments: &[&OsStr]) -> Running {
    Running::start(nodes.lab.cairn(&["upgrade", "--wait=1500", "--drain-timeout=600"]).args(arguments))
}

/// Its progress has the time of each step.
pub fn upgrade(nodes: &TwoNodes, arguments: &[&OsStr]) -> Finished {
    let finished = start_upgrade(nodes, arguments).finish(UPGRADE_TIME);
    tell(finished.stderr.trim_end());
    finished
}

fn console(nodes: &TwoNodes, node: &Node) -> String {
    read_text(&nodes.lab.cluster().console(node))
}

fn console_since(nodes: &TwoNodes, node: &Node, before: &str) -> String {
    let now = console(nodes, node);
    now.strip_prefix(before).unwrap_or(&now).to_owned()
}
