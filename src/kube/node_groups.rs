//! Gives a Node the labels and taints of its groups, and takes back those that they no longer have.

use std::collections::BTreeMap;

use anyhow::Result;
use cairn_model::Digest;
use cairn_model::settings::Membership;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::objects;

/// One such label stands for each label or taint that a group gave. Unlike an annotation, a kubelet cannot write
/// it, and so cannot have the leader take away what somebody else has set.
const RECEIPT: &str = "node-restriction.kubernetes.io/cairn-group-";

/// The names of the Nodes that are not as their groups say. `wanted` is by name.
pub async fn differing(client: &Client, wanted: &BTreeMap<String, Membership>) -> Result<Vec<String>> {
    let name_if_differing = |node: Node| {
        let taints = node.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default();
        patch(node.labels(), taints, wanted.get(&node.name_any())?).map(|_| node.name_any())
    };
    objects::list(client, name_if_differing).await
}

/// A merge patch, unless the Node is as it should be. It must be sent with the version that was seen.
///
/// It is one write, so a label that draws pods never comes before the taint that keeps others off.
pub fn patch(labels: &BTreeMap<String, String>, taints: &[Taint], wanted: &Membership) -> Option<Value> {
    let receipts = || labels.keys().filter(|key| key.starts_with(RECEIPT));
    if *wanted == Membership::default() && receipts().next().is_none() {
        return None;
    }
    let mut given = wanted.labels.clone();
    given.extend(wanted.labels.keys().map(|key| (receipt(key, ""), String::new())));
    given.extend(wanted.taints.iter().map(|taint| (receipt(&taint.key, &taint.effect), String::new())));
    let withdrawn: Vec<&String> = receipts().filter(|key| !given.contains_key(*key)).collect();
    let is_withdrawn = |key: &str, effect: &str| !withdrawn.is_empty() && withdrawn.contains(&&receipt(key, effect));

    let mut changes = BTreeMap::<&String, Option<&String>>::new();
    changes.extend(labels.keys().filter(|key| withdrawn.contains(key) || is_withdrawn(key, "")).map(|key| (key, None)));
    changes.extend(given.iter().filter(|(key, value)| labels.get(*key) != Some(*value)).map(|(key, v)| (key, Some(v))));

    let mut kept = taints.to_vec();
    kept.retain(|taint| !is_withdrawn(&taint.key, &taint.effect));
    for taint in &wanted.taints {
        let value = Some(taint.value.clone()).filter(|value| !value.is_empty());
        match kept.iter().position(|other| other.key == taint.key && other.effect == taint.effect) {
            Some(index) => kept[index].value = value,
            None => kept.push(Taint { key: taint.key.clone(), effect: taint.effect.clone(), value, time_added: None }),
        }
    }
    (!changes.is_empty() || kept != taints)
        .then(|| json!({ "metadata": { "labels": changes }, "spec": { "taints": kept } }))
}

/// A label has no effect.
fn receipt(key: &str, effect: &str) -> String {
    format!("{RECEIPT}{:.16}", Digest::of(format!("{key}:{effect}")).to_string())
}
