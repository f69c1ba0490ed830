//! A lone control plane is stopped in order, and loses power with a full disk. Its pods and images come back.

use std::fs::{self, File};
use std::io::Write;
use std::time::Duration;

use cairn_image::oci;
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use super::cluster::{TwoNodes, UP_TIME, pods};
use super::lab::{Finished, Lab, Running, eventually, image, read_text, run, within};
use super::stages::{Stage, chosen, run_all};
use super::workloads::{print_logs, print_objects};

const BOOT_TIME: Duration = Duration::from_secs(15 * 60);
/// No pod uses it, so only its pin keeps it.
const SPARE_IMAGE: &str = "cairn.invalid/spare:1";
/// Where the pods note what they are told, on the state disk.
const EVENTS: &str = "/host/events";
/// Takes some of the container's own layer and then every block that is left, and says so on the console.
const FILL: &str = "busybox fallocate -l 64M /layer; n=0; for size in 1G 64M 4M 256K 4K; do \
    while n=$((n + 1)); busybox fallocate -l $size /data/$n; do :; done; done; \
    sync; echo 'no block is left' > /dev/ttyS0; sleep 86400";
/// Leaves 600 MiB: less than the kubelet keeps free, and enough for etcd.
const PRESS: &str =
    "busybox fallocate -l $(($(busybox stat -f -c '%a * %S' /data) - (600 << 20))) /data/large; sleep 86400";

#[test]
#[ignore = "boots a VM three times"]
fn a_lone_control_plane_stops_in_order_and_returns_from_a_full_disk() {
    let lab = Lab::new();
    Running::start(lab.cairn(&["local", "up", "--workers", "0", "--image"]).arg(image())).finish(UP_TIME).text();
    let node = lab.cluster().plan.nodes[0];
    // The one node plays both parts.
    let nodes = TwoNodes { lab, control_plane: node, worker: node };
    let stages: [Stage; 6] = [
        ("settings", &pods_have_a_process_limit_and_pulls_are_synced),
        ("reboot", &a_reboot_honours_hooks_and_grace_periods),
        ("full-disk", &it_returns_from_a_full_disk),
        ("pressure", &a_loaded_image_outlasts_disk_pressure),
        ("unload", &an_unloaded_image_is_gone),
        ("power-off", &the_kernel_powers_off_in_order),
    ];
    let setup: [Stage; 1] = [("pods", &deploy)];
    run_all(&nodes, &[&setup, chosen(&stages).as_slice()].concat(), |nodes| {
        nodes.lab.print_consoles();
        print_objects(nodes);
        print_logs(nodes);
    });
}

/// `host` is critical and privileged, and `slow` needs longer to stop than PID 1 would wait.
fn deploy(nodes: &TwoNodes) {
    pods::load_image(nodes);
    let spare = oci::Image::new(SPARE_IMAGE, &[]).file("busybox", fs::read(pods::busybox()).unwrap(), 0o755);
    let archive = nodes.lab.scratch.path().join("spare.tar.gz");
    let mut packer = GzEncoder::new(File::create(&archive).unwrap(), Compression::fast());
    packer.write_all(&oci::archive(&[spare]).unwrap()).and_then(|()| packer.try_finish()).unwrap();
    run(nodes.lab.cairn(&["local", "load"]).arg(archive)).text();

    let on_signal = |script: &str| format!("trap '{script} >> {EVENTS}; exit' TERM; sleep 86400 & wait");
    let mut host = pod(nodes, "host", &on_signal("echo critical"));
    host["spec"]["priorityClassName"] = "system-node-critical".into();
    host["spec"]["hostPID"] = true.into();
    host["spec"]["containers"][0]["securityContext"] = json!({ "privileged": true });
    let mut slow = pod(nodes, "slow", &on_signal("sleep 20; echo signal"));
    let hook = ["/bin/sh", "-c", &format!("sleep 2; echo hook >> {EVENTS}")];
    slow["spec"]["containers"][0]["lifecycle"] = json!({ "preStop": { "exec": { "command": hook } } });
    for pod in [host, slow] {
        eventually(|| pods::apply(nodes, &pod).result());
    }
    await_ready(nodes);
}

fn pods_have_a_process_limit_and_pulls_are_synced(nodes: &TwoNodes) {
    let limits = exec(nodes, "host", "cat /proc/1/root/sys/fs/cgroup/kubepods/besteffort/pod*/pids.max").text();
    assert!(!limits.is_empty() && limits.lines().all(|limit| limit == "4096"), "{limits}");
    let settings = on_node(nodes, "/usr/bin/containerd --config /run/cairn/containerd.toml config dump");
    assert!(settings.contains("image_pull_with_sync_fs = true"), "{settings}");
}

fn a_reboot_honours_hooks_and_grace_periods(nodes: &TwoNodes) {
    let before = boot_id(nodes, "host").unwrap();
    have_the_kernel_run(nodes, "/sbin/reboot");
    await_console(nodes, "cairn: rebooting");
    await_next_boot(nodes, &before);
    assert_eq!(exec(nodes, "host", &format!("cat {EVENTS}")).text(), "hook\nsignal\ncritical\n");
}

fn it_returns_from_a_full_disk(nodes: &TwoNodes) {
    let before = boot_id(nodes, "host").unwrap();
    exec(nodes, "slow", "echo kept > /data/word").text();
    let mut filler = pod(nodes, "filler", FILL);
    filler["spec"]["restartPolicy"] = "Never".into();
    filler["spec"]["containers"][0]["securityContext"] = json!({ "privileged": true });
    eventually(|| pods::apply(nodes, &filler).result());
    await_console(nodes, "no block is left");
    run(&mut nodes.lab.cairn(&["local", "stop"])).text();
    Running::start(&mut nodes.lab.cairn(&["local", "start"])).finish(UP_TIME).text();
    await_console(nodes, "the state disk was full");
    await_next_boot(nodes, &before);
    assert_eq!(exec(nodes, "slow", "cat /data/word").text(), "kept\n");
}

/// Before the kubelet evicts a pod for room, it deletes every image that is neither used nor pinned.
fn a_loaded_image_outlasts_disk_pressure(nodes: &TwoNodes) {
    eventually(|| pods::apply(nodes, &pod(nodes, "presser", PRESS)).result());
    eventually(|| kubectl(nodes, &["wait", "--for=jsonpath={.status.reason}=Evicted", "pod/presser"]).result());
    let images = images(nodes);
    assert!(images.contains(SPARE_IMAGE), "{images}");
}

fn an_unloaded_image_is_gone(nodes: &TwoNodes) {
    let before = images(nodes);
    run(&mut nodes.lab.cairn(&["local", "unload", SPARE_IMAGE])).text();
    let after = images(nodes);
    // Its name and its ID.
    assert!(!after.contains(SPARE_IMAGE) && after.lines().count() + 2 == before.lines().count(), "{before}\n{after}");
}

fn the_kernel_powers_off_in_order(nodes: &TwoNodes) {
    have_the_kernel_run(nodes, "/sbin/poweroff");
    await_console(nodes, "cairn: powering off");
}

/// Through the usermode helper, as for Hyper-V. QEMU has no such request, but a core dump takes the same way.
fn have_the_kernel_run(nodes: &TwoNodes, program: &str) {
    let script = format!("echo '|{program}' > /proc/sys/kernel/core_pattern && sh -c 'kill -SEGV $$'");
    // The kubelet may end before it has answered.
    eprintln!("{program}: {:?}", exec(nodes, "host", &script).result());
}

/// In `kube-system`, as a control plane demands, but not critical.
fn pod(nodes: &TwoNodes, name: &str, script: &str) -> Value {
    let mut pod = pods::pod(name, &nodes.control_plane, "");
    pod["metadata"]["namespace"] = "kube-system".into();
    let spec = &mut pod["spec"];
    spec["terminationGracePeriodSeconds"] = 90.into();
    spec["tolerations"] = json!([{ "operator": "Exists" }]);
    spec["volumes"].as_array_mut().unwrap().push(json!({ "name": "host", "hostPath": { "path": "/var/tmp" } }));
    let container = &mut spec["containers"][0];
    container["command"] = json!(["/bin/sh", "-c", script]);
    container["volumeMounts"].as_array_mut().unwrap().push(json!({ "name": "host", "mountPath": "/host" }));
    pod
}

fn kubectl(nodes: &TwoNodes, arguments: &[&str]) -> Finished {
    run(nodes.kubectl(&["--namespace=kube-system"]).args(arguments))
}

fn exec(nodes: &TwoNodes, pod: &str, script: &str) -> Finished {
    kubectl(nodes, &["exec", pod, "--", "/bin/sh", "-c", script])
}

fn on_node(nodes: &TwoNodes, command: &str) -> String {
    eventually(|| exec(nodes, "host", &format!("busybox nsenter -t1 -m -- {command}")).result())
}

fn images(nodes: &TwoNodes) -> String {
    on_node(nodes, "/usr/bin/ctr --namespace k8s.io images list --quiet")
}

fn boot_id(nodes: &TwoNodes, pod: &str) -> Result<String, String> {
    exec(nodes, pod, "cat /proc/sys/kernel/random/boot_id").result()
}

fn await_console(nodes: &TwoNodes, text: &str) {
    let console = || read_text(&nodes.lab.cluster().console(&nodes.control_plane));
    eventually(|| console().contains(text).then_some(()).ok_or(format!("the console lacks {text:?}")));
}

/// Until both pods run again, and are ready.
fn await_next_boot(nodes: &TwoNodes, before: &str) {
    for pod in ["host", "slow"] {
        assert_ne!(within(BOOT_TIME, || boot_id(nodes, pod)), before);
    }
    await_ready(nodes);
}

fn await_ready(nodes: &TwoNodes) {
    eventually(|| kubectl(nodes, &["wait", "--for=condition=Ready", "pod/host", "pod/slow"]).result());
}
