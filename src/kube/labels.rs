//! What the leader keeps on each Node: the labels and taints for its attestation status and its groups, and the
//! annotation that keeps the autoscaler from its volumes.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use cairn_model::settings::Membership;
use cairn_model::{AttestationStatus, Digest, NodeId, Record, Settings};
use futures::StreamExt;
use http::Method;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::node_groups;
use super::objects::{Fence, Mirror, change, mirror};
use super::volumes::inventory;

// NodeRestriction keeps kubelets from labels with this prefix, and from their taints.
pub const ASSURANCE: &str = "node-restriction.kubernetes.io/cairn-assurance";
pub const IMAGE: &str = "node-restriction.kubernetes.io/cairn-image";
pub const FAILED: &str = "cairn.io/attestation-failed";
/// The autoscaler leaves a Node alone that has this annotation, whether it is idle or not ready.
const SCALE_DOWN_DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";
/// Says that the leader has set the other, so that it never takes back one that somebody else has set.
const HAS_VOLUMES: &str = "cairn.io/has-volumes";

const MAX_VALUE: usize = 63;
const DIGEST_CHARS: usize = 12;
const PATCHES_AT_ONCE: usize = 16;
const PATCH_LIMIT: Duration = Duration::from_secs(30);

/// What a Node should carry.
#[derive(Clone, Default)]
pub struct Marks {
    /// The values of [`ASSURANCE`] and [`IMAGE`].
    labels: [Option<String>; 2],
    /// The effect of [`FAILED`].
    effect: Option<&'static str>,
    groups: Membership,
    /// Unknown until the volumes have been listed.
    has_volumes: Option<bool>,
}

/// The leader's copy of what Kubernetes has.
#[derive(Default)]
pub struct Nodes {
    seen: Mirror<Seen>,
    volumes: Mirror<inventory::Entry>,
}

/// The parts of a Node that the leader sets.
struct Seen {
    version: Option<String>,
    labels: BTreeMap<String, String>,
    taints: Vec<Taint>,
    is_scale_down_disabled: bool,
    says_it_has_volumes: bool,
}

/// A name that is no label value becomes one that ends in its digest, so that different names stay different.
pub fn label_value(name: &str) -> String {
    let plain: String =
        name.chars().map(|c| if c.is_ascii_alphanumeric() || "_.".contains(c) { c } else { '-' }).collect();
    let plain = plain.trim_matches(['-', '_', '.']);
    if plain == name && (1..=MAX_VALUE).contains(&name.len()) {
        return name.into();
    }
    let value = format!("{plain:.0$}-{1:.DIGEST_CHARS$}", MAX_VALUE - DIGEST_CHARS - 1, Digest::of(name).to_string());
    value.trim_start_matches('-').into()
}

impl Nodes {
    /// Keeps the copy current until it is dropped.
    pub async fn watch(&self, client: &Client) {
        tokio::join!(mirror(client, &self.seen, Seen::of), mirror(client, &self.volumes, inventory::entry));
    }

    /// By the node's name.
    pub fn wanted(&self, records: &BTreeMap<NodeId, Arc<Record>>, settings: &Settings) -> HashMap<String, Marks> {
        let is_sound = |it: &Arc<Record>| it.is_control_plane() && it.is_live() && it.failure().is_none();
        let has_sound_control_plane = records.values().any(is_sound);
        let holders = self.volumes.borrow().as_ref().map(|volumes| inventory::holders(volumes, records.values()));
        let marks = |record: &Arc<Record>| {
            let node = record.node.as_ref()?;
            let has_volumes = holders.as_ref().map(|holders| holders.contains(record.name.as_str()));
            let groups = settings.membership(&record.name, node.role);
            let mut marks = Marks { groups, has_volumes, ..Marks::default() };
            match node.standing {
                AttestationStatus::Good if record.is_live() => {
                    marks.labels = [Some(node.assurance.to_string()), Some(label_value(&node.image))];
                }
                AttestationStatus::Good | AttestationStatus::Overdue => {}
                AttestationStatus::Failed(_) if !record.is_control_plane() => marks.effect = Some("NoExecute"),
                AttestationStatus::Failed(_) if has_sound_control_plane => marks.effect = Some("NoSchedule"),
                AttestationStatus::Failed(_) => marks.effect = Some("PreferNoSchedule"),
            }
            Some((record.name.to_string(), marks))
        };
        records.values().filter_map(marks).collect()
    }

    /// Patches the Nodes that differ, those that lose their labels first. With none, it makes no request.
    pub async fn mark(&self, client: &Client, wanted: &HashMap<String, Marks>, fence: &Fence) -> Result<()> {
        let mut differing = Vec::new();
        for (name, seen) in self.seen.borrow().iter().flatten() {
            let marks = &wanted.get(name).cloned().unwrap_or_default();
            let patches =
                [seen.label_patch(marks), seen.taint_patch(marks), seen.group_patch(marks), seen.volume_patch(marks)];
            let patches: Vec<_> = patches.into_iter().flatten().collect();
            if !patches.is_empty() {
                differing.push((marks.labels[0].is_some(), name.clone(), patches));
            }
        }
        differing.sort_by_key(|(labelled, ..)| *labelled);
        let sent: Vec<_> = differing.into_iter().map(|(_, name, patches)| send(client, name, patches, fence)).collect();
        let outcomes: Vec<_> = futures::stream::iter(sent).buffer_unordered(PATCHES_AT_ONCE).collect().await;
        outcomes.into_iter().collect()
    }
}

/// A kubelet can change its Node's version at will, so no patch that is against its interest depends on the version.
impl Seen {
    fn of(node: Node) -> Self {
        Self {
            is_scale_down_disabled: node.annotations().get(SCALE_DOWN_DISABLED).is_some_and(|value| value == "true"),
            says_it_has_volumes: node.annotations().contains_key(HAS_VOLUMES),
            version: node.metadata.resource_version,
            labels: node.metadata.labels.unwrap_or_default(),
            taints: node.spec.and_then(|spec| spec.taints).unwrap_or_default(),
        }
    }

    fn label_patch(&self, marks: &Marks) -> Option<Value> {
        let present = [ASSURANCE, IMAGE].map(|key| self.labels.get(key).cloned());
        let [assurance, image] = &marks.labels;
        let mut metadata = json!({ "labels": { ASSURANCE: assurance, IMAGE: image } });
        if present == [None, None] {
            metadata["resourceVersion"] = json!(self.version);
        }
        (present != marks.labels).then(|| json!({ "metadata": metadata }))
    }

    /// It replaces the whole list of taints, so it does depend on the version. A group is no proof of anything.
    fn group_patch(&self, marks: &Marks) -> Option<Value> {
        let mut patch = node_groups::patch(&self.labels, &self.taints, &marks.groups)?;
        patch["metadata"]["resourceVersion"] = json!(self.version);
        Some(patch)
    }

    fn volume_patch(&self, marks: &Marks) -> Option<Value> {
        let has_volumes = marks.has_volumes?;
        let is_due = if has_volumes { !self.is_scale_down_disabled } else { self.says_it_has_volumes };
        let value = has_volumes.then_some("true");
        is_due.then(|| json!({ "metadata": { "annotations": { SCALE_DOWN_DISABLED: value, HAS_VOLUMES: value } } }))
    }

    /// It leaves the taints of others as they are.
    fn taint_patch(&self, marks: &Marks) -> Option<Value> {
        let ours = || self.taints.iter().enumerate().filter(|(_, taint)| taint.key == FAILED);
        let mut steps = Vec::new();
        for (index, _) in ours().filter(|(_, taint)| Some(taint.effect.as_str()) != marks.effect).rev() {
            steps.push(json!({ "op": "test", "path": format!("/spec/taints/{index}/key"), "value": FAILED }));
            steps.push(json!({ "op": "remove", "path": format!("/spec/taints/{index}") }));
        }
        if let Some(effect) = marks.effect.filter(|effect| ours().all(|(_, taint)| taint.effect != *effect)) {
            if self.taints.is_empty() {
                steps.push(json!({ "op": "test", "path": "/spec/taints", "value": null }));
                steps.push(json!({ "op": "add", "path": "/spec/taints", "value": [] }));
            }
            steps.push(json!({ "op": "add", "path": "/spec/taints/-", "value": { "key": FAILED, "effect": effect } }));
        }
        (!steps.is_empty()).then(|| steps.into())
    }
}

async fn send(client: &Client, name: String, patches: Vec<Value>, fence: &Fence) -> Result<()> {
    let sending = async {
        for patch in patches {
            change(client, fence, Method::PATCH, &format!("/api/v1/nodes/{name}"), patch).await?;
        }
        Ok(())
    };
    let sent = timeout(PATCH_LIMIT, sending).await.unwrap_or_else(|_| Err(anyhow!("no answer")));
    sent.with_context(|| format!("Node {name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_image_name_gives_its_own_valid_value() {
        let (long, longer) = ("a".repeat(64), "a".repeat(65));
        let values = ["", "-", "é", "a b", "a/b", "a-b", ".a", &long, &longer].map(label_value);
        assert_eq!(values.iter().collect::<std::collections::BTreeSet<_>>().len(), values.len());
        for value in values {
            assert_eq!(label_value(&value), value);
        }
        assert_eq!(label_value("cairn-1.2_b"), "cairn-1.2_b");
    }
}
