//! A removed node's addresses, held back until every member has acknowledged the removal.
//!
//! A member that has not heard of it still routes those addresses to the removed node's key, so that node would get
//! its successor's traffic. A node acknowledges with the revision in its heartbeats, which stays in memory. An
//! operator's machine does so when it is enrolled again, which writes its record and gives it a new list of peers.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use cairn_model::{NodeId, Record};
use cairn_os::tasks::lock;
use serde::{Deserialize, Serialize};

use super::view::{HELD, set};
use super::{View, Writes};

/// Stored under the mesh address that it holds, and with it the pod range.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Hold {
    id: NodeId,
    /// Otherwise it was an operator's machine, which only nodes have as a peer.
    was_node: bool,
}

/// The holds that a [`View`] has.
#[derive(Default)]
pub struct Holds {
    /// Each with the revision of its removal.
    held: BTreeMap<Ipv4Addr, (Hold, i64)>,
    /// The revision at which each operator's machine was last enrolled.
    enrolled: BTreeMap<NodeId, i64>,
}

impl Holds {
    pub fn count(&self) -> usize {
        self.held.len()
    }

    pub(super) fn set(&mut self, address: Ipv4Addr, hold: Option<Hold>, revision: i64) {
        set(&mut self.held, address, hold.map(|hold| (hold, revision)));
    }

    pub(super) fn note_record(&mut self, id: NodeId, record: Option<&Record>, revision: i64) {
        let is_operators_machine = record.is_some_and(|record| record.node.is_none());
        set(&mut self.enrolled, id, is_operators_machine.then_some(revision));
    }
}

/// The highest revision that each node's mesh is known to have applied.
///
/// Every heartbeat repeats it, so a control plane that has just started only releases later, and never wrongly.
#[derive(Default)]
pub struct Acknowledgements(Mutex<HashMap<NodeId, i64>>);

impl Acknowledgements {
    pub fn hear(&self, id: NodeId, revision: i64) {
        let mut nodes = lock(&self.0);
        let known = nodes.entry(id).or_default();
        *known = revision.max(*known);
    }

    pub fn forget(&self, id: NodeId) {
        lock(&self.0).remove(&id);
    }

    pub fn all(&self) -> HashMap<NodeId, i64> {
        lock(&self.0).clone()
    }

    /// The members that may still have the removed node `id` as a peer.
    pub fn missing(&self, id: NodeId, view: &View) -> Vec<Arc<Record>> {
        let holds = view.holds.held.values().filter(|(hold, _)| hold.id == id);
        let Some((hold, removal)) = holds.max_by_key(|(_, removal)| removal) else { return Vec::new() };
        let mut members = self.members(view);
        members.retain(|(record, revision)| revision < removal && (hold.was_node || record.node.is_some()));
        members.into_iter().map(|(record, _)| record.clone()).collect()
    }

    /// Frees the addresses of the removals that all have acknowledged.
    pub fn release(&self, view: &View, writes: &mut Writes) {
        let members = self.members(view);
        let of_all = members.iter().map(|(_, revision)| *revision).min();
        let of_nodes = members.iter().filter(|(record, _)| record.node.is_some()).map(|(_, revision)| *revision).min();
        let acknowledged = view.holds.held.iter().filter(|(_, (hold, removal))| {
            let lowest = if hold.was_node { of_all } else { of_nodes };
            lowest.is_none_or(|lowest| lowest >= *removal)
        });
        acknowledged.take(Writes::BATCH).for_each(|(address, _)| writes.set::<Hold>(format!("{HELD}{address}"), None));
    }

    /// Each with the revision that it has acknowledged. A silent one counts too: it may be cut off, and not down.
    fn members<'a>(&self, view: &'a View) -> Vec<(&'a Arc<Record>, i64)> {
        let nodes = lock(&self.0);
        let revision = |id| nodes.get(id).or(view.holds.enrolled.get(id)).copied().unwrap_or(0);
        view.records.values().filter(|record| record.is_live()).map(|record| (record, revision(&record.id))).collect()
    }
}

/// Ends a removal: the record goes, and a hold takes over its addresses.
pub fn replace_record(id: NodeId, view: &View, writes: &mut Writes) {
    if let Some(record) = view.records.get(&id) {
        writes.delete(id);
        writes.set(format!("{HELD}{}", record.addresses.mesh), Some(&Hold { id, was_node: record.node.is_some() }));
    }
}
