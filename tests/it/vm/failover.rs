//! Three control planes and a worker. The first control plane loses power, and the cluster goes on admitting.

use std::time::Duration;

use cairn_image::local::Options;
use serde_json::Value;

use super::lab::{Lab, Running, image, run, within};

/// Four emulated machines on two cores, with room to spare.
const UP_TIME: Duration = Duration::from_secs(60 * 60);
/// Emulated nodes take minutes to give up on one another.
const SETTLE_TIME: Duration = Duration::from_secs(15 * 60);
const FIRST: &str = "control-plane-1";

#[test]
#[ignore = "boots five VMs"]
fn the_cluster_outlives_its_first_control_plane() {
    let lab = Lab::new_or_kept();
    let mut up = lab.cairn(&["local", "up", "--control-planes", "3", "--workers", "1", "--cpus", "1", "--image"]);
    let up = Running::start(up.arg(image())).finish(UP_TIME);
    eprintln!("{}", up.stderr);
    up.text();
    until_status(&lab, |status| voters_that_answer(status) == 3);

    run(&mut lab.cairn(&["local", "stop", FIRST])).text();
    until_status(&lab, |status| {
        let first = status["nodes"].as_array().unwrap().iter().find(|node| node["name"] == FIRST).unwrap();
        let new_leader = status["leader"].as_str().is_some_and(|leader| leader != FIRST);
        first["healthy"] == false && new_leader && voters_that_answer(status) == 2
    });
    within(SETTLE_TIME, || {
        run(&mut lab.kubectl(&["label", "--overwrite", "namespace", "default", "written=later"])).result()
    });

    // Not by `local up`, which would power the first control plane on again.
    let cluster = lab.prepare(Options { workers: Some(2), ..Options::default() });
    let worker = cluster.plan.nodes.last().unwrap();
    run(&mut lab.cairn(&["local", "start", &worker.name()])).text();
    let added = Running::start(lab.cairn(&["node", "add"]).arg(worker.endpoint().to_string())).finish(UP_TIME);
    eprintln!("{}", added.stderr);
    assert_eq!(added.json()["name"], "worker-2");
    let ready = ["wait", "--for=condition=Ready", "--timeout=30s", "node/worker-1", "node/worker-2"];
    within(SETTLE_TIME, || run(&mut lab.kubectl(&ready)).result());

    within(SETTLE_TIME, || Running::start(&mut lab.cairn(&["node", "remove", FIRST])).finish(SETTLE_TIME).result());
    until_status(&lab, |status| status["etcd"]["members"].as_array().unwrap().len() == 2);
    run(&mut lab.kubectl(&["get", "node", FIRST])).assert_fails(1, "NotFound");
}

fn until_status(lab: &Lab, holds: impl Fn(&Value) -> bool) {
    within(SETTLE_TIME, || {
        let status = run(&mut lab.cairn(&["status"])).result()?;
        if holds(&serde_json::from_str(&status).unwrap()) { Ok(()) } else { Err(status) }
    });
}

fn voters_that_answer(status: &Value) -> usize {
    let members = status["etcd"]["members"].as_array().unwrap().iter();
    members.filter(|member| member["reachable"] == true && member["learner"] == false).count()
}
