//! What the leader keeps on each Node: the labels and taints for its attestation status and its groups, and the
//! annotation that keeps the autoscaler from its volumes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use cairn_model::settings::Membership;
use cairn_model::{AttestationStatus, Digest, NodeId, Record, Settings};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::timeout;

use super::joining_node::Fence;
use super::node_groups;
use super::volumes::Shield;

// NodeRestriction keeps kubelets from labels with this prefix, and from their taints.
pub const ASSURANCE: &str = "node-restriction.kubernetes.io/cairn-assurance";
pub const IMAGE: &str = "node-restriction.kubernetes.io/cairn-image";
pub const FAILED: &str = "cairn.io/attestation-failed";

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

/// The parts of each Node that the leader sets, by name.
#[derive(Default)]
pub struct Nodes(watch::Sender<HashMap<String, Seen>>);

#[derive(Clone)]
struct Seen {
    version: Option<String>,
    labels: [Option<String>; 2],
    all_labels: BTreeMap<String, String>,
    taints: Vec<Taint>,
    shield: Shield,
}

/// By the node's name.
pub fn wanted(records: &BTreeMap<NodeId, Arc<Record>>) -> HashMap<String, Marks> {
    let is_sound = |record: &Arc<Record>| record.is_control_plane() && record.is_live() && record.failure().is_none();
    let has_sound_control_plane = records.values().any(is_sound);
    let marks = |record: &Arc<Record>| {
        let (node, mut marks) = (record.node.as_ref()?, Marks::default());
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

/// Adds what the owner's node groups give.
pub fn add_groups(wanted: &mut HashMap<String, Marks>, records: &BTreeMap<NodeId, Arc<Record>>, settings: &Settings) {
    for record in records.values() {
        if let Some((marks, role)) = wanted.get_mut(record.name.as_str()).zip(record.role()) {
            marks.groups = settings.membership(&record.name, role);
        }
    }
}

/// Adds which nodes have volumes. `holders` are their names.
pub fn add_volumes(wanted: &mut HashMap<String, Marks>, holders: &HashSet<String>) {
    for (name, marks) in wanted {
        marks.has_volumes = Some(holders.contains(name));
    }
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
        let events = watcher::watcher(Api::<Node>::all(client.clone()), watcher::Config::default());
        let (mut events, mut listed) = (events.default_backoff().boxed(), HashMap::new());
        while let Some(event) = events.next().await {
            match event {
                Ok(Event::Init) => listed.clear(),
                Ok(Event::InitApply(node)) => drop(listed.insert(node.name_any(), Seen::of(node))),
                Ok(Event::InitDone) => drop(self.0.send_replace(std::mem::take(&mut listed))),
                Ok(Event::Apply(node)) => self.0.send_modify(|all| drop(all.insert(node.name_any(), Seen::of(node)))),
                Ok(Event::Delete(node)) => self.0.send_modify(|all| drop(all.remove(&node.name_any()))),
                Err(error) => tracing::debug!("watching Nodes: {error}"),
            }
        }
    }

    /// Patches the Nodes that differ, those that lose their labels first. With none, it makes no request.
    pub async fn mark(&self, client: &Client, wanted: &HashMap<String, Marks>, fence: &Fence) -> Result<()> {
        let mut differing = Vec::new();
        for (name, seen) in self.0.borrow().iter() {
            let marks = wanted.get(name).cloned().unwrap_or_default();
            let patches = [
                seen.label_patch(&marks),
                seen.taint_patch(&marks),
                seen.group_patch(&marks),
                seen.shield_patch(&marks),
            ];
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

/// A content type and a body.
type Patch = (&'static str, Value);

/// A kubelet can change its Node's version at will, so no patch that is against its interest depends on the version.
impl Seen {
    fn of(node: Node) -> Self {
        let labels = [ASSURANCE, IMAGE].map(|key| node.labels().get(key).cloned());
        let shield = Shield::of(node.annotations());
        let taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        let all_labels = node.metadata.labels.unwrap_or_default();
        Self { version: node.metadata.resource_version, labels, all_labels, taints, shield }
    }

    fn label_patch(&self, marks: &Marks) -> Option<Patch> {
        (self.labels != marks.labels).then(|| {
            let [assurance, image] = &marks.labels;
            let mut metadata = json!({ "labels": { ASSURANCE: assurance, IMAGE: image } });
            if self.labels == [None, None] {
                metadata["resourceVersion"] = json!(self.version);
            }
            ("application/merge-patch+json", json!({ "metadata": metadata }))
        })
    }

    /// It replaces the whole list of taints, so it does depend on the version. A group is no proof of anything.
    fn group_patch(&self, marks: &Marks) -> Option<Patch> {
        let mut patch = node_groups::patch(&self.all_labels, &self.taints, &marks.groups)?;
        patch["metadata"]["resourceVersion"] = json!(self.version);
        Some(("application/merge-patch+json", patch))
    }

    fn shield_patch(&self, marks: &Marks) -> Option<Patch> {
        Some(("application/merge-patch+json", self.shield.patch(marks.has_volumes?)?))
    }

    /// It leaves the taints of others as they are.
    fn taint_patch(&self, marks: &Marks) -> Option<Patch> {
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
        (!steps.is_empty()).then(|| ("application/json-patch+json", steps.into()))
    }
}

async fn send(client: &Client, name: String, patches: Vec<Patch>, fence: &Fence) -> Result<()> {
    let sending = async {
        for (kind, body) in patches {
            let request = http::Request::patch(format!("/api/v1/nodes/{name}")).header("content-type", kind);
            let request = request.body(serde_json::to_vec(&body)?)?;
            fence().await?;
            match client.request_text(request).await {
                // The watch is about to bring the newer state.
                Err(kube::Error::Api(status)) if [404, 409].contains(&status.code) => {}
                other => drop(other?),
            }
        }
        anyhow::Ok(())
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
