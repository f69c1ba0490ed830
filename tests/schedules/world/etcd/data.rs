//! etcd's keys as a log of transactions, with Range and Txn as its `rpc.proto` describes them.

use std::collections::BTreeMap;

use super::messages::{DELETE, EQUAL, Event, KeyValue, Keys, MOD, TxnRequest};

/// An empty etcd is at revision 1, and each transaction that changes something adds one.
#[derive(Clone, Default)]
pub struct Data(Vec<Vec<Event>>);

impl Data {
    pub fn revision(&self) -> i64 {
        1 + self.0.len() as i64
    }

    /// The changes to these keys, from a revision on.
    pub fn events<'a>(&'a self, keys: &'a Keys, from: i64) -> impl Iterator<Item = &'a Event> {
        self.0.iter().flatten().filter(move |event| event.kv.mod_revision >= from && keys.contains(&event.kv.key))
    }

    pub fn range(&self, keys: &Keys) -> Vec<KeyValue> {
        let last: BTreeMap<_, _> = self.events(keys, 0).map(|event| (&event.kv.key, event)).collect();
        last.into_values().filter(|event| event.kind != DELETE).map(|event| event.kv.clone()).collect()
    }

    /// The changes, which all have one revision, or `None` if a comparison fails.
    pub fn txn(&mut self, request: TxnRequest) -> Option<Vec<Event>> {
        for compare in request.compare {
            assert_eq!((compare.target, compare.result), (MOD, EQUAL), "the double knows no other comparison");
            let found = self.range(&Keys { key: compare.key, ..Keys::default() });
            if found.first().map_or(0, |kv| kv.mod_revision) != compare.mod_revision {
                return None;
            }
        }
        let mod_revision = self.revision() + 1;
        let mut events = Vec::new();
        for operation in request.success {
            if let Some(put) = operation.put {
                events.push(Event { kind: 0, kv: KeyValue { key: put.key, mod_revision, value: put.value } });
            }
            for deleted in operation.delete.iter().flat_map(|keys| self.range(keys)) {
                events.push(Event { kind: DELETE, kv: KeyValue { key: deleted.key, mod_revision, value: Vec::new() } });
            }
        }
        assert!(!events.is_empty(), "every transaction of the registry's changes its head");
        self.0.push(events.clone());
        Some(events)
    }
}
