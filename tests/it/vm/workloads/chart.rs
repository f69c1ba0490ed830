//! The Helm chart in `tests/chart`: a StatefulSet on the worker that serves its volume through a NodePort.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use cairn_model::Secret;
use serde_json::json;

use crate::vm::cluster::{TwoNodes, UP_TIME, pods};
use crate::vm::lab::{Finished, Lab, Running, eventually, read_text, run, within};

/// As in the chart's values.
const NODE_PORT: u16 = 30080;
const NAMESPACE: &str = "--namespace=chart";
const RELEASE: &str = "files";
const POD: &str = "files-0";
const CLAIM: &str = "data-files-0";
/// For the controllers, the scheduler and the kubelet in turn.
const START_TIME: Duration = Duration::from_secs(600);

/// Adds the chart's port to whatever `cluster.toml` declares.
pub fn declare_node_port(lab: &Lab) {
    let file = lab.workspace.join("cluster.toml");
    let mut cluster: toml::Table = toml::from_str(&read_text(&file)).unwrap();
    let traffic = cluster.entry("traffic").or_insert(toml::Table::new().into()).as_table_mut().unwrap();
    let ports = traffic.entry("node_ports").or_insert(toml::Value::Array(Vec::new())).as_array_mut().unwrap();
    let port = toml::Value::Integer(NODE_PORT.into());
    if !ports.contains(&port) {
        ports.push(port);
    }
    fs::write(file, toml::to_string(&cluster).unwrap()).unwrap();
}

pub fn it_is_reached_through_the_node_port_of_each_node(nodes: &TwoNodes) {
    install(nodes);
    let word = write_word(nodes);
    await_word(nodes, &word);
}

pub fn its_volume_has_its_group_and_its_size(nodes: &TwoNodes) {
    install(nodes);
    assert_eq!(eventually(|| exec(nodes, "busybox stat -c %g /data").result()).trim(), "2000");
    let fill = |mib: u32| {
        let write = format!("dd if=/dev/zero of=/data/fill bs=1M count={mib} conv=fsync");
        exec(nodes, &format!("{write}; status=$?; busybox rm /data/fill; sync; exit $status"))
    };
    fill(20).text();
    fill(33).assert_fails(1, "No space left on device");
}

pub fn its_data_goes_with_the_claim(nodes: &TwoNodes) {
    install(nodes);
    write_word(nodes);
    let volume = nodes.get(&[NAMESPACE, "pvc", CLAIM])["spec"]["volumeName"].as_str().unwrap().to_owned();
    start_inspector(nodes);
    let on_node = || {
        let script = "busybox ls /files && cat /proc/partitions";
        run(&mut nodes.kubectl(&["exec", "--namespace=kube-system", "inspector", "--", "/bin/sh", "-c", script]))
            .result()
    };
    let before = eventually(on_node);
    assert!(before.contains(&format!("{volume}.ext4")) && before.contains("loop"), "{before}");

    run(helm(nodes).args(["uninstall", RELEASE])).text();
    run(&mut nodes.kubectl(&["delete", NAMESPACE, "pvc", CLAIM, "--wait=false"])).text();
    within(START_TIME, || {
        let left = run(&mut nodes.kubectl(&["get", "pv", &volume, "--ignore-not-found", "--output=yaml"])).result()?;
        if left.is_empty() { Ok(()) } else { Err(left) }
    });
    // A loop device would keep the deleted file's blocks.
    eventually(|| {
        let after = on_node()?;
        if after.contains(&volume) || after.contains("loop") { Err(after) } else { Ok(()) }
    });
    run(&mut nodes.kubectl(&["delete", "--namespace=kube-system", "pod", "inspector", "--wait=false"])).text();

    install(nodes);
    assert_eq!(eventually(|| exec(nodes, "busybox ls -A /data").result()), "");
}

pub fn its_data_outlives_a_reboot(nodes: &TwoNodes) {
    let TwoNodes { lab, worker, .. } = nodes;
    install(nodes);
    let word = write_word(nodes);
    let boot = || exec(nodes, "cat /proc/sys/kernel/random/boot_id").result();
    let before = eventually(boot);
    Running::start(&mut lab.cairn(&["node", "reboot", &worker.name()])).finish(UP_TIME).text();
    assert_ne!(within(START_TIME, boot), before);
    assert_eq!(eventually(|| exec(nodes, "cat /data/word").result()).trim(), word);
    await_word(nodes, &word);
    let console = read_text(&lab.cluster().console(worker));
    assert!(!console.contains("cannot close the state disk"), "{console}");
}

/// Unless it is installed. Returns once its pod is Ready.
fn install(nodes: &TwoNodes) {
    let chart = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/chart");
    let namespace = json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": "chart" } });
    eventually(|| {
        if run(helm(nodes).args(["list", "--short", "--deployed"])).result()?.contains(RELEASE) {
            return Ok(());
        }
        // Validation would have the emulated API server build an OpenAPI document. `--create-namespace` always validates.
        pods::apply(nodes, &namespace).result()?;
        let options = ["--replace", "--disable-openapi-validation"];
        run(helm(nodes).args(["install", RELEASE]).arg(&chart).args(options)).result().map(drop)
    });
    await_ready(nodes, NAMESPACE, POD);
}

/// A pod that sees the worker's volume files.
fn start_inspector(nodes: &TwoNodes) {
    let container = json!({
        "name": "inspector",
        "image": "cairn.invalid/busybox:1",
        "imagePullPolicy": "Never",
        "command": ["/bin/sleep", "86400"],
        "volumeMounts": [{ "name": "files", "mountPath": "/files", "readOnly": true }],
    });
    let pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": "inspector", "namespace": "kube-system" },
        "spec": {
            "nodeName": nodes.worker.name(),
            "hostNetwork": true,
            "terminationGracePeriodSeconds": 1,
            "containers": [container],
            "volumes": [{ "name": "files", "hostPath": { "path": "/var/lib/cairn/volumes" } }],
        },
    });
    eventually(|| pods::apply(nodes, &pod).result());
    await_ready(nodes, "--namespace=kube-system", "inspector");
}

fn await_ready(nodes: &TwoNodes, namespace: &str, pod: &str) {
    let wait = ["wait", namespace, "--for=condition=Ready", "--timeout=30s", "pod", pod];
    within(START_TIME, || run(&mut nodes.kubectl(&wait)).result());
}

/// A new one each time, so that an earlier run's does not pass for it.
fn write_word(nodes: &TwoNodes) -> String {
    let word = Secret::random().expose_hex().to_string();
    eventually(|| exec(nodes, &format!("echo {word} > /data/word")).result());
    word
}

fn await_word(nodes: &TwoNodes, word: &str) {
    for node in [&nodes.worker, &nodes.control_plane] {
        let url = format!("http://{}:{NODE_PORT}/word", node.address());
        eventually(|| {
            let mut wget = nodes.lab.on_underlay("timeout");
            wget.env_remove("http_proxy").arg("20").arg(pods::busybox()).args(["wget", "-q", "-O", "-", &url]);
            let answer = run(&mut wget).result()?;
            (answer.trim() == word).then_some(()).ok_or(format!("{url} has {answer:?}, not {word:?}"))
        });
    }
}

fn exec(nodes: &TwoNodes, script: &str) -> Finished {
    run(&mut nodes.kubectl(&["exec", NAMESPACE, POD, "--", "/bin/sh", "-c", script]))
}

fn helm(TwoNodes { lab, .. }: &TwoNodes) -> Command {
    let fetched = Path::new(env!("CARGO_MANIFEST_DIR")).join("build/bin/helm");
    assert!(fetched.exists(), "helm is missing; run `make setup`");
    let mut command = Command::new(fetched);
    command.env_clear().env("HOME", lab.scratch.path());
    command.arg("--kubeconfig").arg(lab.workspace.join("kubeconfig")).arg(NAMESPACE);
    command
}
