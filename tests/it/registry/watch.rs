use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use cairn_api::watch_event::Event;
use cairn_api::{FRAME_HEADER, Frames, WatchEvent};
use cairn_model::{NodeId, Phase, Record};
use cairn_registry::watch::{CHUNK, Scope};
use cairn_registry::{Store, Writes};
use etcd_client::CompactionOptions;
use futures::{FutureExt, StreamExt};
use prost::Message;
use tonic::{Code, Status};

use super::lab::*;

#[test]
fn a_watch_gives_a_snapshot_in_chunks_then_changes_and_resumes_at_another_store() {
    let lab = Lab::new(1);
    lab.run(async {
        let (store, other) = (lab.store(0).await, lab.store(0).await);
        put_all(&store, 0..600).await;
        let mut watcher = Watcher::start(&store, Scope::All).await;
        put(&store, record(600)).await;
        assert_eq!(watcher.take(5).await, ["chunk 256", "chunk 256", "chunk 88", "end", "+1 -0"]);
        write(&store, |_, writes| writes.delete(id(7))).await;
        assert_eq!(watcher.take(1).await, ["+0 -1"]);
        assert_eq!(watcher.records, records(&store).await);

        put_all(&store, 601..1101).await;
        watcher.resume(&other).await;
        assert_eq!(watcher.take(2).await, ["+300 -0", "+200 -0"], "an event ends with the revision that fills it");
        assert_eq!(watcher.records, records(&store).await);

        // A Store that started later has none of this history, and no Store has that of another etcd.
        put(&store, record(7)).await;
        for (store, revision) in [(lab.store(0).await, watcher.revision), (other, i64::MAX)] {
            watcher.revision = revision;
            watcher.resume(&store).await;
            assert_eq!(watcher.take(1101_usize.div_ceil(CHUNK) + 1).await.last().unwrap(), "end");
            assert_eq!(watcher.records, records(&store).await);
        }
    });
}

#[test]
fn a_watch_on_an_absent_node_waits_for_it_and_hears_of_no_other() {
    let lab = Lab::new(1);
    lab.run(async {
        let store = lab.store(0).await;
        put(&store, record(0)).await;
        let mut watcher = Watcher::start(&store, Scope::One(id(2))).await;
        assert_eq!(watcher.take(1).await, ["end"]);
        put(&store, record(1)).await;
        assert!(watcher.events.next().now_or_never().is_none());
        put_all(&store, 2..4).await;
        assert_eq!(watcher.take(1).await, ["+1 -0"]);
        assert_eq!(watcher.records[&id(2)], record(2));
        write(&store, |_, writes| (0..4).for_each(|number| writes.delete(id(number)))).await;
        assert_eq!(watcher.take(1).await, ["+0 -1"]);
    });
}

#[test]
fn a_watcher_that_never_reads_is_dropped_and_delays_nobody() {
    let lab = Lab::new(1);
    lab.run(async {
        let store = lab.store(0).await;
        let (mut slow, mut quick) =
            (Watcher::start(&store, Scope::All).await, Watcher::start(&store, Scope::All).await);
        assert_eq!([slow.take(1).await, quick.take(1).await], [["end"], ["end"]]);
        // More changes than the history holds.
        for _ in 0..42 {
            put_all(&store, 0..100).await;
            assert_eq!(quick.take(1).await, ["+100 -0"]);
        }
        assert_status(&slow.next().await.unwrap_err(), Code::Aborted, "fell behind");
        slow.resume(&store).await;
        assert_eq!(slow.take(2).await, ["chunk 100", "end"]);
        assert_eq!(slow.records, quick.records);
    });
}

#[test]
fn a_store_that_was_cut_off_recovers_from_compaction() {
    let lab = Lab::new(1);
    let host = lab.network.host("10.64.255.2/16");
    lab.run(async {
        let departed = Arc::new(Mutex::new(Vec::new()));
        let heard = departed.clone();
        let (store, cut_off) =
            (lab.store(0).await, lab.store_on(&host, 0, move |id| heard.lock().unwrap().push(id)).await);
        put_all(&store, 0..3).await;
        put(&store, Record { phase: Phase::Leaving, ..record(0) }).await;
        until("the departure is heard", || async { *departed.lock().unwrap() == [id(0)] }).await;
        let mut watcher = Watcher::start(&cut_off, Scope::All).await;
        assert_eq!(watcher.take(2).await, ["chunk 3", "end"]);

        // The restart ends its watch on etcd, which would otherwise deliver everything late.
        lab.kill(0);
        host.cut();
        lab.start(0, 1, "existing");
        write(&store, |_, writes| writes.delete(id(1))).await;
        put(&store, record(3)).await;
        let revision = store.catch_up().await.unwrap();
        lab.client(0).await.compact(revision, Some(CompactionOptions::new().with_physical())).await.unwrap();
        host.restore();

        assert_eq!(records(&cut_off).await, records(&store).await);
        until("the missed departure is heard", || async { departed.lock().unwrap().contains(&id(1)) }).await;
        assert!(!departed.lock().unwrap().contains(&id(2)));
        assert_eq!(watcher.next().await.unwrap_err().code(), Code::Aborted);
        watcher.resume(&cut_off).await;
        put(&store, record(4)).await;
        assert_eq!(watcher.take(3).await, ["chunk 3", "end", "+1 -0"]);
        assert_eq!(watcher.records, records(&store).await);
    });
}

#[test]
fn loss_of_quorum_ends_watches_and_vouches_for_nobody() {
    let lab = Lab::new(2);
    lab.run(async {
        let store = lab.store(0).await;
        put(&store, record(0)).await;
        let mut watcher = Watcher::start(&store, Scope::All).await;
        watcher.take(2).await;

        lab.kill(1);
        assert_status(&watcher.next().await.unwrap_err(), Code::Unavailable, "quorum");
        let (live, watch) = tokio::join!(store.live(id(0)), store.watch_frames(Scope::All, 0));
        for status in [live.err(), watch.err(), store.require_quorum().err()] {
            assert_eq!(status.map(|status| status.code()), Some(Code::Unavailable));
        }

        lab.start(1, 2, "existing");
        put(&store, record(1)).await;
        watcher.resume(&store).await;
        assert_eq!(watcher.take(1).await, ["+1 -0"]);
    });
}

async fn put_all(store: &Store, numbers: Range<u32>) {
    for batch in numbers.map(record).collect::<Vec<_>>().chunks(Writes::BATCH) {
        write(store, |_, writes| batch.iter().for_each(|record| writes.put(record))).await;
    }
}

/// Keeps a copy, as a node does.
struct Watcher {
    events: Frames,
    scope: Scope,
    records: BTreeMap<NodeId, Record>,
    snapshot: BTreeMap<NodeId, Record>,
    revision: i64,
}

impl Watcher {
    async fn start(store: &Store, scope: Scope) -> Self {
        let events = retried(|| store.watch_frames(scope, 0)).await.unwrap();
        Self { events, scope, records: BTreeMap::new(), snapshot: BTreeMap::new(), revision: 0 }
    }

    async fn resume(&mut self, store: &Store) {
        let (scope, after) = (self.scope, self.revision);
        self.events = retried(|| store.watch_frames(scope, after)).await.unwrap();
    }

    async fn take(&mut self, count: usize) -> Vec<String> {
        let mut summaries = Vec::new();
        for _ in 0..count {
            summaries.push(self.next().await.unwrap());
        }
        summaries
    }

    /// Applies an event and sums it up.
    async fn next(&mut self) -> Result<String, Status> {
        let frame = self.events.next().await.expect("the watch ended without a status")?;
        let event = WatchEvent::decode(frame.slice(FRAME_HEADER..)).unwrap();
        let keyed = |node| Record::try_from(node).map(|record| (record.id, record)).unwrap();
        self.revision = event.revision;
        Ok(match event.event.unwrap() {
            Event::Chunk(chunk) => {
                self.snapshot.extend(chunk.nodes.iter().cloned().map(keyed));
                format!("chunk {}", chunk.nodes.len())
            }
            Event::SnapshotEnd(_) => {
                self.records = std::mem::take(&mut self.snapshot);
                "end".into()
            }
            Event::Changes(changes) => {
                self.records.extend(changes.updated.iter().cloned().map(keyed));
                self.records.retain(|id, _| !changes.removed.contains(&id.to_string()));
                format!("+{} -{}", changes.updated.len(), changes.removed.len())
            }
        })
    }
}
