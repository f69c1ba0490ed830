//! The audit log, as it lies on a state disk.

use std::fs;
use std::path::Path;

use cairn_host::journal::Journal;
use cairn_host::tags::Tags;
use cairn_model::{AuditEntry, Secret};
use serde_json::Value;

const SAMPLE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/samples/audit-log-v1/audit");
/// With the number of its lines.
const PARTS: [(&str, usize); 5] = [("owner", 8), ("admins", 2), ("admissions", 1), ("members", 1), ("refusals", 2)];

#[tokio::test]
async fn the_sample_of_version_1_opens_whole_and_goes_on() {
    let disk = tempfile::tempdir().unwrap();
    let tags = Tags::new(&Secret::random());
    let journal = Journal::new(disk.path().into(), tags.clone()).unwrap();
    for (part, count) in PARTS {
        let stored = fs::read_to_string(Path::new(SAMPLE).join(part)).unwrap();
        let file = disk.path().join(part);
        fs::write(&file, &stored).unwrap();
        // That release set no tags, so a node adopts its files at the first boot after the upgrade.
        tags.adopt(&file).unwrap();

        let read = journal.read(part).unwrap();
        assert_eq!(read, stored);
        assert_eq!(read.lines().count(), count, "{part}");
        read.lines().for_each(assert_opens_whole);

        journal.append(part, "a later entry".into()).await.unwrap();
        assert_eq!(journal.read(part).unwrap(), stored + "a later entry\n");
    }
}

/// An entry has a default for every field, so it would also open if a field had been renamed.
fn assert_opens_whole(line: &str) {
    let stored: Value = serde_json::from_str(line).unwrap();
    let opened = serde_json::to_value(serde_json::from_str::<AuditEntry>(line).unwrap()).unwrap();
    for (field, value) in stored.as_object().unwrap() {
        assert_eq!(opened[field], *value, "{field} of {line}");
    }
}
