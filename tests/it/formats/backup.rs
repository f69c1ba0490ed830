//! A backup's file.

use std::fs;

use serde_json::json;

use super::workspace::sample;
use crate::cli::{assert_bad_input, cairn, json};

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/backup-v1/sample.backup");

#[test]
fn the_sample_of_version_1_opens_whole_and_in_its_own_workspace_only() {
    let workspace = sample("plain");
    let (at, bytes) = (workspace.path(), fs::read(SAMPLE).unwrap());
    fs::write(at.join("whole"), &bytes).unwrap();
    let found = json(cairn(at, "backup --check whole"));
    assert_eq!((&found["cluster"], &found["generation"], &found["keys"]), (&json!("sample"), &json!(2), &json!(1)));
    assert_eq!(found["nodes"], json!(["first", "worker"]));

    fs::write(at.join("short"), &bytes[..bytes.len() - 1]).unwrap();
    assert_bad_input(cairn(at, "backup --check short"), "damaged or cut short");
    assert_bad_input(cairn(at, "backup --check cluster.toml"), "not a backup");
    json(cairn(at, "new other --workspace other"));
    assert_bad_input(cairn(at, "backup --check whole --workspace other"), "another workspace");
}

// TEMP
#[test]
#[ignore]
fn make_sample() {
    use cairn::channel::api;
    use cairn::model::*;
    let w = sample("plain");
    let read = |name: &str| fs::read_to_string(w.path().join(name)).unwrap();
    let secrets = ClusterSecrets {
        master: read("secrets/master.secret").parse().unwrap(),
        salt: read("secrets/measurement.salt").parse().unwrap(),
    };
    let spec = ClusterFile::parse(read("cluster.toml").as_bytes())
        .unwrap()
        .into_spec(&"192.0.2.1".parse::<Endpoint>().unwrap().host);
    let record = |slot: u8, name: &str, role: api::Role| {
        let a = spec.ranges.addresses(slot.into()).unwrap();
        let h = |n: usize| format!("{:02x}", slot + 1).repeat(n);
        api::NodeRecord {
            id: h(16),
            name: name.into(),
            role: role.into(),
            phase: api::Phase::Member.into(),
            healthy: true,
            wireguard_key: h(32),
            mesh_address: a.mesh.to_string(),
            pod_range: a.pods.to_string(),
            status: Some(api::NodeStatus { external_address: format!("192.0.2.{}", slot + 1), api_ready: slot == 0 }),
            provenance: Some(api::Provenance {
                machine: h(32),
                assurance: "tpm".into(),
                image: "v1".into(),
                components: h(32),
            }),
            ..Default::default()
        }
    };
    let mut writer = cairn::cli::archive::Writer::new(Vec::new(), &secrets).unwrap();
    let header = api::BackupHeader {
        spec: Some((&spec).into()),
        pki: Some((&cairn::kube::pki::Pki::generate().unwrap()).into()),
        generation: 2,
        revision: 7,
        quorum: true,
        time: cairn::registry::now(),
        source: "first".into(),
    };
    writer.write(&api::BackupPart { header: Some(header), ..Default::default() }).unwrap();
    let entries =
        vec![api::StoredEntry { key: b"/cairn/v1/kms".into(), value: br#"{"epoch":1,"rotation":null}"#.into() }];
    writer
        .write(&api::BackupPart {
            header: None,
            records: vec![record(0, "first", api::Role::ControlPlane), record(1, "worker", api::Role::Worker)],
            entries,
            last: true,
        })
        .unwrap();
    fs::write(SAMPLE, writer.finish().unwrap()).unwrap();
}
