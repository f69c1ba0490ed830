//! A cluster with a `[settings]` table, from Init through one change.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_os::files;
use prost::Message;
use serde_json::{Value, json};

use crate::settings::{LOGIN, PASSWORD, certificate};
use crate::support::cluster::{Lab, Node, Pool};
use crate::support::netns::eventually;

/// The issuer is the owner's machine, where nothing listens. An API server starts without it.
const KEPT: &str = "
[settings.api_server_args]
enable-admission-plugins = 'AlwaysPullImages'
feature-gates = 'ImageVolume=true'
oidc-issuer-url = 'https://192.0.2.250'
oidc-client-id = 'kubernetes'
oidc-ca-file = 'ca.pem'

[settings.kubelet_args]
max-pods = '50'

[settings.registries.'registry.test']
";

const AT_FIRST: &str = "
[settings]
dns = ['192.0.2.250']
manifests = ['good.yaml', 'bad.yaml']
sysctls = { 'vm.max_map_count' = '262144' }
node_groups = [{ nodes = ['gpu-*'], labels = { pool = 'gpu' }, taints = ['gpu=yes:NoSchedule'] }]
";

/// Each comes before what it needs.
const GOOD: &str = "
apiVersion: example.test/v1
kind: Goose
metadata: { name: grey, namespace: farm }
---
apiVersion: v1
kind: Secret
metadata: { name: word, namespace: farm }
stringData: { word: swordfish }
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: { name: geese.example.test }
spec:
  group: example.test
  scope: Namespaced
  names: { kind: Goose, plural: geese }
  versions:
  - { name: v1, served: true, storage: true, schema: { openAPIV3Schema: { type: object } } }
---
apiVersion: v1
kind: Namespace
metadata: { name: farm }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleList
items:
- metadata: { name: 'oidc#farm hands?' }
";
const BAD: &str = "{ apiVersion: v1, kind: Unicorn, metadata: { name: white } }";
/// It takes no argument.
const KUBELET: &str = r#"#!/bin/sh
cd "$(dirname "$0")/.."
if [ $# != 0 ]; then echo "cannot use $1" >&2; exit 1; fi
: > run/kubelet-up
exec sleep 600
"#;

struct Cluster {
    first: Node,
    worker: Node,
    lab: Lab,
    /// `cluster.toml` as it was made.
    plain: String,
}

static CLUSTERS: Pool<Cluster> = Pool::new(cluster_with_settings);

fn cluster_with_settings() -> Cluster {
    let lab = Lab::new();
    let plain = fs::read_to_string(lab.path("cluster.toml")).unwrap();
    let (table, ca) = (format!("{plain}{AT_FIRST}{KEPT}{LOGIN}"), certificate());
    let files = [
        ("cluster.toml", table.as_str()),
        ("ca.pem", ca.as_str()),
        ("good.yaml", GOOD),
        ("bad.yaml", BAD),
        ("secrets/a.password", PASSWORD),
    ];
    for (name, content) in files {
        fs::write(lab.path(name), content).unwrap();
    }
    let (first, worker) = (lab.founder("first"), lab.worker("gpu-1"));
    Cluster { first, worker, lab, plain }
}

#[test]
fn a_control_plane_starts_without_arguments_that_stop_its_kubelet() {
    let lab = Lab::new();
    let plain = fs::read_to_string(lab.path("cluster.toml")).unwrap();
    fs::write(lab.path("cluster.toml"), format!("{plain}\n[settings.kubelet_args]\nmax-pods = '50'\n")).unwrap();
    let first = lab.pristine("first");
    files::write(&first.path("bin/kubelet"), KUBELET, 0o755).unwrap();
    // It may end at the kubelet's first failure. The node goes on.
    lab.cairn(&format!("init {}", first.address));
    first.await_console("starts without kubelet_args");
    first.await_console("cairn: member");
}

#[test]
fn the_api_server_has_the_arguments() {
    let Cluster { lab, .. } = &*CLUSTERS.shared();
    lab.kubectl("create serviceaccount default", "").text();
    let pod = lab.kubectl("run probe --image=none:1 --dry-run=server -o json", "").json();
    assert_eq!(pod["spec"]["containers"][0]["imagePullPolicy"], "Always");
    let metrics = lab.kubectl("get --raw /metrics", "");
    let gate = metrics.text().lines().find(|line| line.starts_with("kubernetes_feature_enabled{name=\"ImageVolume\""));
    assert!(gate.is_some_and(|line| line.ends_with(" 1")), "{gate:?}");
}

#[test]
fn manifests_are_applied_and_a_failure_shows() {
    let Cluster { lab, .. } = &*CLUSTERS.shared();
    await_manifests(lab);
    lab.kubectl("get --raw /apis/example.test/v1/namespaces/farm/geese/grey", "").text();
    let secret = lab.kubectl("get secret word -n farm -o json", "").json();
    assert_eq!(secret["data"]["word"], BASE64_STANDARD.encode("swordfish"));
}

#[test]
fn labels_and_taints_arrive() {
    let Cluster { lab, .. } = &*CLUSTERS.shared();
    await_label(lab);
    let taint = json!({ "key": "gpu", "value": "yes", "effect": "NoSchedule" });
    assert_eq!(marks(lab, "gpu-1"), (json!("gpu"), Some(taint)));
    assert_eq!(marks(lab, "first"), (Value::Null, None));
}

#[test]
fn a_node_has_its_name_servers_and_sysctls() {
    let Cluster { first, worker, .. } = &*CLUSTERS.shared();
    for node in [first, worker] {
        assert_eq!(read(node, "run/cairn/resolv.conf"), "nameserver 192.0.2.250\n");
        assert_eq!(read(node, "run/sysctl-vm.max_map_count"), "262144");
    }
}

#[test]
fn secrets_stay_where_they_are_needed() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    await_manifests(lab);
    let ticket = |node: &Node| String::from_utf8_lossy(&node.ticket().encode_to_vec()).into_owned();
    assert!(ticket(first).contains("swordfish") && !ticket(worker).contains("swordfish"));
    let login = BASE64_STANDARD.encode(format!("me:{PASSWORD}"));
    assert!(read(worker, "run/cairn/containerd.toml").contains(&login));
    assert_eq!(fs::metadata(worker.path("run/cairn/containerd.toml")).unwrap().permissions().mode() & 0o777, 0o600);
    let kubeadm = fs::read_to_string(first.kubernetes().kubeadm_config()).unwrap();
    for text in [kubeadm, first.log("agent"), first.log("console"), worker.log("agent"), worker.log("console")] {
        assert!(["hunter2", "swordfish", login.as_str()].iter().all(|secret| !text.contains(secret)), "{text}");
    }
}

#[test]
fn a_change_restarts_only_what_it_touches() {
    let Cluster { lab, worker, plain, .. } = &*CLUSTERS.own();
    await_manifests(lab);
    await_label(lab);
    let restarts = || worker.calls().into_iter().filter(|call| call.starts_with("restart_")).collect::<Vec<_>>();
    assert_eq!(restarts(), [""; 0]);
    let table = format!("{plain}\n[settings]\nmanifests = ['good.yaml']\n{KEPT}{LOGIN}");
    fs::write(lab.path("cluster.toml"), table).unwrap();
    fs::write(lab.path("secrets/a.password"), "another").unwrap();
    lab.cairn("apply --yes").json();

    worker.await_call("restart_containerd");
    assert!(read(worker, "run/cairn/containerd.toml").contains(&BASE64_STANDARD.encode("me:another")));
    assert_eq!(read(worker, "run/sysctl-vm.max_map_count"), "0");
    assert_eq!(read(worker, "run/cairn/resolv.conf"), "");
    eventually("the group's marks are gone", || marks(lab, "gpu-1") == (Value::Null, None));
    eventually("all manifests are applied", || manifests_problem(lab).is_null());
    assert_eq!(restarts(), ["restart_containerd"]);
}

fn await_manifests(lab: &Lab) {
    eventually("only the bad manifest is left", || {
        let problem = manifests_problem(lab);
        eprintln!("manifests: {problem}");
        problem == "Unicorn white: the cluster has no such kind in v1"
    });
}

fn await_label(lab: &Lab) {
    eventually("the worker has its label", || !marks(lab, "gpu-1").0.is_null());
}

fn manifests_problem(lab: &Lab) -> Value {
    lab.cairn("status").json()["manifests_problem"].clone()
}

/// The label `pool` and the taint `gpu`.
fn marks(lab: &Lab, name: &str) -> (Value, Option<Value>) {
    let node = lab.kubectl(&format!("get node {name} -o json"), "").json();
    let taint = node["spec"]["taints"].as_array().and_then(|all| all.iter().find(|taint| taint["key"] == "gpu"));
    (node["metadata"]["labels"]["pool"].clone(), taint.cloned())
}

fn read(node: &Node, name: &str) -> String {
    fs::read_to_string(node.path(name)).unwrap_or_else(|error| panic!("{name} on {}: {error}", node.name))
}
