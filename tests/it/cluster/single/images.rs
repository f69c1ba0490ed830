//! `cairn node load` and `cairn node unload`.

use std::fs;
use std::io::Write;

use cairn_image::oci::{Image, archive};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use super::{CLUSTERS, Cluster};
use crate::support::cluster::Ran;

const NAMES: [&str; 2] = ["example.com/app:1", "example.com/app:latest"];

/// One image of several megabytes, under each of the names.
fn named(names: &[&str]) -> Vec<u8> {
    let content: Vec<u8> = (0..500_000_u32).flat_map(u32::to_le_bytes).collect();
    archive(&names.iter().map(|name| Image::new(name, &[]).file("a", content.clone(), 0o644)).collect::<Vec<_>>())
        .unwrap()
}

fn load(Cluster { lab, .. }: &Cluster, archive: &[u8]) -> Ran {
    fs::write(lab.path("archive"), archive).unwrap();
    lab.cairn(&format!("node load {} worker", lab.path("archive").display()))
}

#[test]
fn load_hands_over_the_whole_archive_gzipped_or_not() {
    let cluster @ Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let plain = named(&NAMES[..1]);
    let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
    packer.write_all(&plain).unwrap();
    let gzipped = packer.finish().unwrap();
    for archive in [&gzipped, &plain] {
        assert_eq!(load(cluster, archive).json()["images"], json!([NAMES[0]]));
        assert!(worker.imported() == plain);
    }
    load(cluster, &gzipped[..gzipped.len() - 4]).assert_failed(2, "no whole image archive");
    load(cluster, &named(&[""])).assert_failed(2, "no image in it has a full name");

    // As if the network led the worker's address to another node.
    let contacts = fs::read_to_string(lab.path("nodes.toml")).unwrap();
    fs::write(lab.path("nodes.toml"), contacts.replace(&worker.address.to_string(), &first.address.to_string()))
        .unwrap();
    let misled = load(cluster, &plain);
    fs::write(lab.path("nodes.toml"), contacts).unwrap();
    misled.assert_failed(3, "the server is not node");
}

#[test]
fn a_loaded_image_is_pinned_until_it_is_unloaded() {
    let cluster @ Cluster { lab, worker, .. } = &*CLUSTERS.shared();
    let own = "cairn.invalid/pause:1";
    let own_row = format!("{own} sha256:00 io.cri-containerd.pinned=pinned\n");
    fs::write(worker.path("images"), &own_row).unwrap();
    let held = || fs::read_to_string(worker.path("images")).unwrap();
    let loaded = load(cluster, &named(&NAMES)).json();
    let digest = held().lines().last().unwrap().split(' ').nth(1).unwrap().to_owned();
    let by_digest = format!("example.com/app@{digest}");
    assert_eq!(loaded["by_digest"], json!([by_digest]));
    let audit = lab.cairn("audit").json();
    let subject = format!("{digest} as {}", NAMES.join(" "));
    let is_it = |entry: &Value| entry["action"] == "Node/LoadImage" && entry["subject"] == subject;
    assert!(audit["entries"].as_array().unwrap().iter().any(is_it), "{audit:#}");
    for name in [NAMES[0], NAMES[1], &by_digest] {
        let is_pinned = |row: &str| row.starts_with(name) && row.ends_with("io.cri-containerd.pinned=pinned");
        assert!(held().lines().any(is_pinned), "{}", held());
    }

    let unload = |name: &str| lab.cairn(&format!("node unload {name} first worker"));
    unload(own).assert_failed(2, &format!("they have {}, {by_digest}", NAMES.join(", ")));
    assert_eq!(unload(NAMES[0]).json()["nodes"], json!(["worker"]));
    // The other name keeps the image, and so its digest and its ID.
    assert!(!held().contains(NAMES[0]) && held().lines().count() == 4, "{}", held());
    unload(NAMES[1]).json();
    assert_eq!(held(), own_row);

    // A registry's port is no tag, and a name may have a digest already.
    let (tagged, bare) = ("localhost:5000/app:1", format!("localhost:5000/bare@{digest}"));
    let loaded = load(cluster, &named(&[tagged, &bare])).json();
    assert_eq!(loaded["by_digest"], json!([format!("localhost:5000/app@{digest}"), bare]));
    unload(tagged).json();
    assert!(!held().contains("/app") && held().contains(&bare), "{}", held());
    unload(&bare).json();
    assert_eq!(held(), own_row);
}
