//! What a privileged pod can do to the worker's kernel, and what it finds there.

use std::fs;
use std::path::Path;
use std::process::Command;

use cairn_image::oci;
use cairn_os::program;
use serde_json::json;

use super::TwoNodes;
use super::pods::{apply, busybox, pod};
use crate::vm::boot_image::{kernel_module, unsigned};
use crate::vm::lab::{eventually, run};

const POD: &str = "intruder";
const REFUSED: &str = "Operation not permitted";

/// The pod names its image by the digest that `cairn local load` printed.
pub fn a_privileged_pod_runs_by_digest(nodes: &TwoNodes) {
    let scratch = nodes.lab.scratch.path();
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/it/vm/cluster/syscall.c");
    program::output(Command::new("cc").args(["-static", "-o"]).arg(scratch.join("syscall")).arg(source)).unwrap();
    let signed = kernel_module(scratch, "drivers/net/dummy.ko");
    let image = oci::Image::new("cairn.invalid/intruder:1", &[])
        .file("bin/sh", fs::read(busybox()).unwrap(), 0o755)
        .symlink("bin/busybox", "sh")
        .file("syscall", fs::read(scratch.join("syscall")).unwrap(), 0o755)
        .file("unsigned.ko", unsigned(&signed), 0o644)
        .file("signed.ko", signed, 0o644);
    fs::write(scratch.join("intruder.tar"), oci::archive(&[image]).unwrap()).unwrap();
    let loaded = run(nodes.lab.cairn(&["local", "load"]).arg(scratch.join("intruder.tar"))).json();
    let by_digest = loaded["by_digest"][0].as_str().unwrap();
    assert!(by_digest.starts_with("cairn.invalid/intruder@sha256:"), "{loaded}");

    let mut intruder = pod(POD, &nodes.worker, "/bin/busybox sleep 86400");
    intruder["metadata"]["namespace"] = "kube-system".into();
    intruder["spec"]["volumes"] = json!([{ "name": "id", "hostPath": { "path": "/etc/machine-id", "type": "File" } }]);
    let container = &mut intruder["spec"]["containers"][0];
    container["image"] = by_digest.into();
    container["securityContext"] = json!({ "privileged": true });
    container["volumeMounts"] = json!([{ "name": "id", "mountPath": "/etc/machine-id" }]);
    eventually(|| apply(nodes, &intruder).result());
    let ready = ["--namespace=kube-system", "wait", "--for=condition=Ready", "--timeout=30s", "pod", POD];
    eventually(|| run(&mut nodes.kubectl(&ready)).result());
}

pub fn it_loads_no_unsigned_module(nodes: &TwoNodes) {
    assert_says(nodes, "/bin/busybox insmod /unsigned.ko", "Key was rejected by service");
    // The same module with its signature shows that the pod has the right.
    assert_says(nodes, "/bin/busybox insmod /signed.ko; /bin/busybox cat /proc/modules", "dummy ");
}

pub fn it_cannot_kexec(nodes: &TwoNodes) {
    // Both calls only ask to unload a kernel, which succeeds wherever kexec is allowed.
    assert_says(nodes, "/syscall 246 0 0 0 0", REFUSED);
    assert_says(nodes, "/syscall 320 -1 -1 0 0 1", REFUSED);
    assert_says(nodes, "echo 0 >/proc/sys/kernel/kexec_load_disabled; /syscall 320 -1 -1 0 0 1", REFUSED);
}

pub fn it_cannot_read_the_kernels_memory(nodes: &TwoNodes) {
    let lift = "/bin/busybox mount -t securityfs none /sys/kernel/security; echo none >/sys/kernel/security/lockdown";
    assert_says(nodes, lift, REFUSED);
    for file in ["/dev/mem", "/proc/kcore"] {
        assert_says(nodes, &format!("/bin/busybox dd if={file} of=/dev/null count=1"), REFUSED);
    }
}

pub fn no_socket_brings_an_unlisted_module(nodes: &TwoNodes) {
    assert_says(nodes, "/syscall 41 2 1 6", "done");
    let (sctp, l2tp, af_alg) = ("2 1 132", "2 2 115", "38 5 0");
    for arguments in [sctp, l2tp, af_alg] {
        assert_says(nodes, &format!("/syscall 41 {arguments}"), "not supported");
    }
}

pub fn no_clouds_driver_is_loaded(nodes: &TwoNodes) {
    let modules = say(nodes, "/bin/busybox cut -d' ' -f1 /proc/modules");
    assert!(modules.lines().any(|name| name == "virtio_net"), "{modules}");
    assert!(modules.lines().all(|name| !["ena", "gve", "idpf", "mana"].contains(&name)), "{modules}");
}

pub fn the_node_has_a_machine_id_and_room_for_many_pods(nodes: &TwoNodes) {
    let limits = "/bin/busybox cat /proc/sys/fs/inotify/max_user_instances /proc/sys/kernel/pid_max";
    assert_eq!(say(nodes, limits), "8192\n4194304\n");
    let id = say(nodes, "/bin/busybox cat /etc/machine-id");
    assert_eq!(hex::decode(id.trim_end()).unwrap().len(), 16, "{id}");
    let known = |node: &str| nodes.get(&["node", node])["status"]["nodeInfo"]["machineID"].clone();
    assert_eq!(known("worker-1"), id.trim_end());
    assert_ne!(known("control-plane-1"), id.trim_end());
}

#[track_caller]
fn assert_says(nodes: &TwoNodes, script: &str, expected: &str) {
    let said = say(nodes, script);
    assert!(said.contains(expected), "{script}: {said}");
}

/// Both streams, whatever the script's status.
fn say(nodes: &TwoNodes, script: &str) -> String {
    let script = format!("exec 2>&1; {script}; true");
    run(&mut nodes.kubectl(&["--namespace=kube-system", "exec", POD, "--", "/bin/sh", "-c", &script])).text()
}
