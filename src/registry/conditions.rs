//! How each node fares, by its own word. It comes with the heartbeats, and stays in memory.

use std::collections::{HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cairn_api::{self as api, HeardCondition, NodeCondition};
use cairn_model::text::printable;
use cairn_model::{Invalid, NodeId, Record};

/// Enough for the message with which a kubelet exits.
const MAX_CAUSE_CHARS: usize = 600;

/// What one control plane has heard.
#[derive(Default)]
pub struct Conditions(Mutex<HashMap<NodeId, Last>>);

struct Last {
    at: Instant,
    spec_version: u64,
    condition: Option<NodeCondition>,
}

/// What several have heard.
#[derive(Default)]
pub struct Heard {
    /// The nodes that had the version that was asked about in force. For version 0, that is all who were heard.
    pub holders: HashSet<NodeId>,
    /// The latest of each node.
    pub conditions: HashMap<NodeId, HeardCondition>,
}

impl Conditions {
    pub fn hear(&self, id: NodeId, spec_version: u64, mut condition: Option<NodeCondition>) {
        // The text is untrusted: a worker may have been taken over.
        for text in condition.iter_mut().flat_map(|condition| [&mut condition.fault, &mut condition.unfinished]) {
            *text = printable(&format!("{text:.MAX_CAUSE_CHARS$}").replace(['\n', '\t'], " "));
        }
        self.nodes().insert(id, Last { at: Instant::now(), spec_version, condition });
    }

    pub fn forget(&self, id: NodeId) {
        self.nodes().remove(&id);
    }

    /// Of the nodes that were heard within `limit`.
    pub fn list(&self, version: u64, limit: Duration) -> api::ListSpecHoldersResponse {
        let mut list = api::ListSpecHoldersResponse::default();
        for (id, last) in self.nodes().iter().filter(|(_, last)| last.at.elapsed() <= limit) {
            if last.spec_version >= version {
                list.node_ids.push(id.to_string());
            }
            if last.condition.is_some() {
                let age = last.at.elapsed().as_millis().try_into().unwrap_or(u64::MAX);
                list.conditions.insert(id.to_string(), HeardCondition { condition: last.condition.clone(), age });
            }
        }
        list
    }

    fn nodes(&self) -> MutexGuard<'_, HashMap<NodeId, Last>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Heard {
    pub fn add(&mut self, list: api::ListSpecHoldersResponse) -> Result<(), Invalid> {
        self.holders.extend(api::fields::<NodeId>("node_ids", &list.node_ids)?);
        for (id, heard) in list.conditions {
            let id = api::field("conditions", &id)?;
            if self.conditions.get(&id).is_none_or(|known| heard.age < known.age) {
                self.conditions.insert(id, heard);
            }
        }
        Ok(())
    }

    pub fn condition(&self, id: NodeId) -> Option<&NodeCondition> {
        self.conditions.get(&id)?.condition.as_ref()
    }

    /// What keeps a node that sends heartbeats from doing its work.
    pub fn problem(&self, record: &Record) -> Option<String> {
        let NodeCondition { unfinished, fault, .. } = self.condition(record.id)?;
        if !unfinished.is_empty() {
            return Some(format!("it has not finished its boot: {unfinished}"));
        }
        if !fault.is_empty() {
            return Some(fault.clone());
        }
        let lacks_api = record.is_control_plane() && record.status().is_some_and(|status| !status.api_ready);
        lacks_api.then(|| "its API server is not ready".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NODE: NodeId = NodeId([1; 16]);

    #[test]
    fn the_latest_word_counts_and_is_one_short_line() {
        let list = |fault: &str, age: u64| {
            let conditions = Conditions::default();
            conditions.hear(NODE, 0, Some(NodeCondition { fault: fault.into(), ..Default::default() }));
            let mut list = conditions.list(0, Duration::MAX);
            list.conditions.values_mut().for_each(|heard| heard.age = age);
            list
        };
        let mut heard = Heard::default();
        for (fault, age) in [("earlier", 9), (&*"a\n".repeat(9999), 1), ("earliest", 20)] {
            heard.add(list(fault, age)).unwrap();
        }
        assert_eq!(heard.condition(NODE).unwrap().fault, "a ".repeat(MAX_CAUSE_CHARS / 2));
    }
}
