//! A backup, the loss of the only control plane's disk, and a restore.

use std::fs::{self, File};

use super::cluster::{TwoNodes, UP_TIME, pods};
use super::lab::{Running, eventually, read_text, run, within};

const WORD: &str = "cairn-test-backed-up-41b7e2c90d5f";

#[test]
#[ignore = "boots two VMs several times"]
fn a_cluster_is_restored_after_the_loss_of_its_control_plane() {
    let nodes = TwoNodes::up();
    let TwoNodes { lab, control_plane, worker } = &nodes;
    pods::deploy(&nodes);
    nodes.keep_word("backed-up", WORD);
    nodes.exec("client", &format!("echo {WORD} > /data/word && sync")).text();
    let listed = |name: String| {
        let list = run(&mut lab.cairn(&["node", "list"])).json();
        list["nodes"].as_array().unwrap().iter().find(|node| node["name"] == name).unwrap().clone()
    };
    let (old_control_plane, old_worker) = (listed(control_plane.name()), listed(worker.name()));
    let file = lab.scratch.path().join("cluster.backup");
    run(lab.cairn(&["backup"]).arg(&file)).text();
    assert!(!String::from_utf8_lossy(&fs::read(&file).unwrap()).contains("kube-system"));

    run(&mut lab.cairn(&["local", "stop", &control_plane.name()])).text();
    let disk = lab.cluster().node_folder(control_plane).join("state.raw");
    let size = fs::metadata(&disk).unwrap().len();
    File::create(&disk).unwrap().set_len(size).unwrap();
    run(&mut lab.cairn(&["local", "start", &control_plane.name()])).text();

    let restored = Running::start(lab.cairn(&["restore"]).arg(&file).arg(control_plane.endpoint().to_string()));
    let restored = restored.finish(UP_TIME);
    eprintln!("{}", restored.stderr);
    assert!(restored.json()["generation"].as_u64() > Some(0) && restored.json()["node_id"] != old_control_plane["id"]);
    assert_eq!(nodes.kept_word("backed-up"), WORD);
    assert_eq!(listed(worker.name())["state"], "restored");

    let console = lab.cluster().console(worker);
    let before = read_text(&console).len();
    run(&mut lab.cairn(&["node", "approve", &worker.name()])).text();
    // It has run under the old cluster, so it reboots.
    let rebooted = || read_text(&console).split_off(before).contains("cairn: member");
    within(UP_TIME, || rebooted().then_some(()).ok_or("the worker is not back".into()));
    assert_eq!(within(UP_TIME, || nodes.exec("client", "cat /data/word").result()).trim(), WORD);
    for field in ["id", "mesh_address", "pod_range"] {
        assert_eq!(listed(worker.name())[field], old_worker[field]);
    }
    eventually(|| {
        run(&mut nodes.kubectl(&["wait", "--for=condition=Ready", "--timeout=30s", "nodes", "--all"])).result()
    });
}
