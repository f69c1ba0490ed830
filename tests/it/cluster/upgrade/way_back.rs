//! The old slot, after the rollout. Only the worker moves, since it has no API server to start.

use cairn_api as api;
use serde_json::json;
use tonic::Code;

use super::Cluster;
use crate::support::cluster::{Fault, assert_code};
use crate::support::netns::eventually;

pub(super) fn a_rollback_boots_the_other_slot(cluster: &Cluster) {
    let Cluster { lab, worker, old, reboots, .. } = cluster;
    reboots.borrow_mut().clear();
    assert_eq!(lab.cairn("upgrade --rollback --dry-run").json()["nodes"].as_array().unwrap().len(), 4);
    cluster.run("upgrade --rollback --role worker").json();
    assert_eq!(*reboots.borrow(), ["worker"]);
    cluster.assert_runs(worker, old);
    lab.cairn(&format!("upgrade --retire {}", old.accepted.name)).assert_failed(1, "worker runs");
}

pub(super) fn a_workers_word_does_not_count_as_an_upgrade(cluster: &Cluster) {
    let Cluster { lab, planes: [first, ..], worker, old, new, .. } = cluster;
    worker.claim_to_run(new);
    let api::GetSlotsResponse { running, components, .. } = cluster.slots(worker);
    assert_eq!(running, new.root_hash.to_string());

    assert_eq!(lab.cairn(&format!("{} --dry-run", cluster.upgrade_line())).json()["skipped"], json!(["worker"]));
    let ran = cluster.run(&cluster.upgrade_line());
    ran.assert_failed(1, "worker did not move");
    assert!(ran.stdout.contains("an image that its evidence did not show"), "{ran:#?}");
    let release = api::ReleaseNodeRequest { node_id: worker.id().to_string(), root_hash: running, components };
    assert_code(lab.run(cluster.client(first).release_node(release)), Code::Unavailable, "has not attested");
    lab.cairn(&format!("upgrade --retire {}", old.accepted.name)).assert_failed(1, "worker runs");
    worker.claim_to_run(old);
}

pub(super) fn a_slot_that_fails_attestation_is_left(cluster: &Cluster) {
    cluster.reboots.borrow_mut().clear();
    cluster.spoil_trials.set(true);
    cluster.run(&cluster.upgrade_line()).assert_failed(1, "on its old slot again");
    cluster.spoil_trials.set(false);
    assert_eq!(*cluster.reboots.borrow(), ["worker"; 2]);
    cluster.assert_runs(&cluster.worker, &cluster.old);
    eventually("the list of nodes says why", || cluster.lab.cairn("node list").text().contains("PCR 12"));
}

pub(super) fn retiring_ends_the_way_back(cluster: &Cluster) {
    let Cluster { lab, planes: [first, ..], worker, old, new, .. } = cluster;
    cluster.run(&cluster.upgrade_line()).json();
    cluster.assert_runs(worker, new);

    // Where a seal cannot be replaced, the cluster has dropped the image already, and policy.toml has not yet.
    let retire = format!("upgrade --retire {}", old.accepted.name);
    first.inject("state_disk", Fault::Fail);
    lab.cairn(&retire).assert_failed(1, "first may have kept its seal");
    first.clear("state_disk");
    assert_eq!(lab.policy().images, [old.accepted.clone(), new.accepted.clone()]);
    assert_eq!(lab.cairn("policy apply --dry-run").json()["changed"], true);

    lab.cairn(&retire).json();
    assert_eq!(lab.policy().images, std::slice::from_ref(&new.accepted));
    assert_eq!(lab.cairn("policy apply --dry-run").json()["changed"], false);
    cluster.nodes().for_each(|node| assert_eq!(cluster.slots(node).other, "", "{}", node.name));
    lab.cairn("upgrade --rollback").assert_failed(2, "nothing to roll back");
}

pub(super) fn a_retired_image_gets_no_disk_key(Cluster { lab, worker, old, .. }: &Cluster) {
    worker.power_off();
    worker.replace_boot_disk(old);
    lab.boot_from_disk(worker, false);
    worker.await_console("the disk key was refused");
    assert_eq!(worker.calls(), [""; 0]);
}
