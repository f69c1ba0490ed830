//! Follows claims and PersistentVolumes, and keeps only those that need something.

use std::borrow::Cow;
use std::collections::BTreeMap;

use futures::StreamExt;
use kube::api::{ApiResource, GroupVersionKind, ObjectMeta};
use kube::core::DynamicResourceScope;
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{Notify, watch};

use super::Job;

/// By the object's UID.
type Jobs = watch::Sender<BTreeMap<String, Job>>;

#[derive(Default)]
pub struct Backlog {
    volumes: Jobs,
    claims: Jobs,
    pub grown: Notify,
}

impl Backlog {
    /// Keeps it current until it is dropped.
    pub async fn watch(&self, client: &Client) {
        tokio::join!(
            self.follow(client, "PersistentVolume", Job::of_volume, &self.volumes),
            self.follow(client, "PersistentVolumeClaim", Job::of_claim, &self.claims),
        );
    }

    /// Claims come last, since the others change how much room there is.
    pub fn for_each(&self, mut visit: impl FnMut(&Job)) {
        for jobs in [&self.volumes, &self.claims] {
            jobs.borrow().values().for_each(&mut visit);
        }
    }

    async fn follow(&self, client: &Client, kind: &str, job_of: fn(&Value) -> Option<Job>, jobs: &Jobs) {
        let events = watcher::watcher(objects(client, kind), watcher::Config::default());
        let mut events = events.default_backoff().boxed();
        while let Some(event) = events.next().await {
            let (job, object) = match event {
                Ok(Event::InitApply(object) | Event::Apply(object)) => (job_of(&object.whole), object),
                Ok(Event::Delete(object)) => (None, object),
                Ok(Event::Init) => {
                    jobs.send_modify(BTreeMap::clear);
                    continue;
                }
                Ok(Event::InitDone) => continue,
                Err(error) => {
                    tracing::debug!("watching each {kind}: {error}");
                    continue;
                }
            };
            let uid = object.metadata.uid.unwrap_or_default();
            match job {
                Some(job) => {
                    jobs.send_modify(|all| drop(all.insert(uid, job)));
                    self.grown.notify_one();
                }
                None => jobs.send_modify(|all| drop(all.remove(&uid))),
            }
        }
    }
}

/// All objects of a kind of the core API.
pub(super) fn objects(client: &Client, kind: &str) -> Api<Object> {
    Api::all_with(client.clone(), &ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", kind)))
}

/// Any JSON parses as this, so no tenant's odd date stops the watch for all.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
pub(super) struct Object {
    metadata: ObjectMeta,
    pub whole: Value,
}

impl From<Value> for Object {
    fn from(whole: Value) -> Self {
        let [name, uid, resource_version] =
            ["name", "uid", "resourceVersion"].map(|field| whole["metadata"][field].as_str().map(String::from));
        Self { metadata: ObjectMeta { name, uid, resource_version, ..ObjectMeta::default() }, whole }
    }
}

impl Resource for Object {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
