//! Where a node is in its lifecycle.

use std::fmt;

use crate::{Description, NodeState};

/// The console, `--json` and the metrics show these words, so they never change.
const WORDS: [(NodeState, &str); 7] = [
    (NodeState::Starting, "starting"),
    (NodeState::Unprovisioned, "pristine"),
    (NodeState::Locked, "locked"),
    (NodeState::Joining, "joining"),
    (NodeState::Rejoining, "rejoining"),
    (NodeState::Member, "member"),
    (NodeState::Removed, "removed"),
];

impl fmt::Display for NodeState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(WORDS.iter().find(|(state, _)| state == self).map_or("unknown", |(_, word)| word))
    }
}

impl Description {
    /// A node of release 0.1.0, which `cairn upgrade` must still read, sends the word alone.
    pub fn node_state(&self) -> NodeState {
        match WORDS.iter().find(|(_, word)| *word == self.state) {
            Some((state, _)) if self.lifecycle() == NodeState::Unspecified => *state,
            _ => self.lifecycle(),
        }
    }
}
