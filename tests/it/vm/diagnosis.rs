//! Diagnosis with the real kernel and kubelet: checks on the cluster of two nodes.

use std::fs;

use cairn_model::ports;
use serde_json::{Value, json};

use super::cluster::{TwoNodes, UP_TIME, pods};
use super::lab::{Running, eventually, read_text, run};

const GATE: &str = "NoSuchGate";

pub fn a_pod_scrapes_each_node(nodes: &TwoNodes) {
    for node in run(&mut nodes.lab.cairn(&["status"])).json()["nodes"].as_array().unwrap() {
        let url = format!("http://{}:{}/metrics", node["mesh_address"].as_str().unwrap(), ports::METRICS);
        let wanted = [r#"cairn_service_running{service="containerd"} 1"#, "cairn_report_gaps 0"];
        // A busy node leaves a gap for a part that takes too long.
        eventually(|| {
            let page = nodes.exec("client", &format!("wget -q -O - {url}")).result()?;
            wanted
                .iter()
                .all(|line| page.contains(line))
                .then_some(())
                .ok_or(format!("not all of {wanted:?} in {page}"))
        });
    }
}

pub fn every_service_has_a_log(nodes: &TwoNodes) {
    let name = nodes.control_plane.name();
    let api_server = format!("kube-apiserver-{name}");
    eventually(|| {
        let text = run(&mut nodes.lab.cairn(&["logs", &name, "--tail", "3"])).result()?;
        let result: Value = serde_json::from_str(&text).unwrap();
        let lines = |service: &str| result["logs"][service].as_str().map(|log| log.lines().count());
        let talkers = ["agent", "kernel", "kubelet", "containerd", "kubeadm", api_server.as_str()];
        // Under emulation etcd logs only errors.
        let is_whole =
            talkers.into_iter().all(|service| lines(service) == Some(3)) && lines(&format!("etcd-{name}")).is_some();
        is_whole.then_some(()).ok_or(text)
    });
}

/// It reboots the worker, which makes the kubelet's configuration anew.
#[test]
#[ignore = "boots two VMs, and one of them twice"]
fn status_and_logs_show_why_the_kubelet_is_broken() {
    let nodes = &TwoNodes::up();
    pods::deploy(nodes);
    let (lab, worker) = (&nodes.lab, nodes.worker.name());
    break_the_kubelet(nodes);
    let kubelet = || {
        let report = run(&mut lab.cairn(&["status", &worker])).json();
        report["services"].as_array().unwrap().iter().find(|service| service["name"] == "kubelet").unwrap().clone()
    };
    let names_the_gate = |text: &Value| text.as_str().is_some_and(|text| text.contains(GATE));
    let broken = eventually(|| {
        let kubelet = kubelet();
        if names_the_gate(&kubelet["last_words"]) { Ok(kubelet) } else { Err(kubelet.to_string()) }
    });
    // The kubelet panics on an unknown gate, and Go then exits with 2.
    assert!(broken["last_exit"] == "exit status: 2" && broken["restarts"].as_u64() > Some(0), "{broken:#}");
    let logs = run(&mut lab.cairn(&["logs", &worker, "kubelet", "--tail", "50"])).json();
    assert!(names_the_gate(&logs["logs"]["kubelet"]), "{logs:#}");

    Running::start(&mut lab.cairn(&["node", "reboot", &worker])).finish(UP_TIME).text();
    let mended = kubelet();
    assert!(mended["running"] == true && !names_the_gate(&mended["last_words"]), "{mended:#}");
    let previous = run(&mut lab.cairn(&["logs", &worker, "--previous", "--tail", "50"])).json();
    let logs = &previous["logs"];
    assert!(names_the_gate(&logs["kubelet"]) && logs["kernel"].is_string(), "{logs:#}");
    assert!(logs["agent"].as_str().unwrap().contains("asks for Reboot"), "{logs:#}");
}

/// A kubelet that starts without inotify ends, though each setting is valid.
#[test]
#[ignore = "boots two VMs"]
fn a_change_that_ends_the_kubelet_is_taken_back_and_up_follows_a_removal() {
    let TwoNodes { lab, worker, .. } = &TwoNodes::up();
    let up = || Running::start(&mut lab.cairn(&["local", "up"])).finish(UP_TIME);
    let apply = || Running::start(&mut lab.cairn(&["apply", "--yes"])).finish(UP_TIME);
    let (file, name) = (lab.workspace.join("cluster.toml"), worker.name());
    let plain = read_text(&file);
    let good = format!("{plain}\n[settings.kubelet_args]\nmax-pods = '77'\n");
    fs::write(&file, format!("{good}[settings.sysctls]\n'fs.inotify.max_user_instances' = '1'\n")).unwrap();
    apply().assert_fails(1, "worker-1: kubelet keeps ending");
    fs::write(&file, good).unwrap();
    apply().text();

    Running::start(&mut lab.cairn(&["node", "remove", &name])).finish(UP_TIME).text();
    let without = up();
    assert_eq!(without.json()["nodes"].as_array().unwrap().len(), 1);
    assert!(!without.stderr.contains("pristine"), "old console lines came as new:\n{}", without.stderr);
    Running::start(&mut lab.cairn(&["node", "reset", &worker.endpoint().to_string()])).finish(UP_TIME).text();
    assert_eq!(up().json()["nodes"][1]["name"], name);
}

fn break_the_kubelet(nodes: &TwoNodes) {
    let configuration = json!({ "apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration", "featureGates": { GATE: true } });
    // Only once, should the next boot run the pod again.
    let script = format!(
        "[ -e /data/done ] && exit; echo > /data/done; sync; \
         echo '{configuration}' > /proc/1/root/etc/kubernetes/kubelet.json; busybox killall -KILL kubelet"
    );
    let mut breaker = pods::pod(&format!("breaker-{}", std::process::id()), &nodes.worker, "");
    breaker["metadata"]["namespace"] = "kube-system".into();
    breaker["spec"]["hostPID"] = true.into();
    breaker["spec"]["restartPolicy"] = "Never".into();
    breaker["spec"]["containers"][0]["command"] = json!(["/bin/sh", "-c", script]);
    breaker["spec"]["containers"][0]["securityContext"] = json!({ "privileged": true });
    eventually(|| pods::apply(nodes, &breaker).result());
}
