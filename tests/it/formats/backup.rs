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
    assert_eq!((&found["left_out"][0], &found["volumes"]), (&json!("volume-data"), &json!([])));

    fs::write(at.join("short"), &bytes[..bytes.len() - 1]).unwrap();
    assert_bad_input(cairn(at, "backup --check short"), "damaged or cut short");
    assert_bad_input(cairn(at, "backup --check cluster.toml"), "not a backup");
    json(cairn(at, "new other --workspace other"));
    assert_bad_input(cairn(at, "backup --check whole --workspace other"), "another workspace");
}
