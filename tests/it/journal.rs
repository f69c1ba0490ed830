//! The files under the audit log.

use std::collections::BTreeSet;
use std::fs;

use cairn_host::journal::{FILE_BYTES, Journal};
use cairn_host::tags::Tags;
use cairn_model::Secret;
use futures::future::try_join_all;

fn text(journal: &Journal, part: &str) -> String {
    journal.read(part).unwrap()
}

#[tokio::test]
async fn a_flood_shares_syncs_and_pushes_out_only_its_own_part() {
    let folder = tempfile::tempdir().unwrap();
    let journal = Journal::new(folder.path().join("audit"), Tags::new(&Secret::random())).unwrap();
    journal.append("owner", "kept".into()).await.unwrap();
    let line = |number: usize| format!("{number:05} {}", "x".repeat(2500));
    let lines: Vec<_> = (0..5000).map(line).collect();
    let mut batches = BTreeSet::new();
    // In waves, since writers who come together have no order.
    for wave in lines.chunks(250) {
        batches.extend(try_join_all(wave.iter().map(|line| journal.append("flood", line.clone()))).await.unwrap());
    }
    let batches = batches.len();
    assert!(batches < 4000, "5,000 writers took {batches} syncs");

    let flood = text(&journal, "flood");
    assert!((FILE_BYTES..3 * FILE_BYTES).contains(&(flood.len() as u64)), "{} bytes", flood.len());
    assert!(!flood.contains("00000 ") && flood.contains(&line(4999)));
    assert_eq!(text(&journal, "owner"), "kept\n");
}

#[tokio::test]
async fn lines_follow_a_move_and_outlast_one_that_was_cut_short() {
    let (memory, disk) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let (tags, file) = (Tags::new(&Secret::random()), disk.path().join("owner"));
    fs::write(&file, tags.batch(&file, "earlier\n") + "a replayed block\ncut sh").unwrap();
    let journal = Journal::new(memory.path().into(), Tags::new(&Secret::random())).unwrap();
    journal.append("owner", "while locked".into()).await.unwrap();
    journal.move_to(disk.path(), tags.clone(), &["owner", "unused"]).unwrap();
    journal.append("owner", "later".into()).await.unwrap();

    let next = Journal::new(disk.path().into(), tags).unwrap();
    assert_eq!(text(&next, "owner"), "earlier\nwhile locked\nlater\n");
    assert_eq!(fs::read_dir(memory.path()).unwrap().count(), 0);
}
