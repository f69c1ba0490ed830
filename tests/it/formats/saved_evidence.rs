//! The file of `cairn verify --save`.

use std::fs;
use std::path::Path;

use cairn_attest::Policy;
use cairn_channel::archive::{self, Visit};
use cairn_model::Digest;
use serde_json::Value;
use tempfile::TempDir;

use crate::cli::{cairn, json};

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/saved-evidence-v1");

#[test]
fn the_sample_of_version_1_gives_the_report_that_its_release_gave() {
    let sample = Path::new(SAMPLE);
    let then: Value = serde_json::from_slice(&fs::read(sample.join("report.json")).unwrap()).unwrap();
    let now = json(cairn(sample, "verify --all --policy policy.toml --saved cluster.evidence"));
    assert_eq!(now["verified"], true);
    assert_eq!(now["nodes"].as_array().unwrap().len(), 2);
    assert_has(&now["nodes"], &then["nodes"], "nodes");
    assert_has(&now["cluster"], &then["cluster"], "cluster");
    assert_eq!(now["saved"]["time"], then["saved"]["time"]);
}

#[test]
fn a_report_gives_the_code_of_each_refusal() {
    let (sample, folder) = (Path::new(SAMPLE), TempDir::new().unwrap());
    fs::copy(sample.join("cluster.evidence"), folder.path().join("saved")).unwrap();
    let mut policy = Policy::parse(&fs::read(sample.join("policy.toml")).unwrap()).unwrap();
    policy.images.iter_mut().for_each(|image| image.measurements.uki = Digest::ZERO);
    fs::write(folder.path().join("policy.toml"), policy.to_toml()).unwrap();

    let output = cairn(folder.path(), "verify --policy policy.toml --saved saved");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(3));
    assert_eq!([&report["error"]["code"], &report["nodes"][0]["code"]], ["wrong-image"; 2]);
}

/// A field that is no longer known would be skipped, and be missing from what is written.
#[test]
fn the_sample_of_version_1_opens_whole() {
    let file = fs::read(Path::new(SAMPLE).join("cluster.evidence")).unwrap();
    let visits: Vec<Visit> = archive::read(&file).unwrap().map(Result::unwrap).collect();
    assert!(archive::write(&visits).unwrap() == file);
}

/// A later release may report more fields.
fn assert_has(now: &Value, then: &Value, place: &str) {
    match then {
        Value::Object(fields) => {
            fields.iter().for_each(|(key, then)| assert_has(&now[key], then, &format!("{place}.{key}")))
        }
        Value::Array(items) => {
            assert_eq!(now.as_array().map(Vec::len), Some(items.len()), "{place}");
            items.iter().enumerate().for_each(|(at, then)| assert_has(&now[at], then, &format!("{place}.{at}")));
        }
        _ => assert_eq!(now, then, "{place}"),
    }
}
