//! Changes that break a node, with a program as the kubelet and the real nftables.

use std::fs;

use cairn_os::files;
use serde_json::{Value, json};

use crate::support::cluster::{Lab, Node};
use crate::support::netns::eventually;

/// It notes its arguments, and ends on those that the node lists as fatal.
const KUBELET: &str = r#"#!/bin/sh
cd "$(dirname "$0")/.."
echo "$*" > run/kubelet-arguments
if [ $# != 0 ] && grep -qxF -e "$1" fatal; then echo "cannot use $1" >&2; exit 1; fi
: > run/kubelet-up
exec sleep 3600
"#;

pub struct Cluster {
    pub first: Node,
    pub worker: Node,
    pub lab: Lab,
    /// `cluster.toml` as it was made.
    plain: String,
}

#[test]
fn a_kubelet_that_dies_stops_the_change_at_one_node() {
    let cluster @ Cluster { lab, first, worker, .. } = &Cluster::new();
    cluster.write("[settings.kubelet_args]\nmax-pods = '51'");
    let ran = lab.cairn("apply");
    ran.assert_failed(1, "worker: kubelet keeps ending (exit status: 1): cannot use --max-pods=51");
    let result: Value = serde_json::from_str(&ran.stdout).unwrap();
    assert_eq!([&result["went_back"], &result["waiting"]], [&json!(true), &json!([])]);
    assert_eq!(arguments(worker), "");
    assert!(!first.calls().contains(&"restart_kubelet".into()), "the control plane tried it too");
}

/// The worker passes this one, and the control plane does not.
#[test]
fn the_cluster_goes_back_without_the_command() {
    let cluster @ Cluster { lab, first, worker, .. } = &Cluster::new();
    cluster.write("[settings.kubelet_args]\nmax-pods = '52'");
    let command = lab.start("apply");
    eventually("the worker tries it", || arguments(worker) == "--max-pods=52");
    drop(command);
    eventually("the control plane tries it", || arguments(first) == "--max-pods=52");
    eventually("both are back", || arguments(first).is_empty() && arguments(worker).is_empty());
    assert_eq!(lab.cairn("apply --dry-run").json()["changed"], true);
}

#[test]
fn a_refused_sysctl_or_firewall_fails_the_change() {
    let cluster @ Cluster { lab, first, worker, .. } = &Cluster::new();
    let sysctl = "run/sysctl-vm.max_map_count";
    fs::create_dir(worker.path(sysctl)).unwrap();
    cluster.write("[settings.sysctls]\n'vm.max_map_count' = '262144'");
    lab.cairn("apply").assert_failed(1, "worker: cannot set the sysctl vm.max_map_count");
    assert!(!first.path(sysctl).exists());

    // Only the worker's own mount namespace has this.
    worker.host.run("mount --bind /bin/false /usr/sbin/nft");
    cluster.write("[traffic]\nhost_network_ports = [444]");
    let ran = lab.cairn("apply");
    worker.host.run("umount --lazy /usr/sbin/nft");
    ran.assert_failed(1, "worker: the firewall keeps its open ports");

    lab.cairn("apply").json();
    for node in [first, worker] {
        assert!(node.host.run("nft list chain inet cairn declared").contains("444"), "{}", node.name);
    }
}

#[test]
fn a_node_that_is_cut_off_goes_back_by_itself() {
    let cluster @ Cluster { lab, worker, .. } = &Cluster::new();
    cluster.write("[settings.kubelet_args]\nmax-pods = '53'");
    let command = lab.start("apply");
    eventually("the worker tries it", || arguments(worker) == "--max-pods=53");
    worker.host.cut();
    eventually("the worker goes back", || arguments(worker).is_empty());
    worker.host.restore();
    command.finish().assert_failed(1, "worker fell silent");
    lab.await_healthy(worker, true);
}

#[test]
fn a_manifest_that_is_refused_is_no_success() {
    let cluster = &Cluster::new();
    let lab = &cluster.lab;
    fs::write(lab.path("bad.yaml"), "{ apiVersion: v1, kind: Unicorn, metadata: { name: white } }").unwrap();
    cluster.write("[settings]\nmanifests = ['bad.yaml']");
    eventually("the command names the manifest", || {
        let ran = lab.cairn("apply --timeout 1");
        assert_eq!(ran.status, Some(1), "{ran:#?}");
        ran.stderr.contains("error: the manifests are not all applied: Unicorn white")
    });
}

impl Cluster {
    pub fn new() -> Self {
        let lab = Lab::with("--unlock tpm");
        let plain = fs::read_to_string(lab.path("cluster.toml")).unwrap();
        let [first, worker] =
            [("first", "--max-pods=51\n--max-pods=52"), ("worker", "--max-pods=51")].map(|(name, fatal)| {
                let node = lab.pristine(name);
                files::write(&node.path("bin/kubelet"), KUBELET, 0o755).unwrap();
                fs::write(node.path("fatal"), fatal).unwrap();
                node
            });
        lab.cairn(&format!("init {}", first.address)).json();
        lab.cairn(&format!("node add {}", worker.address)).json();
        eventually("the worker is healthy", || lab.listed("nodes", "worker")["healthy"] == true);
        Self { first, worker, lab, plain }
    }

    fn write(&self, table: &str) {
        fs::write(self.lab.path("cluster.toml"), format!("{}\n{table}\n", self.plain)).unwrap();
    }
}

/// Of the kubelet's last start.
fn arguments(node: &Node) -> String {
    fs::read_to_string(node.path("run/kubelet-arguments")).unwrap().trim().into()
}
