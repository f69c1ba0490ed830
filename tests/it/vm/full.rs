//! A worker with as many pods as a kubelet takes.

use std::time::Duration;

use serde_json::{Value, json};

use super::cluster::{TwoNodes, UP_TIME, pods};
use super::lab::{Lab, Running, eventually, image, run, within};

const MAX_PODS: usize = 110;
const START_TIME: Duration = Duration::from_secs(40 * 60);

#[test]
#[ignore = "boots two VMs"]
fn a_worker_runs_110_pods() {
    let lab = Lab::new_or_kept();
    Running::start(lab.cairn(&["local", "up", "--memory=4096", "--image"]).arg(image())).finish(UP_TIME).text();
    let nodes = TwoNodes::up_in(lab);
    pods::load_image(&nodes);
    let on_worker = || {
        let list = ["get", "pods", "--all-namespaces", "--no-headers", "--field-selector=spec.nodeName=worker-1"];
        run(&mut nodes.kubectl(&list)).result()
    };
    let sleeper = |number| pods::pod(&format!("sleeper-{number}"), &nodes.worker, "sleep 86400");
    let items: Vec<Value> = (eventually(on_worker).lines().count()..MAX_PODS).map(sleeper).collect();
    eventually(|| pods::apply(&nodes, &json!({ "apiVersion": "v1", "kind": "List", "items": items })).result());
    within(START_TIME, || {
        let all = on_worker()?;
        let ready = all.lines().filter(|pod| pod.contains(" 1/1 ") && pod.contains(" Running ")).count();
        (ready == MAX_PODS).then_some(()).ok_or(all)
    });
    // Following a log takes one more inotify instance, and an exec another process.
    let last = format!("sleeper-{}", MAX_PODS - 1);
    Running::start(&mut nodes.kubectl(&["logs", "--follow", &last])).until_it_says("started");
    assert_eq!(nodes.exec(&last, "echo $((6 * 7))").text().trim(), "42");
}
