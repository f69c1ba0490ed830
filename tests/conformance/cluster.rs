//! The cluster under test: one control plane and two workers, with `conformance = true` and the registry as a mirror.

use std::path::{self, Path};
use std::time::Duration;
use std::{env, fs};

use cairn_image::local::{self, Cluster};
use cairn_model::Digest;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::lab::{Lab, Running, eventually, image, run, within};
use crate::programs::Programs;
use crate::{Options, registry};

pub const WORKERS: [&str; 2] = ["worker-1", "worker-2"];
/// For a pod to pull its images and end, under emulation on a busy host.
pub const POD_TIME: Duration = Duration::from_secs(900);
const UP_TIME: Duration = Duration::from_secs(2400);
const MEMORY_MIB: u32 = 3072;

/// A new cluster, unless one is kept: a test that was cut may have left a webhook or a taint.
pub fn up(options: &Options, uki: Digest) -> Lab {
    let workspace = path::absolute(options.output.join("conformance/cluster")).unwrap();
    let mut lab = Lab::at(workspace, TempDir::new().unwrap());
    lab.keep = options.keep;
    lab.program = Path::new(&env::var_os("CAIRN_DIST").expect("CAIRN_DIST names the folder of cairn")).join("cairn");

    let earlier = Cluster::open(&lab.workspace).ok();
    if earlier.is_some_and(|cluster| !options.keep || cluster.plan.image != Some(uki)) {
        run(&mut lab.cairn(&["local", "down"])).text();
    }
    eprintln!("Bringing up the cluster in {}", lab.workspace.display());
    let workers = Some(WORKERS.len().try_into().unwrap());
    lab.prepare(local::Options { workers, memory: Some(MEMORY_MIB), image: Some(image()), ..Default::default() });
    let file = lab.workspace.join("cluster.toml");
    let text = fs::read_to_string(&file).unwrap();
    if text.contains("conformance = false") {
        // The suite dials this address, and ignores a kubeconfig's `tls-server-name`.
        let names = format!("api_server_sans = ['{}']", lab.cluster().plan.nodes[0].address());
        let text = text.replace("conformance = false", "conformance = true").replace("api_server_sans = []", &names);
        let text = text + &registry::settings(&lab);
        fs::write(&file, text).unwrap();
    }
    Running::start(&mut lab.cairn(&["local", "up"])).finish(UP_TIME).text();
    lab
}

/// The first pull of a large layer would otherwise count against some test's time limit.
pub fn pull_common_images(lab: &Lab, programs: &Programs) {
    eprintln!("Pulling the common images");
    let mut containers = Vec::new();
    for name in ["agnhost", "nginx"] {
        let image = &programs.images_named(name)[0];
        containers.push(json!({ "name": name, "image": image, "command": ["true"] }));
    }
    std::thread::scope(|scope| {
        for node in WORKERS {
            let spec = json!({ "containers": containers });
            scope.spawn(move || run_pod(lab, node, spec, POD_TIME));
        }
    });
}

/// Runs a pod to its end, and returns the log of its first container.
pub fn run_pod(lab: &Lab, node: &str, mut spec: Value, limit: Duration) -> String {
    let kubectl = |arguments: &[&str]| run(&mut lab.kubectl(arguments)).result();
    spec["nodeName"] = node.into();
    spec["restartPolicy"] = "Never".into();
    spec["automountServiceAccountToken"] = false.into();
    let pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "generateName": "harness-" }, "spec": spec });
    let file = lab.scratch.path().join(format!("{node}.json"));
    fs::write(&file, pod.to_string()).unwrap();

    let create = ["create", "--validate=false", "--output=name", "--filename", file.to_str().unwrap()];
    let name = eventually(|| kubectl(&create));
    let name = name.trim();
    let phase = within(limit, || {
        let phase = kubectl(&["get", name, "--output=jsonpath={.status.phase}"])?;
        if ["Succeeded", "Failed"].contains(&phase.as_str()) { Ok(phase) } else { Err(format!("{name} is {phase}")) }
    });
    let log = eventually(|| kubectl(&["logs", name]));
    assert_eq!(phase, "Succeeded", "{name} on {node} said:\n{log}");
    eventually(|| kubectl(&["delete", name, "--ignore-not-found", "--wait=false"]));
    log
}
