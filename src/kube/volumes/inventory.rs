//! Which PersistentVolumes have their data on which node: ours, and any other `local` or `hostPath` one.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use cairn_model::{NodeId, Record, VolumeName};
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::{Client, ResourceExt};
use serde_json::Value;

use super::watch::Object;
use super::{HOSTNAME, Job, NODE_ID, items, text};
use crate::objects;

/// By the PersistentVolume's name.
pub type Inventory = BTreeMap<String, Entry>;

pub struct Entry {
    /// Empty where the data is on no node, or is to be deleted anyway.
    places: Vec<Place>,
    /// As `NAMESPACE/NAME`.
    claim: Option<String>,
}

#[derive(PartialEq, Eq, Hash)]
enum Place {
    Id(NodeId),
    Name(String),
}

/// As it stands now.
pub async fn read(client: &Client) -> Result<Inventory> {
    let named = |volume: Object<_>| Some((volume.name_any(), entry(volume)));
    objects::list(client, named).await.context("cannot list the PersistentVolumes")
}

/// The names of those of `records` that have volumes.
pub(crate) fn holders<'a>(all: &Inventory, records: impl IntoIterator<Item = &'a Arc<Record>>) -> HashSet<String> {
    let used: HashSet<_> = all.values().flat_map(|entry| &entry.places).collect();
    let holders = records.into_iter().filter(|record| places_of(record).iter().any(|place| used.contains(place)));
    holders.map(|record| record.name.to_string()).collect()
}

/// Each volume that would go with this node, in words. `on_disk` are those that the node says it has.
pub fn lost_with(all: &Inventory, record: &Record, on_disk: &[VolumeName]) -> Vec<String> {
    let own = places_of(record);
    let listed = all.iter().filter(|(_, entry)| entry.places.iter().any(|place| own.contains(place)));
    let listed = listed.map(|(name, entry)| match &entry.claim {
        Some(claim) => format!("the claim {claim}"),
        None => format!("the volume {name} (no claim)"),
    });
    let unlisted = on_disk.iter().filter(|name| !all.contains_key(name.as_str()));
    let mut lost: Vec<_> = unlisted.map(|name| format!("the volume {name} (no PersistentVolume)")).collect();
    lost.extend(listed);
    lost.sort();
    lost
}

pub(crate) fn entry(volume: Object<PersistentVolume>) -> Entry {
    Entry { places: places(&volume.whole), claim: claim(&volume.whole) }
}

fn places_of(record: &Record) -> [Place; 2] {
    [Place::Id(record.id), Place::Name(record.name.to_string())]
}

fn places(object: &Value) -> Vec<Place> {
    let spec = &object["spec"];
    let is_local = !spec["local"].is_null() || !spec["hostPath"].is_null();
    if !is_local || matches!(Job::of_volume(object), Some(Job::Delete(_) | Job::Erase(_))) {
        return Vec::new();
    }
    // Ours name an ID, so a later node of the same name is not taken for theirs.
    if let Some(id) = object["metadata"]["annotations"][NODE_ID].as_str().and_then(|id| id.parse().ok()) {
        return vec![Place::Id(id)];
    }
    let terms = items(&spec["nodeAffinity"]["required"]["nodeSelectorTerms"]);
    let rules = terms.flat_map(|term| items(&term["matchExpressions"]).chain(items(&term["matchFields"])));
    let by_name =
        rules.filter(|rule| rule["operator"] == "In" && (rule["key"] == HOSTNAME || rule["key"] == "metadata.name"));
    by_name.flat_map(|rule| items(&rule["values"])).filter_map(text).map(Place::Name).collect()
}

fn claim(object: &Value) -> Option<String> {
    // A released volume still refers to the claim that it had.
    let reference = Some(&object["spec"]["claimRef"]).filter(|_| object["status"]["phase"] != "Released")?;
    Some(format!("{}/{}", reference["namespace"].as_str()?, reference["name"].as_str()?))
}
