//! Follows claims and PersistentVolumes, and keeps only those that need something.

use std::collections::BTreeMap;
use std::marker::PhantomData;

use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::Client;
use kube::api::ObjectMeta;
use kube::runtime::watcher::Event;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{Notify, watch};

use super::Job;
use crate::objects::{follow, stands_for};

/// By the object's UID.
type Jobs = BTreeMap<String, Job>;

#[derive(Default)]
pub struct Backlog {
    volumes: watch::Sender<Jobs>,
    claims: watch::Sender<Jobs>,
    pub grown: Notify,
}

impl Backlog {
    /// Keeps it current until it is dropped.
    pub async fn watch(&self, client: &Client) {
        tokio::join!(
            follow(client, &self.volumes, |event, jobs| self.note::<PersistentVolume>(event, Job::of_volume, jobs)),
            follow(client, &self.claims, |event, jobs| self.note::<PersistentVolumeClaim>(event, Job::of_claim, jobs)),
        );
    }

    /// Claims come last, since the others change how much room there is.
    pub fn for_each(&self, mut visit: impl FnMut(&Job)) {
        for jobs in [&self.volumes, &self.claims] {
            jobs.borrow().values().for_each(&mut visit);
        }
    }

    fn note<K>(&self, event: Event<Object<K>>, job_of: fn(&Value) -> Option<Job>, jobs: &mut Jobs) {
        let (job, object) = match event {
            Event::Init => return jobs.clear(),
            Event::InitDone => return,
            Event::InitApply(object) | Event::Apply(object) => (job_of(&object.whole), object),
            Event::Delete(object) => (None, object),
        };
        let uid = object.metadata.uid.unwrap_or_default();
        jobs.remove(&uid);
        if let Some(job) = job {
            jobs.insert(uid, job);
            self.grown.notify_one();
        }
    }
}

/// An object of the kind `K`. Any JSON parses as this, so no tenant's odd date stops the watch for all.
#[derive(Clone, Debug, Deserialize)]
#[serde(from = "Value")]
pub(crate) struct Object<K> {
    metadata: ObjectMeta,
    pub whole: Value,
    kind: PhantomData<K>,
}

impl<K> From<Value> for Object<K> {
    fn from(whole: Value) -> Self {
        let [name, uid, resource_version] =
            ["name", "uid", "resourceVersion"].map(|field| whole["metadata"][field].as_str().map(String::from));
        Self { metadata: ObjectMeta { name, uid, resource_version, ..ObjectMeta::default() }, whole, kind: PhantomData }
    }
}

stands_for!(Object<K: Resource>, K);
