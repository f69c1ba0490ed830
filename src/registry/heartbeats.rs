//! When each node was last heard. It stays in memory: etcd sees only the changes of health that follow from it.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use cairn_model::NodeId;
use tonic::Status;

/// A change of status is a write and an event for every node, so a node gets only so many.
const CHANGES_PER_WINDOW: u32 = 20;
const WINDOW: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Heartbeats(Mutex<HashMap<NodeId, Heard>>);

struct Heard {
    at: Instant,
    window: Instant,
    changes: u32,
}

impl Heartbeats {
    /// Notes that a node was heard `age` ago, here or elsewhere.
    pub fn hear(&self, id: NodeId, age: Duration) {
        let Some(at) = Instant::now().checked_sub(age) else { return };
        let mut nodes = self.nodes();
        let heard = nodes.entry(id).or_insert(Heard { at, window: at, changes: 0 });
        heard.at = heard.at.max(at);
    }

    pub fn count_change(&self, id: NodeId) -> Result<(), Status> {
        if let Some(heard) = self.nodes().get_mut(&id) {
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
        self.nodes().remove(&id);
    }

    /// How long ago each node was heard, for those heard within `limit`.
    pub fn ages(&self, limit: Duration) -> HashMap<NodeId, Duration> {
        self.nodes().iter().map(|(id, heard)| (*id, heard.at.elapsed())).filter(|(_, age)| *age <= limit).collect()
    }

    fn nodes(&self) -> MutexGuard<'_, HashMap<NodeId, Heard>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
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
}
