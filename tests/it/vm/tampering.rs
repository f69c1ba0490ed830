//! A member whose PCR is extended after it has joined.

use std::fs;
use std::time::Duration;

use cairn_attest::Policy;
use cairn_image::oci;
use cairn_image::tools::Tools;
use cairn_kube::labels::{ASSURANCE, FAILED, IMAGE};
use serde_json::json;

use super::lab::{Lab, Running, eventually, image, run};

const UP_TIME: Duration = Duration::from_secs(25 * 60);
const INTERVAL: Duration = Duration::from_secs(20);
const POD_IMAGE: &str = "cairn.invalid/extend-pcr:1";

#[test]
#[ignore = "boots two VMs"]
fn a_member_that_is_tampered_with_is_tainted() {
    let lab = Lab::new_or_kept();
    Running::start(lab.cairn(&["local", "up", "--image"]).arg(image())).finish(UP_TIME).json();
    an_extended_pcr_taints_its_node(&lab, "worker-1");
}

/// `node` is a worker. It is left failed, with its pods evicted.
pub fn an_extended_pcr_taints_its_node(lab: &Lab, node: &str) {
    let path = lab.workspace.join("policy.toml");
    let mut policy = Policy::parse(&fs::read(&path).unwrap()).unwrap();
    policy.reattestation.interval = INTERVAL;
    fs::write(&path, policy.to_toml()).unwrap();
    run(&mut lab.cairn(&["policy", "apply"])).json();
    let await_marks = |failed: bool| {
        eventually(|| {
            let found = run(&mut lab.kubectl(&["get", "--output=json", "node", node])).json();
            let labelled = [ASSURANCE, IMAGE].map(|key| found["metadata"]["labels"][key].is_string());
            let tainted = found["spec"]["taints"].as_array().into_iter().flatten().any(|taint| taint["key"] == FAILED);
            if labelled == [!failed; 2] && tainted == failed { Ok(()) } else { Err(found.to_string()) }
        });
    };
    await_marks(false);
    run(&mut lab.cairn(&["verify", node])).json();

    extend_from_a_pod(lab, node);
    await_marks(true);
    let verdict = run(&mut lab.cairn(&["verify", node]));
    let said = format!("{}{}", String::from_utf8_lossy(&verdict.stdout), verdict.stderr);
    assert!(verdict.status == Some(3) && said.contains("does not explain PCR 15"), "{said}");
}

fn extend_from_a_pod(lab: &Lab, node: &str) {
    let busybox = fs::read(Tools::ensure(&|_| ()).unwrap().path("usr/bin/busybox")).unwrap();
    let image = oci::Image::new(POD_IMAGE, &["/bin/sh"]).env("PATH=/bin").file("bin/busybox", busybox, 0o755);
    let image = image.symlink("bin/sh", "busybox").symlink("bin/dd", "busybox").file("command", pcr_extend(15), 0o644);
    let archive = lab.scratch.path().join("extend-pcr.tar");
    fs::write(&archive, oci::archive(&[image]).unwrap()).unwrap();
    run(lab.cairn(&["local", "load"]).arg(archive)).text();

    // The device takes a command in one write, and gives the reply on the same descriptor.
    let script = "exec 3<>/dev/tpmrm0 && dd if=/command bs=4096 >&3 && dd of=/reply bs=4096 count=1 <&3";
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "generateName": "extend-pcr-", "namespace": "kube-system" },
        "spec": {
            "nodeName": node,
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "containers": [{
                "name": "extend",
                "image": POD_IMAGE,
                "imagePullPolicy": "Never",
                "command": ["/bin/sh", "-c", script],
                "securityContext": { "privileged": true },
            }],
        },
    });
    let file = lab.scratch.path().join("extend-pcr.json");
    fs::write(&file, pod.to_string()).unwrap();
    eventually(|| run(lab.kubectl(&["create", "--validate=false", "--filename"]).arg(&file)).result());
}

/// TPM2_PCR_Extend with an empty password and one SHA-256 digest.
fn pcr_extend(pcr: u32) -> Vec<u8> {
    let (with_sessions, code, password_session, sha256) = (0x8002_u16, 0x182_u32, 0x4000_0009_u32, 0x000b_u16);
    // After its handle: an empty nonce, no attributes and an empty password.
    let session = [&password_session.to_be_bytes()[..], &[0; 5]].concat();
    let digests = [&1_u32.to_be_bytes()[..], &sha256.to_be_bytes(), &[0x5a; 32]].concat();
    let length = |bytes: usize| u32::try_from(bytes).unwrap().to_be_bytes();
    let rest = [&code.to_be_bytes()[..], &pcr.to_be_bytes(), &length(session.len()), &session, &digests].concat();
    [&with_sessions.to_be_bytes()[..], &length(6 + rest.len()), &rest].concat()
}
