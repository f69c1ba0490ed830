//! Upgrades of the worker that leave it on the slot that it had.

use std::ffi::OsStr;
use std::fs;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use cairn_attest::{AcceptedImage, Policy};
use cairn_image::measure::measure;
use cairn_model::Digest;
use serde_json::Value;

use super::{console, console_since, images, start_upgrade, upgrade, workload};
use crate::vm::cluster::{TwoNodes, UP_TIME};
use crate::vm::lab::{Running, run};

const WORKERS: &str = "--role=worker";

pub fn a_power_cut_while_the_slot_is_written_is_harmless(nodes: &TwoNodes) {
    let (TwoNodes { lab, worker, .. }, image) = (nodes, attested_image(nodes));
    // Nothing else writes to it.
    let disk = lab.cluster().node_folder(worker).join("boot.qcow2");
    let modified = || fs::metadata(&disk).unwrap().modified().unwrap();
    let (before, mut client) = (modified(), start_upgrade(nodes, &[images::spare().as_os_str(), OsStr::new(WORKERS)]));
    let deadline = Instant::now() + UP_TIME;
    while modified() == before {
        if client.child.try_wait().unwrap().is_some() || Instant::now() > deadline {
            panic!("the slot was not written:\n{}", client.finish(Duration::ZERO).stderr);
        }
        sleep(Duration::from_millis(10));
    }
    client.child.kill().unwrap();
    run(&mut lab.cairn(&["local", "stop", &worker.name()])).text();
    let said = client.finish(UP_TIME).stderr;
    assert!(said.contains("to the other slot") && !said.contains("booting"), "{said}");

    Running::start(&mut lab.cairn(&["local", "start", &worker.name()])).finish(UP_TIME).text();
    // No node has moved, so this only waits for the worker, and uncordons it.
    upgrade(nodes, &["--rollback", WORKERS].map(OsStr::new)).text();
    assert_unharmed(nodes, &image);
}

pub fn an_image_that_cannot_boot_is_left(nodes: &TwoNodes) {
    falls_back(nodes, &images::unbootable(), "dm-verity");
}

pub fn an_image_that_fails_attestation_is_left(nodes: &TwoNodes) {
    let (image, path) = (images::spare(), nodes.lab.workspace.join("policy.toml"));
    // The command keeps an entry that the owner wrote.
    let mut wrong = AcceptedImage::new(measure(&image).unwrap().measurements);
    wrong.measurements.pcr11 = Digest::of("other sections");
    let mut policy = Policy::parse(&fs::read(&path).unwrap()).unwrap();
    policy.images.retain(|entry| entry.name != wrong.name);
    policy.images.push(wrong);
    fs::write(&path, policy.to_toml()).unwrap();
    falls_back(nodes, &image, "the new image was refused");
}

fn falls_back(nodes: &TwoNodes, image: &Path, cause: &str) {
    let (before, attested) = (console(nodes, &nodes.worker), attested_image(nodes));
    upgrade(nodes, &[image.as_os_str(), OsStr::new(WORKERS)]).assert_fails(1, "on its old slot again");
    let said = console_since(nodes, &nodes.worker, &before);
    assert!(said.contains(cause) && !said.contains("this slot is committed"), "{said}");
    assert_unharmed(nodes, &attested);
}

fn assert_unharmed(nodes: &TwoNodes, image: &Value) {
    assert_eq!(attested_image(nodes), *image);
    workload::assert_kept(nodes);
}

fn attested_image(nodes: &TwoNodes) -> Value {
    let list = run(&mut nodes.lab.cairn(&["node", "list"])).json();
    let row = list["nodes"].as_array().unwrap().iter().find(|row| row["name"] == nodes.worker.name()).unwrap();
    assert!(row["image"].is_string(), "{row}");
    row["image"].clone()
}
