//! Claims against Kubernetes' own binder. The test plays the scheduler, and the double only pretends to mount.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use cairn_api as api;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tonic::Code;

use super::{CLUSTERS, Cluster};
use crate::support::cluster::{Fault, Lab, Node, Ran, Running, assert_code};
use crate::support::netns::eventually;

const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// `ScaleDownDisabledKey` in the autoscaler's `core/scaledown/eligibility`.
const NO_SCALE_DOWN: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
const CONTROLLERS: &str = "--controllers=persistentvolume-binder-controller,persistentvolume-protection-controller,\
                           persistentvolumeclaim-protection-controller";

#[test]
fn a_volume_lives_as_long_as_its_claim() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let _report = Report { lab, controllers: start_controllers(lab) };
    create_retaining_class(lab, "retained");
    // It has room for 64 MiB.
    let node = lab.worker("keeper");
    let plain = claim(lab, "plain", "keeper", "20M", json!({}));
    let kept = claim(lab, "kept", "keeper", "1Ki", json!({ "storageClassName": "retained" }));
    let own = claim(lab, "own", "first", "16Mi", json!({}));
    for (node, volume, mib) in [(&node, &plain, 20), (&node, &kept, 16), (first, &own, 16)] {
        assert_made(lab, node, volume, mib);
    }
    assert_eq!(get(lab, "pvc plain")["spec"]["storageClassName"], "cairn-local");
    assert!(!file(worker, &plain).exists() && !file(first, &plain).exists());

    // The worker has no volume, so its shield is somebody else's.
    lab.kubectl(&format!("annotate node worker {NO_SCALE_DOWN}=true"), "").text();
    let is_shielded =
        |name: &str| get(lab, &format!("node {name}"))["metadata"]["annotations"][NO_SCALE_DOWN] == "true";
    eventually("the autoscaler is kept off", || is_shielded("keeper") && is_shielded("first"));

    // As a trim would. The volume keeps its room.
    fs::File::create(file(&node, &plain)).unwrap().set_len(20 << 20).unwrap();

    let refused = [
        ("large", "keeper", "29Mi", json!({}), "keeper has no room for 29 MiB"),
        ("vast", "keeper", "7Ei", json!({}), "keeper has no room"),
        ("astray", "nowhere", "16Mi", json!({}), "nowhere is not in the cluster"),
        ("shared", "keeper", "16Mi", json!({ "accessModes": ["ReadWriteMany"] }), "ask for ReadWriteOnce"),
        ("raw", "keeper", "16Mi", json!({ "volumeMode": "Block" }), "no block volumes"),
    ];
    for (name, selected, size, spec, cause) in refused {
        let volume = claim(lab, name, selected, size, spec);
        let events = format!("events --field-selector=involvedObject.name={name}");
        eventually(&format!("{name} is told {cause:?}"), || get(lab, &events).to_string().contains(cause));
        assert_eq!(get(lab, &format!("pv {volume}")), Value::Null);
    }
    assert_eq!(get(lab, "pvc large")["metadata"]["annotations"][SELECTED_NODE], Value::Null);

    // Claims go while their node is off.
    fs::write(data(&node, &kept).join("word"), "kept").unwrap();
    node.power_off();
    lab.kubectl("delete pvc --all --wait=false", "").text();
    await_gone(lab, &own);
    assert!(!file(first, &own).exists() && !data(first, &own).exists());
    eventually("plain waits for its node", || {
        get(lab, &format!("pv {plain}"))["metadata"]["finalizers"] == json!(["cairn.io/volume-data"])
    });
    eventually("a node without volumes may be scaled down again", || !is_shielded("first"));
    assert!(is_shielded("keeper") && is_shielded("worker"));
    // The data of `plain` was given up with its claim.
    let only_kept = format!("the only copy of the volume {kept} (no claim);");
    lab.cairn("node remove keeper --skip-drain").assert_failed(1, &only_kept);
    node.inject("mount_volume", Fault::Hang);
    lab.power_on(&node);
    node.await_console("cairn: member");
    node.await_call("mount_volume");
    assert!(file(&node, &plain).exists() && !data(&node, &kept).exists());
    node.clear("mount_volume");
    await_gone(lab, &plain);
    assert!(!file(&node, &plain).exists() && !data(&node, &plain).exists());
    assert_eq!(fs::read_to_string(data(&node, &kept).join("word")).unwrap(), "kept");
    assert_eq!(get(lab, &format!("pv {kept}"))["status"]["phase"], "Released");

    node.power_off();
    lab.cairn("node remove keeper --skip-drain --delete-volumes").json();
    let patch = json!({ "spec": { "persistentVolumeReclaimPolicy": "Delete" } });
    lab.kubectl(&format!("patch pv {kept} --patch={patch}"), "").text();
    await_gone(lab, &kept);
}

#[test]
fn a_node_goes_with_its_volumes_only_when_told_to() {
    let Cluster { lab, first, .. } = &*CLUSTERS.shared();
    let _report = Report { lab, controllers: start_controllers(lab) };
    create_retaining_class(lab, "lasting");
    let node = lab.pristine("holder");
    node.inject("kubeadm-Join", Fault::Hang);
    let adding = lab.start(&format!("node add {}", node.address));
    node.await_call("kubeadm-Join");
    let used = claim(lab, "used", "holder", "16Mi", json!({}));
    eventually("a node that is joining gets no volume", || {
        get(lab, "events --field-selector=involvedObject.name=used").to_string().contains("holder is still joining")
    });
    node.clear("kubeadm-Join");
    adding.finish().json();
    let stray = claim(lab, "stray", "holder", "16Mi", json!({ "storageClassName": "lasting" }));
    [&used, &stray].into_iter().for_each(|volume| assert_made(lab, &node, volume, 16));
    lab.kubectl(&format!("delete pvc/stray pv/{stray} --wait=false"), "").text();
    await_gone(lab, &stray);

    let backup = lab.start_plain(&format!("backup {}", lab.path("volumes.backup").display())).finish();
    assert!(backup.text().contains("leaves out: the data in volumes") && backup.text().contains(&used), "{backup:?}");

    let named = format!("the only copy of the claim default/used, the volume {stray} (no PersistentVolume);");
    for line in
        ["node remove holder", "node remove holder --skip-drain", "node reset holder", "node reset holder --force"]
    {
        lab.cairn(line).assert_failed(1, &named);
    }
    assert_eq!(get(lab, "node holder")["spec"]["unschedulable"], Value::Null, "a refusal drained it");

    first.signal(Some("kube-apiserver"), Signal::SIGSTOP);
    let request = api::RemoveNodeRequest { node_id: node.id().to_string(), skip_drain: true, ..Default::default() };
    let unchecked = lab.run(lab.registry(first, &lab.owner().credentials()).remove_node(request));
    first.signal(Some("kube-apiserver"), Signal::SIGCONT);
    assert_code(unchecked, Code::Unavailable, "cannot tell whether holder has volumes");

    without_cluster(lab, first, "node reset holder --force").assert_failed(1, &format!("the volume {used}"));
    first.host.run(&format!("ip route add blackhole {}", node.address));
    lab.power_cycle(&node);
    node.await_console("waiting for a control plane");
    let locked = without_cluster(lab, first, "node reset holder --force");
    first.host.run(&format!("ip route delete blackhole {}", node.address));
    locked.assert_failed(1, "does not say whether it has volumes");
    node.await_console("cairn: member");
    assert!(file(&node, &used).exists() && file(&node, &stray).exists());

    lab.cairn("node remove holder --skip-drain --delete-volumes").json();
    let reset = format!("node reset {}", node.address);
    lab.cairn(&reset).assert_failed(1, &format!("the volume {used}"));
    assert_eq!(lab.rebooting(&node, &format!("{reset} --delete-volumes"))["state"], "pristine");
    lab.kubectl("delete pvc used --wait=false", "").text();
    await_gone(lab, &used);
}

/// Runs a command while the workspace knows the control plane at an address where nothing listens.
fn without_cluster(lab: &Lab, first: &Node, line: &str) -> Ran {
    let contacts = fs::read_to_string(lab.path("nodes.toml")).unwrap();
    fs::write(lab.path("nodes.toml"), contacts.replace(&format!("\"{}\"", first.address), "\"127.0.0.1\"")).unwrap();
    let ran = lab.cairn(line);
    fs::write(lab.path("nodes.toml"), contacts).unwrap();
    ran
}

fn create_retaining_class(lab: &Lab, name: &str) {
    let class = json!({
        "apiVersion": "storage.k8s.io/v1",
        "kind": "StorageClass",
        "metadata": { "name": name },
        "provisioner": "cairn.io/local",
        "reclaimPolicy": "Retain",
        "volumeBindingMode": "WaitForFirstConsumer",
    });
    create(lab, &class);
}

fn assert_made(lab: &Lab, node: &Node, volume: &str, mib: u64) {
    let object = || get(lab, &format!("pv {volume}"));
    eventually(&format!("{volume} is made and bound"), || {
        let object = object();
        object["status"]["phase"] == "Bound" && object["metadata"]["annotations"]["cairn.io/unmade"].is_null()
    });
    let spec = object()["spec"].take();
    assert_eq!(spec["capacity"]["storage"], format!("{mib}Mi"));
    let affinity = &spec["nodeAffinity"]["required"]["nodeSelectorTerms"][0]["matchExpressions"];
    assert_eq!(*affinity, json!([{ "key": "kubernetes.io/hostname", "operator": "In", "values": [node.name] }]));
    assert_eq!(node.path(&spec["local"]["path"].as_str().unwrap()[1..]), data(node, volume));
    assert_eq!(fs::metadata(data(node, volume)).unwrap().mode() & 0o777, 0o777);

    let stored = fs::metadata(file(node, volume)).unwrap();
    assert!(stored.len() == mib << 20 && stored.blocks() * 512 >= stored.len(), "{stored:?}");
    Running::start(Command::new("/usr/sbin/e2fsck").arg("-fn").arg(file(node, volume)), "").finish().text();
}

/// Returns the name that its volume would have.
fn claim(lab: &Lab, name: &str, node: &str, size: &str, mut spec: Value) -> String {
    spec["resources"] = json!({ "requests": { "storage": size } });
    if spec["accessModes"].is_null() {
        spec["accessModes"] = json!(["ReadWriteOnce"]);
    }
    let metadata = json!({ "name": name, "annotations": { SELECTED_NODE: node } });
    let claim = json!({ "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": spec });
    format!("pvc-{}", create(lab, &claim)["metadata"]["uid"].as_str().unwrap())
}

fn create(lab: &Lab, object: &Value) -> Value {
    lab.kubectl("create --validate=false --output=json --filename=-", &object.to_string()).json()
}

/// Null if there is none.
fn get(lab: &Lab, what: &str) -> Value {
    let found = lab.kubectl(&format!("get {what} --ignore-not-found --output=json"), "");
    if found.text().is_empty() { Value::Null } else { found.json() }
}

#[track_caller]
fn await_gone(lab: &Lab, volume: &str) {
    eventually(&format!("{volume} is gone"), || get(lab, &format!("pv {volume}")).is_null());
}

fn file(node: &Node, volume: &str) -> PathBuf {
    node.path(&format!("var/lib/cairn/volumes/{volume}.ext4"))
}

fn data(node: &Node, volume: &str) -> PathBuf {
    node.path(&format!("run/cairn/volumes/{volume}/data"))
}

fn start_controllers(lab: &Lab) -> Running {
    let mut command = lab.desk.command(crate::support::go_program("kube-controller-manager"));
    command.env_clear().env("PATH", "/usr/bin:/bin").arg("--kubeconfig").arg(lab.path("kubeconfig"));
    Running::start(command.args([CONTROLLERS, "--leader-elect=false", "--secure-port=0"]), "")
}

/// Shows Kubernetes' side of a failure.
struct Report<'a> {
    lab: &'a Lab,
    controllers: Running,
}

impl Drop for Report<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}\n{}", self.lab.kubectl("describe pv,pvc", "").stdout, self.controllers.stderr());
        }
    }
}
