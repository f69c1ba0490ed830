//! What the nodes' heartbeats tell. It stays in memory: etcd sees only the changes of health that follow from it.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use cairn_api::{self as api, HeardCondition, NodeCondition};
use cairn_model::text::printable;
use cairn_model::{Invalid, NodeId, Record};
use cairn_os::tasks::lock;
use tonic::Status;

/// A change of status is a write and an event for every node, so a node gets only so many.
const CHANGES_PER_WINDOW: u32 = 20;
const WINDOW: Duration = Duration::from_secs(60);
/// Enough for the message with which a kubelet exits.
const MAX_CAUSE_CHARS: usize = 600;

/// When each node was last heard.
#[derive(Default)]
pub struct Heartbeats(Mutex<HashMap<NodeId, Beat>>);

struct Beat {
    at: Instant,
    window: Instant,
    changes: u32,
}

impl Heartbeats {
    /// Notes that a node was heard `age` ago, here or elsewhere.
    pub fn hear(&self, id: NodeId, age: Duration) {
        let Some(at) = Instant::now().checked_sub(age) else { return };
        let mut nodes = lock(&self.0);
        let heard = nodes.entry(id).or_insert(Beat { at, window: at, changes: 0 });
        heard.at = heard.at.max(at);
    }

    pub fn count_change(&self, id: NodeId) -> Result<(), Status> {
        if let Some(heard) = lock(&self.0).get_mut(&id) {
            if heard.window.elapsed() > WINDOW {
                (heard.window, heard.changes) = (Instant::now(), 0);
            }
            if heard.changes == CHANGES_PER_WINDOW {
                let message = format!("this node is at the limit of {CHANGES_PER_WINDOW} changes of status a minute");
                return Err(Status::resource_exhausted(message));
            }
            heard.changes += 1;
        }
        Ok(())
    }

    pub fn forget(&self, id: NodeId) {
        lock(&self.0).remove(&id);
    }

    /// How long ago each node was heard, for those heard within `limit`.
    pub fn ages(&self, limit: Duration) -> HashMap<NodeId, Duration> {
        lock(&self.0).iter().map(|(id, heard)| (*id, heard.at.elapsed())).filter(|(_, age)| *age <= limit).collect()
    }
}

/// How each node fares, by its own word to this control plane.
#[derive(Default)]
pub struct Conditions(Mutex<HashMap<NodeId, Last>>);

struct Last {
    at: Instant,
    spec_version: u64,
    condition: Option<NodeCondition>,
}

/// The conditions that several control planes have heard.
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
        lock(&self.0).insert(id, Last { at: Instant::now(), spec_version, condition });
    }

    pub fn forget(&self, id: NodeId) {
        lock(&self.0).remove(&id);
    }

    /// Of the nodes that were heard within `limit`.
    pub fn list(&self, version: u64, limit: Duration) -> api::ListSpecHoldersResponse {
        let mut list = api::ListSpecHoldersResponse::default();
        for (id, last) in lock(&self.0).iter().filter(|(_, last)| last.at.elapsed() <= limit) {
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
    fn the_latest_heartbeat_counts() {
        let heartbeats = Heartbeats::default();
        heartbeats.hear(NODE, WINDOW * 2);
        assert!(heartbeats.ages(WINDOW).is_empty());
        heartbeats.hear(NODE, Duration::ZERO);
        heartbeats.hear(NODE, WINDOW * 2);
        heartbeats.hear(NODE, Duration::MAX);
        assert!(heartbeats.ages(WINDOW).contains_key(&NODE));
    }

    #[test]
    fn changes_of_status_are_limited() {
        let heartbeats = Heartbeats::default();
        heartbeats.hear(NODE, Duration::ZERO);
        (0..CHANGES_PER_WINDOW).for_each(|_| heartbeats.count_change(NODE).unwrap());
        assert_eq!(heartbeats.count_change(NODE).unwrap_err().code(), tonic::Code::ResourceExhausted);
    }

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
