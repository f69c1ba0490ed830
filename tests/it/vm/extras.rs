//! An image with each kind of extra: what a node makes of them. And a lock that has gone stale.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use cairn_image::oci;
use cairn_image::tools::Tools;
use cairn_os::{files, program};
use serde_json::json;

use super::boot_image::{build, kernel_module, unsigned};
use super::lab::{Lab, Running, eventually, run};

const IMAGE: &str = "example.invalid/extra:1";
const UP_TIME: Duration = Duration::from_secs(25 * 60);

#[test]
#[ignore = "boots a VM"]
fn a_node_has_the_extras_and_runs_the_users_kubernetes() {
    let lab = Lab::new();
    let scratch = lab.scratch.path();
    let busybox = fs::read(Tools::ensure(&|_| ()).unwrap().path("usr/bin/busybox")).unwrap();
    let archive = oci::archive(&[oci::Image::new(IMAGE, &[]).file("cat", busybox, 0o755)]).unwrap();
    fs::write(scratch.join("image.tar"), archive).unwrap();
    files::write(&scratch.join("files/opt/greeting"), "an extra file\n", 0o600).unwrap();
    fs::write(scratch.join("own.ko"), own_module(scratch)).unwrap();
    let programs = others_programs();
    let flags = ["--oci=image.tar", "--files=files", "--module=own.ko", "--module=sch_htb", "--kubernetes-dir"];
    run(build(scratch, "image").args(flags).arg(programs)).text();

    Running::start(lab.cairn(&["local", "up", "--workers=0", "--image"]).arg(scratch.join("image")))
        .finish(UP_TIME)
        .text();
    let container = json!({
        "name": "cat",
        "image": IMAGE,
        "imagePullPolicy": "Never",
        "command": ["/cat", "/proc/modules", "/opt/greeting"],
        "volumeMounts": [{ "name": "opt", "mountPath": "/opt" }],
    });
    let spec = json!({ "spec": {
        "nodeName": "control-plane-1",
        "containers": [container],
        "volumes": [{ "name": "opt", "hostPath": { "path": "/opt" } }],
    } });
    let kubectl = |arguments: &[&str]| run(lab.kubectl(&["--namespace=kube-system"]).args(arguments)).result();
    eventually(|| kubectl(&["run", "cat", "--restart=Never", "--image", IMAGE, "--overrides", &spec.to_string()]));
    let said = eventually(|| {
        kubectl(&["logs", "cat"]).and_then(|said| if said.contains("an extra file") { Ok(said) } else { Err(said) })
    });
    for module in ["dumbo ", "sch_htb "] {
        assert!(said.lines().any(|line| line.starts_with(module)), "{said}");
    }
}

/// The kernel's `dummy` under another name, and so without its signature.
fn own_module(scratch: &Path) -> Vec<u8> {
    let mut module = unsigned(&kernel_module(scratch, "drivers/net/dummy.ko"));
    while let Some(at) = module.windows(5).position(|window| window == b"dummy") {
        module[at..][..5].copy_from_slice(b"dumbo");
    }
    module
}

#[test]
#[ignore = "asks the Debian mirror"]
fn todays_version_stands_in_for_a_pin_that_is_gone_unless_the_build_is_locked() {
    let copy = tempfile::tempdir().unwrap();
    program::output(Command::new("cp").args(["-r", "scripts", "mkosi"]).arg(copy.path())).unwrap();
    let pin = format!("source tpm2-tss 0.1 {} pool/main/t/tpm2-tss/tpm2-tss_0.1.orig.tar.gz\n", "0".repeat(64));
    fs::write(copy.path().join("image.lock"), pin).unwrap();
    let fetch = |locked| {
        let mut command = Command::new(copy.path().join("scripts/debian-fetch"));
        run(command.arg("source").env("CAIRN_CACHE", copy.path().join("cache")).env("CAIRN_LOCKED", locked))
    };
    let first = fetch("");
    assert!(first.text().starts_with("source tpm2-tss 4.") && first.stderr.contains("Taking today's"));
    let second = fetch("");
    assert_eq!((second.text(), &*second.stderr), (first.text(), ""));
    fetch("1").assert_fails(1, "no longer serves tpm2-tss 0.1");
}

/// conda-forge's builds, with one file for each program, as Kubernetes' own releases have.
fn others_programs() -> std::path::PathBuf {
    const PACKAGES: [&str; 3] = ["kubernetes-server==1.34.3", "kubernetes-node==1.34.3", "coredns==1.8.4"];
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/conda-fetch");
    let fetch = |folder: &std::path::Path| {
        cairn_os::program::output(std::process::Command::new(script).arg(folder).args(PACKAGES)).map(drop)
    };
    cairn_image::cache::folder("others-kubernetes", PACKAGES.concat(), fetch).unwrap()
}
