//! Which PersistentVolumes have their data on which node: ours, and any other `local` or `hostPath` one.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use cairn_model::{NodeId, Record, VolumeName};
use futures::StreamExt;
use kube::Client;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use serde_json::Value;
use tokio::sync::watch;

use super::watch::objects;
use super::{HOSTNAME, Job, NODE_ID};
use crate::pages::Pages;

const KIND: &str = "PersistentVolume";

/// By the PersistentVolume's name.
#[derive(Default)]
pub struct Inventory(BTreeMap<String, Entry>);

struct Entry {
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

impl Inventory {
    /// As it stands now.
    pub async fn read(client: &Client) -> Result<Self> {
        let mut inventory = Self::default();
        let mut pages = Pages::of(objects(client, KIND));
        while let Some(page) = pages.next().await.context("cannot list the PersistentVolumes")? {
            page.iter().for_each(|object| inventory.insert(&object.whole));
        }
        Ok(inventory)
    }

    /// Keeps `copy` current until it is dropped. The copy is filled only once it is whole.
    pub async fn watch(client: &Client, copy: &watch::Sender<Option<Self>>) {
        let mut events = watcher::watcher(objects(client, KIND), watcher::Config::default()).default_backoff().boxed();
        let mut listed = Self::default();
        while let Some(event) = events.next().await {
            copy.send_modify(|copy| match (event, copy) {
                (Ok(Event::Init), _) => listed = Self::default(),
                (Ok(Event::InitApply(object)), _) => listed.insert(&object.whole),
                (Ok(Event::InitDone), copy) => *copy = Some(std::mem::take(&mut listed)),
                (Ok(Event::Apply(object)), Some(copy)) => copy.insert(&object.whole),
                (Ok(Event::Delete(object)), Some(copy)) => drop(copy.0.remove(name_of(&object.whole))),
                (Ok(_), None) => {}
                (Err(error), _) => tracing::debug!("watching each {KIND}: {error}"),
            });
        }
    }

    /// The names of those of `records` that have volumes.
    pub fn holders<'a>(&self, records: impl IntoIterator<Item = &'a Arc<Record>>) -> HashSet<String> {
        let used: HashSet<_> = self.0.values().flat_map(|entry| &entry.places).collect();
        let holders = records.into_iter().filter(|record| places_of(record).iter().any(|place| used.contains(place)));
        holders.map(|record| record.name.to_string()).collect()
    }

    /// Each volume that would go with this node, in words. `on_disk` are those that the node says it has.
    pub fn lost_with(&self, record: &Record, on_disk: &[VolumeName]) -> Vec<String> {
        let own = places_of(record);
        let listed = self.0.iter().filter(|(_, entry)| entry.places.iter().any(|place| own.contains(place)));
        let mut lost: Vec<_> = listed.map(|(name, entry)| entry.describe(name)).collect();
        let unlisted = on_disk.iter().filter(|name| !self.0.contains_key(name.as_str()));
        lost.extend(unlisted.map(|name| format!("the volume {name} (no {KIND})")));
        lost.sort();
        lost
    }

    fn insert(&mut self, object: &Value) {
        self.0.insert(name_of(object).to_owned(), Entry { places: places(object), claim: claim(object) });
    }
}

impl Entry {
    fn describe(&self, name: &str) -> String {
        match &self.claim {
            Some(claim) => format!("the claim {claim}"),
            None => format!("the volume {name} (no claim)"),
        }
    }
}

fn name_of(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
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
    by_name
        .flat_map(|rule| items(&rule["values"]))
        .filter_map(Value::as_str)
        .map(|name| Place::Name(name.into()))
        .collect()
}

fn claim(object: &Value) -> Option<String> {
    // A released volume still refers to the claim that it had.
    let reference = Some(&object["spec"]["claimRef"]).filter(|_| object["status"]["phase"] != "Released")?;
    Some(format!("{}/{}", reference["namespace"].as_str()?, reference["name"].as_str()?))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}
