//! What must not begin.

use std::fs;

use cairn_api as api;
use cairn_slots::{Manifest, Payload};
use nix::sys::signal::Signal;
use tonic::Code;

use super::Cluster;
use crate::support::cluster::assert_code;
use crate::support::netns::eventually;

pub(super) fn a_dry_run_and_a_wrong_version_change_nothing(cluster: &Cluster) {
    let Cluster { lab, old, new, .. } = cluster;
    let policy = fs::read(lab.path("policy.toml")).unwrap();
    let plan = lab.cairn(&format!("{} --dry-run", cluster.upgrade_line())).json();
    let rows = plan["nodes"].as_array().unwrap();
    assert_eq!(rows.iter().map(|row| &row["name"]).collect::<Vec<_>>(), ["first", "second", "third", "worker"]);
    assert!(rows.iter().all(|row| row["from"] == old.accepted.name && row["to"] == new.accepted.name), "{plan}");

    let far = lab.disk_image("far", "v1.39.0").path;
    lab.cairn(&format!("upgrade {}", far.display())).assert_failed(2, "one minor version at a time");
    lab.cairn(&format!("upgrade {} --role worker", far.display())).assert_failed(2, "the control planes first");
    let older_etcd = lab.disk_image_with_etcd("older-etcd", "v1.37.99", "3.6.18").path;
    lab.cairn(&format!("upgrade {}", older_etcd.display())).assert_failed(2, "etcd cannot go from 3.7.5 to 3.6.18");
    arguments_that_are_not_in_force_stop_a_minor_upgrade(cluster);
    assert_eq!(fs::read(lab.path("policy.toml")).unwrap(), policy);
    assert_eq!(lab.cairn("policy apply --dry-run").json()["changed"], false);
    assert!(!lab.path("backups").exists());
}

fn arguments_that_are_not_in_force_stop_a_minor_upgrade(Cluster { lab, .. }: &Cluster) {
    let line = format!("upgrade {} --dry-run", lab.disk_image("next", "v1.38.0").path.display());
    lab.cairn(&line).json();
    let written = fs::read_to_string(lab.path("cluster.toml")).unwrap();
    fs::write(lab.path("cluster.toml"), format!("{written}\n[settings.kubelet_args]\nmax-pods = '77'\n")).unwrap();
    lab.cairn(&line).assert_failed(2, "run `cairn apply` first");
    fs::write(lab.path("cluster.toml"), written.replace("v1.37.", "v1.36.")).unwrap();
    lab.cairn(&line).assert_failed(2, "the last upgrade has not finished");
    fs::write(lab.path("cluster.toml"), written).unwrap();
}

pub(super) fn a_damaged_stream_is_never_booted(cluster: &Cluster) {
    let Cluster { lab, worker, new, .. } = cluster;
    let payload = Payload::open(&new.path, new.root_hash).unwrap();
    let Manifest { lengths: [root_bytes, verity_bytes, uki_bytes], digest, .. } = payload.manifest;
    let (root_hash, digest) = (new.root_hash.to_string(), digest.to_string());
    let manifest = api::SlotManifest { root_hash: root_hash.clone(), root_bytes, verity_bytes, uki_bytes, digest };
    let mut requests = vec![api::WriteSlotRequest { manifest: Some(manifest), chunk: Vec::new() }];
    requests.extend(payload.into_chunks().map(|chunk| api::WriteSlotRequest { manifest: None, chunk: chunk.unwrap() }));
    requests[1].chunk[0] ^= 1;

    let mut client = cluster.client(worker);
    let written = lab.run(client.write_slot(futures::stream::iter(requests)));
    assert_code(written, Code::InvalidArgument, "not the one that was announced");
    let boot = api::BootSlotRequest { root_hash, boot_id: cluster.slots(worker).boot_id };
    assert_code(lab.run(client.boot_slot(boot)), Code::FailedPrecondition, "does not hold this image");
    let retire = api::RetireSlotRequest { root_hash: cluster.old.root_hash.to_string() };
    assert_code(lab.run(client.retire_slot(retire)), Code::FailedPrecondition, "runs the image");
}

pub(super) fn no_control_plane_reboots_while_etcd_cannot_spare_it(cluster: &Cluster) {
    let Cluster { lab, planes: [first, _, third], .. } = cluster;
    third.signal(Some("etcd"), Signal::SIGSTOP);
    let client = lab.start(&cluster.upgrade_line());
    // The cluster refuses too, for the case that the member is lost after the plan is made.
    eventually("the cluster refuses to spare a control plane", || {
        let held = lab.run(cluster.client(first).hold_node(api::HoldNodeRequest { node_id: first.id().to_string() }));
        held.unwrap_err().message().contains("would lose quorum")
    });
    client.finish().assert_failed(1, "would lose quorum");
    assert!(!lab.path("backups").exists());
    third.signal(Some("etcd"), Signal::SIGCONT);
    eventually("the member has caught up", || cluster.slots(third).not_ready.is_empty());
}
