//! Attestation after the join.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use cairn_attest::{OnFailure, Policy};
use cairn_channel as channel;
use cairn_kube::labels::{ASSURANCE, FAILED, IMAGE, label_value};
use cairn_model::{Digest, MachineId, Secret, SigningKey};
use cairn_trust::Attester;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tonic::Code;

use super::{await_peers, heartbeat, watch_all};
use crate::support::cluster::{Lab, Node, Ran, assert_code};
use crate::support::netns::eventually;
use crate::support::tpm::{EkCa, Image, Swtpm};

const INTERVAL: Duration = Duration::from_secs(2);
const RENAMED: &str = "Release 2 (renamed)";

struct Cluster {
    first: Node,
    worker: Node,
    tampered: Node,
    lab: Lab,
}

#[test]
fn only_the_leader_sets_labels() {
    let cluster @ Cluster { lab, first, worker, tampered } = &Cluster::new();
    let image = label_value(&lab.image.accepted().name);
    for node in [first, worker, tampered] {
        cluster.await_marks(node, Some(&image), None);
    }
    for change in [format!("--overwrite {ASSURANCE}=confidential"), format!("{IMAGE}-")] {
        cluster.kubelet(worker, &format!("label node worker {change}"), "").assert_failed(1, "not allowed to modify");
    }
    cluster.kubelet(worker, "delete node worker", "").assert_failed(1, "Forbidden");
    lab.kubectl(&format!("label node worker --overwrite {IMAGE}=other"), "").text();
    cluster.await_marks(worker, Some(&image), None);
}

#[test]
fn a_policy_that_locks_out_the_control_plane_is_refused() {
    let cluster @ Cluster { lab, first, .. } = &Cluster::new();
    let (good, before) = (lab.policy(), cluster.keys());
    cluster
        .apply("", |policy| policy.images[0].control_plane = false)
        .assert_failed(3, "first: the policy does not let the image");
    cluster.apply("--dry-run", |policy| policy.images = vec![Image::new("v2").accepted()]).assert_failed(3, "first: ");
    assert_eq!(cluster.apply("", |policy| *policy = good.clone()).json()["changed"], false);
    assert_eq!(cluster.apply("--dry-run", |policy| policy.reattestation.interval = INTERVAL).json()["changed"], true);
    assert_eq!(cluster.keys()["policy"], before["policy"]);
    assert_eq!(lab.listed("nodes", &first.name)["standing"], "good");
}

#[test]
fn a_new_policy_takes_effect_and_an_extended_pcr_taints() {
    let cluster @ Cluster { lab, first, worker, tampered } = &Cluster::new();
    tampered.extend_pcr(15);
    let largest = |policy: &mut Policy| {
        quicken_and_rename(policy);
        policy.endorsement.keys = (0..14_000_u32).map(|n| MachineId(Digest::of(n.to_be_bytes()).0)).collect();
    };
    assert_eq!(cluster.apply("", largest).json()["changed"], true);
    assert_eq!(cluster.apply("", |policy| policy.endorsement.keys.clear()).json()["changed"], true);
    assert_eq!(cluster.apply("", |_| {}).json()["changed"], false);
    assert!(fs::read_to_string(first.path("var/lib/cairn/policy.json")).unwrap().contains(RENAMED));
    lab.cairn(&format!("verify {}", first.address)).json();

    cluster.await_marks(tampered, None, Some("NoExecute"));
    for node in [first, worker] {
        cluster.await_marks(node, Some(&label_value(RENAMED)), None);
    }
    for command in ["node list", "status", "verify tampered"] {
        let ran = lab.start_plain(command).finish();
        assert!(format!("{}{}", ran.stdout, ran.stderr).contains("does not explain PCR 15"), "{ran:#?}");
    }
    await_peers(first, &[worker]);

    let untaint = r#"patch node tampered --type=merge --patch={"spec":{"taints":null}}"#;
    cluster.kubelet(tampered, untaint, "").assert_failed(1, "not allowed to modify taints");
    lab.kubectl("delete node tampered", "").text();
    let create = |labels: Value| {
        let node = json!({ "apiVersion": "v1", "kind": "Node", "metadata": { "name": "tampered", "labels": labels } });
        cluster.kubelet(tampered, "create --validate=false --filename=-", &node.to_string())
    };
    create(json!({ ASSURANCE: "tpm" })).assert_failed(1, "not allowed to set");
    create(json!({})).text();
    cluster.await_marks(tampered, None, Some("NoExecute"));
    // Also where a Node has no other taint.
    lab.kubectl(untaint, "").text();
    cluster.await_marks(tampered, None, Some("NoExecute"));
}

#[test]
fn an_idle_cluster_writes_nothing_and_a_stranger_fails_nobody() {
    let cluster @ Cluster { lab, first, worker, .. } = &Cluster::tainted();
    let foreign = Swtpm::booted(&EkCa::new(), &lab.image);
    let stranger = Attester::new(foreign.open(), SigningKey::random(), Secret::random().wireguard_key());
    let refused = lab.run(channel::dial_renew(&first.endpoint(), &stranger, &worker.credentials())).unwrap_err();
    assert!(format!("{refused:#}").contains("evidence was refused"), "{refused:#}");
    // A starved machine may cost a lease or a node's health, so one quiet spell is enough.
    eventually("several intervals pass without a write", || {
        let before = cluster.keys();
        sleep(INTERVAL * 3);
        cluster.keys() == before
    });
    assert_eq!(lab.listed("nodes", "worker")["standing"], "good");
}

#[test]
fn an_overdue_node_loses_only_its_labels() {
    let cluster @ Cluster { lab, first, worker, .. } = &Cluster::tainted();
    worker.signal(None, Signal::SIGSTOP);
    cluster.await_marks(worker, None, None);
    assert_eq!(lab.listed("nodes", "worker")["standing"], "overdue");
    cluster.await_marks(first, Some(&label_value(RENAMED)), None);
    await_peers(first, &[first]);
    worker.signal(None, Signal::SIGCONT);
    cluster.await_marks(worker, Some(&label_value(RENAMED)), None);
}

#[test]
fn an_isolated_node_is_cut_off() {
    let cluster @ Cluster { lab, first, tampered, .. } = &Cluster::tainted();
    cluster.isolate();
    let mut registry = lab.registry(first, &tampered.credentials());
    assert_code(lab.run(registry.watch(watch_all(0))), Code::FailedPrecondition, "is isolated");
    assert_code(lab.run(registry.update_node_status(heartbeat(tampered))), Code::FailedPrecondition, "is isolated");
    let outside = format!("--server=https://{}:6443 get node tampered", first.address);
    cluster.kubelet(tampered, &outside, "").assert_failed(1, "is isolated");
    tampered.await_log("is isolated");
    assert!(!tampered.log("console").contains("removed"));

    lab.cairn("node pardon tampered").json();
    eventually("the same boot fails again", || lab.listed("nodes", "tampered")["failure"]["pardoned"] == false);
    lab.power_cycle(tampered);
    tampered.await_console("is isolated");
    assert_eq!(tampered.calls(), [""; 0]);
}

#[test]
fn only_a_pardon_with_good_evidence_ends_a_failure() {
    let cluster @ Cluster { lab, first, worker, tampered } = &Cluster::tainted();
    cluster.isolate();
    lab.power_cycle(tampered);
    tampered.await_console("is isolated");

    cluster.apply("", |policy| policy.reattestation.on_failure = OnFailure::Taint).json();
    tampered.await_console("cairn: member");
    tampered.await_log("gets no certificates");
    assert_eq!(lab.listed("nodes", "tampered")["standing"], "failed");
    lab.cairn("verify --all").assert_failed(3, "tampered is refused: its evidence passes now");
    assert_eq!(lab.cairn("node pardon --all").json()["pardoned"], json!(["tampered"]));
    cluster.await_marks(tampered, Some(&label_value(RENAMED)), None);
    await_peers(first, &[worker]);
}

#[test]
fn the_only_control_plane_fails_and_goes_on_serving() {
    let cluster @ Cluster { lab, first, worker, .. } = &Cluster::watchful();
    cluster.apply("", |policy| policy.reattestation.on_failure = OnFailure::Isolate).json();
    first.extend_pcr(15);
    cluster.await_marks(first, None, Some("PreferNoSchedule"));
    assert_eq!(lab.listed("nodes", "first")["failure"]["isolated"], false);
    cluster.kubelet(worker, "get node worker", "").text();
}

fn quicken_and_rename(policy: &mut Policy) {
    policy.reattestation.interval = INTERVAL;
    policy.images[0].name = RENAMED.into();
}

impl Cluster {
    fn new() -> Self {
        let lab = Lab::new();
        let (first, worker, tampered) = (lab.founder("first"), lab.worker("worker"), lab.worker("tampered"));
        Self { first, worker, tampered, lab }
    }

    /// Its nodes attest every few seconds, and all have passed.
    fn watchful() -> Self {
        let cluster = Self::new();
        cluster.apply("", quicken_and_rename).json();
        for node in [&cluster.first, &cluster.worker, &cluster.tampered] {
            cluster.await_marks(node, Some(&label_value(RENAMED)), None);
        }
        cluster
    }

    /// The same, once `tampered` has failed.
    fn tainted() -> Self {
        let cluster = Self::watchful();
        cluster.tampered.extend_pcr(15);
        cluster.await_marks(&cluster.tampered, None, Some("NoExecute"));
        cluster
    }

    /// Has the policy cut off the node that has failed.
    fn isolate(&self) {
        self.apply("", |policy| policy.reattestation.on_failure = OnFailure::Isolate).json();
        let key = self.tampered.record().wireguard;
        eventually("its peers drop it", || [&self.first, &self.worker].iter().all(|node| !node.peers().contains(&key)));
    }

    fn apply(&self, flags: &str, edit: impl FnOnce(&mut Policy)) -> Ran {
        self.lab.edit_policy(edit);
        self.lab.cairn(&format!("policy apply {flags}"))
    }

    fn kubelet(&self, node: &Node, line: &str, input: &str) -> Ran {
        self.lab.kubectl_on(&node.host, &node.kubernetes().kubelet_kubeconfig(), line, input)
    }

    /// With their revisions.
    fn keys(&self) -> Value {
        let get = |keys| self.first.etcdctl(&format!("get --keys-only {keys}"))["kvs"].clone();
        json!({ "all": get("--prefix /cairn/"), "policy": get("/cairn/v1/policy") })
    }

    #[track_caller]
    fn await_marks(&self, node: &Node, image: Option<&str>, effect: Option<&str>) {
        eventually(&format!("{} has the image {image:?} and the taint {effect:?}", node.name), || {
            let found = self.lab.kubectl(&format!("get node {} -o json", node.name), "").json();
            let (labels, taints) = (&found["metadata"]["labels"], found["spec"]["taints"].as_array());
            let ours = taints.into_iter().flatten().filter(|taint| taint["key"] == FAILED);
            (labels[ASSURANCE].as_str(), labels[IMAGE].as_str()) == (image.map(|_| "tpm"), image)
                && ours.map(|taint| taint["effect"].as_str().unwrap()).eq(effect)
        });
    }
}
