//! Events as they go on the wire. Watchers of all nodes mostly want the same bytes, so each is encoded once.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use cairn_api as api;
use cairn_api::watch_event::Event;
use cairn_model::Record;
use prost::bytes::Bytes;
use tonic::Status;

use super::View;
use super::watch::{CHUNK, Scope, changes_after};

/// Watchers at other positions than so many encode for themselves.
const MAX_POSITIONS: usize = 64;

#[derive(Default)]
pub struct Encoded(Mutex<Cache>);

/// Holds for one state of the records.
#[derive(Default)]
struct Cache {
    /// The history's floor, and its last revision.
    state: (i64, i64),
    snapshot: Option<Vec<Arc<Chunk>>>,
    /// By position: the next event, and the position after it.
    changes: HashMap<(Scope, i64), (Bytes, i64)>,
}

/// Part of a snapshot. The first watcher that gets so far encodes it.
pub struct Chunk {
    records: Vec<Arc<Record>>,
    frame: OnceLock<Bytes>,
}

impl Encoded {
    pub fn snapshot(&self, view: &View, scope: Scope) -> Vec<Arc<Chunk>> {
        match scope {
            Scope::One(id) => chunks(view.records.get(&id).cloned().into_iter().collect()),
            Scope::All | Scope::Peers => {
                let all = || chunks(view.records.values().cloned().collect());
                self.cache(view).snapshot.get_or_insert_with(all).clone()
            }
        }
    }

    /// The frame of [`changes_after`].
    pub fn changes_after(&self, view: &View, scope: Scope, cursor: &mut i64) -> Result<Option<Bytes>, Status> {
        let from = *cursor;
        if matches!(scope, Scope::One(_)) || from >= last_change(view) {
            return Ok(changes_after(view, scope, cursor)?.map(|event| api::frame(&event)));
        }
        if let Some((frame, next)) = self.cache(view).changes.get(&(scope, from)).cloned() {
            *cursor = next;
            return Ok(Some(frame));
        }
        let Some(event) = changes_after(view, scope, cursor)? else { return Ok(None) };
        let (frame, mut cache) = (api::frame(&event), self.cache(view));
        if cache.changes.len() < MAX_POSITIONS {
            cache.changes.insert((scope, from), (frame.clone(), *cursor));
        }
        Ok(Some(frame))
    }

    fn cache(&self, view: &View) -> MutexGuard<'_, Cache> {
        let mut cache = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let state = (view.floor, last_change(view));
        if cache.state != state {
            *cache = Cache { state, ..Cache::default() };
        }
        cache
    }
}

impl Chunk {
    pub fn frame(&self) -> Bytes {
        let encode = || {
            let nodes = self.records.iter().map(|record| record.as_ref().into()).collect();
            api::frame(&api::WatchEvent { revision: 0, event: Some(Event::Chunk(api::SnapshotChunk { nodes })) })
        };
        self.frame.get_or_init(encode).clone()
    }
}

fn chunks(records: Vec<Arc<Record>>) -> Vec<Arc<Chunk>> {
    records.chunks(CHUNK).map(|records| Arc::new(Chunk { records: records.to_vec(), frame: OnceLock::new() })).collect()
}

fn last_change(view: &View) -> i64 {
    view.history.back().map_or(view.floor, |change| change.revision)
}

#[cfg(test)]
mod tests {
    use super::super::view::Entry;
    use super::super::view::tests::record;
    use super::*;

    #[test]
    fn watchers_share_their_bytes_until_a_record_changes() {
        let (mut view, encoded) = (View::default(), Encoded::default());
        for slot in 1..4 {
            let revision = i64::from(slot);
            view.apply(revision, Entry::Record(record(slot).id, Some(Arc::new(record(slot)))));
            let mut cursors = [0, 0];
            let [first, second] =
                cursors.each_mut().map(|cursor| encoded.changes_after(&view, Scope::All, cursor).unwrap().unwrap());
            assert_eq!((first.as_ptr(), cursors), (second.as_ptr(), [revision; 2]));
            assert_eq!(first, api::frame(&changes_after(&view, Scope::All, &mut 0).unwrap().unwrap()));

            let [first, second] = [Scope::All, Scope::Peers].map(|scope| encoded.snapshot(&view, scope).remove(0));
            assert_eq!((first.frame().as_ptr(), first.records.len()), (second.frame().as_ptr(), slot as usize));
        }
    }
}
