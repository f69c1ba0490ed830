//! Watches. Each is only a position in the shared history, so a slow one holds nothing up.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use cairn_api as api;
use cairn_api::watch_event::Event;
use cairn_model::{NodeId, Record};
use cairn_os::tasks::lock;
use futures::stream::{self, StreamExt};
use prost::bytes::Bytes;
use tokio::sync::watch::Receiver;
use tonic::Status;

use super::store::no_quorum;
use super::view::Change;
use super::{Store, View};

/// Records in one event, at about 400 bytes each.
pub const CHUNK: usize = 256;
/// Watchers at other positions than so many encode for themselves.
const MAX_POSITIONS: usize = 64;

/// Watchers of all nodes mostly want the same bytes, so each event is encoded once, until a record changes.
#[derive(Default)]
pub(super) struct Encoded {
    snapshot: OnceLock<Vec<Chunk>>,
    /// By position: the next event, and the position after it.
    changes: Mutex<HashMap<(Scope, i64), (Bytes, i64)>>,
}

/// Part of a snapshot. The first watcher that gets so far encodes it.
type Chunk = Arc<LazyLock<Bytes, Box<dyn FnOnce() -> Bytes + Send>>>;

/// What a watcher wants to know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scope {
    All,
    /// All but workers' health. To tell each node of each that falls silent would keep a busy control plane busy.
    Peers,
    One(NodeId),
}

impl Scope {
    fn covers(self, change: &Change) -> bool {
        match self {
            Self::All => true,
            Self::Peers => change.concerns_peers,
            Self::One(id) => id == change.id,
        }
    }

    /// The earliest revision that a watcher can go on from.
    fn floor(self, view: &View) -> i64 {
        if self == Self::Peers { view.peers_floor } else { view.floor }
    }
}

impl Store {
    /// Watches from after a revision or from a snapshot.
    pub async fn watch_frames(&self, scope: Scope, after: i64) -> Result<api::Frames, Status> {
        let current = self.catch_up_together().await?;
        let view = self.view();
        let (start, cursor) = if after > 0 && (scope.floor(&view)..=current).contains(&after) {
            (stream::empty().boxed(), after)
        } else {
            let chunks = stream::iter(snapshot(&view, scope)).map(|chunk| Bytes::clone(&chunk));
            let end = api::WatchEvent { revision: view.revision, event: Some(Event::SnapshotEnd(api::SnapshotEnd {})) };
            (chunks.chain(stream::iter([api::frame(&end)])).map(Ok::<Bytes, Status>).boxed(), view.revision)
        };
        let watcher = Watcher { view: self.view.subscribe(), in_sync: self.in_sync.subscribe(), scope, cursor };
        let changes = stream::try_unfold(watcher, async |mut watcher| Ok(Some((watcher.next().await?, watcher))));
        Ok(start.chain(changes).boxed())
    }
}

struct Watcher {
    view: Receiver<View>,
    in_sync: Receiver<bool>,
    scope: Scope,
    cursor: i64,
}

impl Watcher {
    async fn next(&mut self) -> Result<Bytes, Status> {
        loop {
            if let Some(frame) = frame_after(&self.view.borrow_and_update(), self.scope, &mut self.cursor)? {
                return Ok(frame);
            }
            tokio::select! {
                changed = self.view.changed() => changed.map_err(|_| no_quorum())?,
                // A control plane that is cut off would be silent, and its watchers would never look elsewhere.
                _ = self.in_sync.wait_for(|in_sync| !in_sync) => return Err(no_quorum()),
            }
        }
    }
}

fn snapshot(view: &View, scope: Scope) -> Vec<Chunk> {
    match scope {
        Scope::One(id) => view.records.get(&id).map(|record| chunk(vec![record.clone()])).into_iter().collect(),
        Scope::All | Scope::Peers => {
            let all =
                || Vec::from_iter(view.records.values().cloned()).chunks(CHUNK).map(Vec::from).map(chunk).collect();
            view.encoded.snapshot.get_or_init(all).clone()
        }
    }
}

fn chunk(records: Vec<Arc<Record>>) -> Chunk {
    Arc::new(LazyLock::new(Box::new(move || {
        let nodes = records.iter().map(|record| record.as_ref().into()).collect();
        api::frame(&api::WatchEvent { revision: 0, event: Some(Event::Chunk(api::SnapshotChunk { nodes })) })
    })))
}

/// The frame of [`changes_after`].
fn frame_after(view: &View, scope: Scope, cursor: &mut i64) -> Result<Option<Bytes>, Status> {
    let from = *cursor;
    if matches!(scope, Scope::One(_)) || view.history.back().is_none_or(|last| from >= last.revision) {
        return Ok(changes_after(view, scope, cursor)?.map(|event| api::frame(&event)));
    }
    if let Some((frame, next)) = lock(&view.encoded.changes).get(&(scope, from)).cloned() {
        *cursor = next;
        return Ok(Some(frame));
    }
    let Some(event) = changes_after(view, scope, cursor)? else { return Ok(None) };
    let (frame, mut known) = (api::frame(&event), lock(&view.encoded.changes));
    if known.len() < MAX_POSITIONS {
        known.insert((scope, from), (frame.clone(), *cursor));
    }
    Ok(Some(frame))
}

/// The next event after `cursor`, which it advances. An event holds whole revisions, and each node once.
fn changes_after(view: &View, scope: Scope, cursor: &mut i64) -> Result<Option<api::WatchEvent>, Status> {
    if *cursor < scope.floor(view) {
        return Err(Status::aborted("this watcher fell behind; watch again"));
    }
    let mut latest = BTreeMap::new();
    for change in view.history.range(view.history.partition_point(|change| change.revision <= *cursor)..) {
        if latest.len() >= CHUNK && change.revision > *cursor {
            break;
        }
        *cursor = change.revision;
        if scope.covers(change) {
            latest.insert(change.id, &change.record);
        }
    }
    if latest.is_empty() {
        return Ok(None);
    }
    let mut changes = api::Changes::default();
    for (id, record) in latest {
        match record {
            Some(record) => changes.updated.push(record.as_ref().into()),
            None => changes.removed.push(id.to_string()),
        }
    }
    Ok(Some(api::WatchEvent { revision: *cursor, event: Some(Event::Changes(changes)) }))
}

#[cfg(test)]
mod tests {
    use cairn_model::Phase;
    use proptest::prelude::*;
    use proptest::sample::Index;
    use proptest::test_runner::RngSeed;

    use super::super::Writes;
    use super::super::view::tests::{record, sample};
    use super::super::view::{Entry, HISTORY};
    use super::*;

    /// Each maps slots to a record's new health, or to its deletion. Together they may outgrow the history.
    fn transactions() -> impl Strategy<Value = Vec<BTreeMap<u32, Option<bool>>>> {
        prop::collection::vec(prop::collection::btree_map(0..600_u32, any::<Option<bool>>(), 1..Writes::BATCH), 1..140)
    }

    fn state(view: &View, only: Option<NodeId>) -> BTreeMap<String, api::NodeRecord> {
        let records = view.records.values().filter(|record| only.is_none_or(|id| id == record.id));
        records.map(|record| (record.id.to_string(), record.as_ref().into())).collect()
    }

    #[test]
    fn watchers_share_their_bytes_until_a_record_changes() {
        let mut view = View::default();
        for slot in 1..4 {
            let revision = i64::from(slot);
            view.apply(revision, Entry::Record(record(slot).id, Some(Arc::new(record(slot)))));
            let mut cursors = [0, 0];
            let [first, second] =
                cursors.each_mut().map(|cursor| frame_after(&view, Scope::All, cursor).unwrap().unwrap());
            assert_eq!((first.as_ptr(), cursors), (second.as_ptr(), [revision; 2]));
            assert_eq!(first, api::frame(&changes_after(&view, Scope::All, &mut 0).unwrap().unwrap()));

            let [first, second] = [Scope::All, Scope::Peers].map(|scope| snapshot(&view, scope).remove(0));
            assert_eq!(first.as_ptr(), second.as_ptr());
            assert_eq!(**first, **chunk((1..=slot).map(|slot| record(slot).into()).collect()));
        }
    }

    #[test]
    fn peers_hear_nothing_of_workers_health_and_do_not_fall_behind_by_it() {
        fn edit(view: &mut View, name: &str, change: impl Fn(&mut Record)) {
            let mut record = Record::clone(view.records.values().find(|record| record.name.as_str() == name).unwrap());
            change(&mut record);
            view.apply(view.revision + 1, Entry::Record(record.id, Some(Arc::new(record))));
        }
        let flip = |record: &mut Record| record.healthy = !record.healthy;
        let has_news = |view: &View, scope, mut cursor| changes_after(view, scope, &mut cursor).map(|it| it.is_some());

        let mut view = sample();
        edit(&mut view, "worker", flip);
        assert!(has_news(&view, Scope::All, 1).unwrap());
        (0..=HISTORY).for_each(|_| edit(&mut view, "worker", flip));
        assert!(has_news(&view, Scope::All, 1).is_err());
        assert!(!has_news(&view, Scope::Peers, 1).unwrap());

        let before = view.revision;
        edit(&mut view, "first", flip);
        assert!(has_news(&view, Scope::Peers, before).unwrap());
        edit(&mut view, "worker", |record| (record.healthy, record.phase) = (!record.healthy, Phase::Leaving));
        assert!(has_news(&view, Scope::Peers, before + 1).unwrap());
        (0..HISTORY).for_each(|_| edit(&mut view, "worker", flip));
        assert!(has_news(&view, Scope::Peers, before + 1).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn events_from_any_revision_lead_to_the_view(transactions in transactions(), from: Index, one: bool) {
            let only = one.then(|| record(0).id);
            let scope = only.map_or(Scope::All, Scope::One);
            let (mut view, mut copy) = (View::default(), BTreeMap::new());
            let mut cursor = from.index(transactions.len() + 1) as i64;
            let mut missed = 0;
            for (revision, transaction) in (1..).zip(transactions) {
                missed += if revision > cursor { transaction.len() } else { 0 };
                for (slot, health) in transaction {
                    let value = health.map(|healthy| Arc::new(Record { healthy, ..record(slot) }));
                    view.apply(revision, Entry::Record(record(slot).id, value));
                }
                if revision == cursor {
                    copy = state(&view, only);
                }
            }
            if missed > HISTORY {
                prop_assert_eq!(changes_after(&view, scope, &mut cursor).unwrap_err().code(), tonic::Code::Aborted);
                return Ok(());
            }
            while let Some(event) = changes_after(&view, scope, &mut cursor).unwrap() {
                let Some(Event::Changes(changes)) = event.event else { panic!("{event:?}") };
                prop_assert!(changes.updated.len() + changes.removed.len() < CHUNK + Writes::BATCH);
                copy.retain(|id, _| !changes.removed.contains(id));
                copy.extend(changes.updated.into_iter().map(|node| (node.id.clone(), node)));
                // As a watcher does that resumes elsewhere after every event.
                cursor = event.revision;
            }
            prop_assert_eq!(copy, state(&view, only));
        }
    }
}
