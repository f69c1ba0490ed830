//! Raw clients that keep watching and writing while control planes fail.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_api as api;
use cairn_api::registry_client::RegistryClient;
use cairn_api::watch_event::Event;
use cairn_channel::{self as channel, Credentials, Expect};
use cairn_model::{Endpoint, NodeId, Record, Secret};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

use super::watch_all;
use crate::support::cluster::{Lab, Node};

/// How long a client stays with one control plane. Short, so that watches often resume at another.
const VISIT: Duration = Duration::from_secs(2);
const WRITE_PAUSE: Duration = Duration::from_millis(400);

#[derive(Clone, Default)]
pub struct Seen {
    pub records: BTreeMap<NodeId, Record>,
    pub snapshots: usize,
    /// Whether a revision ever came twice or out of order.
    pub disordered: bool,
    revision: i64,
}

/// Visits the control planes in turn, until it is dropped.
pub struct Client {
    task: JoinHandle<()>,
    seen: Arc<Mutex<Seen>>,
}

impl Client {
    /// Its records are what the watch has told it.
    pub fn watcher(lab: &Lab, credentials: Credentials, planes: &[&Node]) -> Self {
        Self::start(lab, credentials, planes, watch)
    }

    /// Enrols one peer after another. Its records are the writes that were acknowledged.
    pub fn writer(lab: &Lab, planes: &[&Node]) -> Self {
        Self::start(lab, lab.owner().credentials(), planes, write)
    }

    pub fn seen(&self) -> Seen {
        self.seen.lock().unwrap().clone()
    }

    fn start<F>(
        lab: &Lab,
        credentials: Credentials,
        planes: &[&Node],
        work: fn(RegistryClient<Channel>, Arc<Mutex<Seen>>) -> F,
    ) -> Self
    where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let endpoints: Vec<Endpoint> = planes.iter().map(|node| node.endpoint()).collect();
        let seen = Arc::<Mutex<Seen>>::default();
        let shared = seen.clone();
        let task = lab.desk.spawn(async move {
            for endpoint in endpoints.iter().cycle() {
                let visit = async {
                    let channel = channel::dial_member(endpoint, &credentials, Expect::ControlPlane).await?;
                    work(RegistryClient::new(channel), shared.clone()).await
                };
                timeout(VISIT, visit).await.ok();
                sleep(WRITE_PAUSE).await;
            }
        });
        Self { task, seen }
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn watch(mut client: RegistryClient<Channel>, seen: Arc<Mutex<Seen>>) -> Result<()> {
    let after = seen.lock().unwrap().revision;
    let (mut events, mut snapshot) = (client.watch(watch_all(after)).await?.into_inner(), BTreeMap::new());
    let by_id = |nodes| api::NodeRecord::check_all(nodes).unwrap().into_iter().map(|record| (record.id, record));
    while let Some(api::WatchEvent { revision, event }) = events.message().await? {
        let mut seen = seen.lock().unwrap();
        match event.context("an empty event")? {
            Event::Chunk(chunk) => {
                snapshot.extend(by_id(chunk.nodes));
                continue;
            }
            Event::SnapshotEnd(_) => {
                seen.records = std::mem::take(&mut snapshot);
                seen.snapshots += 1;
            }
            Event::Changes(changes) => {
                seen.disordered |= revision <= seen.revision;
                seen.records.retain(|id, _| !changes.removed.contains(&id.to_string()));
                seen.records.extend(by_id(changes.updated));
            }
        }
        seen.revision = revision;
    }
    Ok(())
}

async fn write(mut client: RegistryClient<Channel>, seen: Arc<Mutex<Seen>>) -> Result<()> {
    loop {
        let key = Secret::random().wireguard_key();
        let request = api::EnrolPeerRequest { name: format!("peer-{}", key.peer_id()), wireguard_key: key.to_string() };
        let record: Record = api::required("record", client.enrol_peer(request).await?.into_inner().record)?;
        seen.lock().unwrap().records.insert(record.id, record);
        sleep(WRITE_PAUSE).await;
    }
}
