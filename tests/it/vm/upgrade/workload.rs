//! A StatefulSet on the worker with a word in its volume, and a Secret with the same.

use std::time::Duration;

use serde_json::json;

use crate::vm::cluster::{TwoNodes, pods};
use crate::vm::lab::{eventually, within};

const NAME: &str = "keeper";
pub const POD: &str = "keeper-0";
const WORD: &str = "granite";
/// For the controllers, the scheduler and the kubelet in turn, after the leaders' leases have run out.
const START_TIME: Duration = Duration::from_secs(900);

pub fn deploy(nodes: &TwoNodes) {
    pods::load_image(nodes);
    let mut pod = pods::pod(NAME, &nodes.worker, "sleep 86400");
    // The scheduler places it, so that it waits while the worker is cordoned.
    pod["spec"].as_object_mut().unwrap().retain(|key, _| key != "nodeName" && key != "volumes");
    let claim = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": { "storage": "32Mi" } } });
    let set = json!({
        "apiVersion": "apps/v1",
        "kind": "StatefulSet",
        "metadata": { "name": NAME },
        "spec": {
            "serviceName": NAME,
            "selector": { "matchLabels": { "app": NAME } },
            "template": { "metadata": { "labels": { "app": NAME } }, "spec": pod["spec"] },
            "volumeClaimTemplates": [{ "metadata": { "name": "data" }, "spec": claim }],
        },
    });
    eventually(|| pods::apply(nodes, &set).result());
    nodes.keep_word(NAME, WORD);
    within(START_TIME, || nodes.exec(POD, &format!("echo {WORD} > /data/word && sync")).result());
}

pub fn assert_kept(nodes: &TwoNodes) {
    let said = within(START_TIME, || nodes.exec(POD, "cat /data/word || echo none").result());
    assert_eq!((said.trim(), nodes.kept_word(NAME).trim()), (WORD, WORD));
}
