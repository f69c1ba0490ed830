//! Keeps the cluster autoscaler from deleting a node that has volumes.

use std::collections::BTreeMap;

use serde_json::{Value, json};

/// The autoscaler leaves a Node alone that has this annotation, whether it is idle or not ready.
const SCALE_DOWN_DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
/// Says that the leader has set the other, so that it never takes back one that somebody else has set.
const RECEIPT: &str = "cairn.io/has-volumes";

/// What a Node's annotations say.
#[derive(Clone, Copy)]
pub struct Shield {
    is_up: bool,
    is_ours: bool,
}

impl Shield {
    pub fn of(annotations: &BTreeMap<String, String>) -> Self {
        let is_up = annotations.get(SCALE_DOWN_DISABLED).is_some_and(|value| value == "true");
        Self { is_up, is_ours: annotations.contains_key(RECEIPT) }
    }

    /// A merge patch, unless the Node is as it should be.
    pub fn patch(self, has_volumes: bool) -> Option<Value> {
        let is_due = if has_volumes { !self.is_up } else { self.is_ours };
        let value = has_volumes.then_some("true");
        is_due.then(|| json!({ "metadata": { "annotations": { SCALE_DOWN_DISABLED: value, RECEIPT: value } } }))
    }
}
