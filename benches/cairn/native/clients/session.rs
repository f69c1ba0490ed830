//! What a worker's agent does on its connection to a control plane, without applying what it is told.

use std::convert::Infallible;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use cairn_api as api;
use cairn_api::network_policy_client::NetworkPolicyClient;
use cairn_api::operators_client::OperatorsClient;
use cairn_api::registry_client::RegistryClient;
use cairn_api::watch_event::Event;
use cairn_channel::{self as channel, Credentials, Expect};
use cairn_model::{BootId, Endpoint, NodeId};
use cairn_registry::Timing;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

use super::arrivals::Arrivals;
use crate::native::fleet;

pub struct Worker {
    number: usize,
    pub id: NodeId,
    pub credentials: Credentials,
    moved: AtomicBool,
    has_news: Notify,
    spec_version: AtomicU64,
    /// Of the last event.
    pub revision: AtomicI64,
}

/// One worker's connections, from the first on.
pub struct Session {
    pub worker: Arc<Worker>,
    shared: Arc<Shared>,
    /// The connections that it has lost.
    pub losses: AtomicU32,
    /// What works on the present connection.
    reporting: AtomicBool,
    watching: AtomicBool,
    has_operators: AtomicBool,
    has_rules: AtomicBool,
}

#[derive(Default)]
pub struct Shared {
    /// Until this is true, sessions only send heartbeats.
    pub watch: watch::Sender<bool>,
    pub arrivals: Arrivals,
    pub failed_dials: AtomicU32,
    pub snapshots: AtomicU32,
    pub last_error: Mutex<String>,
}

impl Worker {
    pub fn new(number: usize, id: NodeId, credentials: Credentials) -> Self {
        let (moved, has_news, spec_version, revision) = Default::default();
        Self { number, id, credentials, moved, has_news, spec_version, revision }
    }

    /// Reports another address at once.
    pub fn relocate(&self) {
        self.moved.fetch_xor(true, Relaxed);
        self.has_news.notify_one();
    }

    pub fn door(&self) -> Endpoint {
        fleet::door(self.number).into()
    }
}

impl Session {
    pub fn new(worker: Arc<Worker>, shared: Arc<Shared>) -> Self {
        let (losses, reporting, watching, has_operators, has_rules) = Default::default();
        Self { worker, shared, losses, reporting, watching, has_operators, has_rules }
    }

    pub fn is_reporting(&self) -> bool {
        self.reporting.load(Relaxed)
    }

    pub fn is_whole(&self) -> bool {
        self.parts().iter().all(|part| part.load(Relaxed))
    }

    /// After `channel`, it turns to the control plane on loopback.
    pub async fn run(self: Arc<Self>, mut channel: Channel) {
        loop {
            let Err(error) = tokio::select! {
                ended = self.report(channel.clone()) => ended,
                ended = self.follow(channel.clone()) => ended,
            };
            drop(channel);
            for part in self.parts() {
                part.store(false, Relaxed);
            }
            self.note(&error);
            // An agent goes straight on to the next control plane, and pauses once it has tried them all.
            if self.losses.fetch_add(1, Relaxed) > 0 {
                sleep(Timing::default().round / 4).await;
            }
            channel = self.dial().await;
        }
    }

    async fn dial(&self) -> Channel {
        let (timing, endpoint) = (Timing::default(), self.worker.door());
        loop {
            let dialling = channel::dial_member(&endpoint, &self.worker.credentials, Expect::ControlPlane);
            match timeout(timing.silence, dialling).await.context("no answer").and_then(|dialled| Ok(dialled?)) {
                Ok(channel) => return channel,
                Err(error) => self.note(&error),
            }
            self.shared.failed_dials.fetch_add(1, Relaxed);
            sleep(timing.round / 4).await;
        }
    }

    async fn report(&self, channel: Channel) -> Result<Infallible> {
        let (worker, timing, mut client) = (&self.worker, Timing::default(), RegistryClient::new(channel));
        loop {
            let request = api::UpdateNodeStatusRequest {
                node_id: worker.id.to_string(),
                status: Some(fleet::status(worker.number, worker.moved.load(Relaxed)).into()),
                joined: true,
                boot_id: BootId(worker.id.0).to_string(),
                first_of_boot: false,
                spec_version: worker.spec_version.load(Relaxed),
                ..Default::default()
            };
            let reply = timeout(timing.etcd, client.update_node_status(request)).await;
            if let Some(spec) = reply.context("no answer to a heartbeat")??.into_inner().spec {
                worker.spec_version.store(spec.version, Relaxed);
            }
            self.reporting.store(true, Relaxed);
            timeout(timing.heartbeat, worker.has_news.notified()).await.ok();
        }
    }

    async fn follow(&self, channel: Channel) -> Result<Infallible> {
        let mut allowed = self.shared.watch.subscribe();
        while !*allowed.borrow_and_update() {
            allowed.changed().await?;
        }
        tokio::select! {
            ended = self.follow_records(channel.clone()) => ended,
            ended = self.follow_operators(channel.clone()) => ended,
            ended = self.keep_following_rules(channel) => ended,
        }
    }

    async fn follow_records(&self, channel: Channel) -> Result<Infallible> {
        let (mut client, after_revision) = (RegistryClient::new(channel), self.worker.revision.load(Relaxed));
        let request = api::WatchRequest { kind: api::WatchKind::Peers.into(), after_revision, ..Default::default() };
        let mut events = client.watch(request).await?.into_inner();
        self.watching.store(true, Relaxed);
        loop {
            let api::WatchEvent { revision, event } = events.message().await?.context("the watch ended")?;
            match event.context("an empty event")? {
                Event::Chunk(_) => self.watching.store(false, Relaxed),
                Event::SnapshotEnd(_) => {
                    self.shared.snapshots.fetch_add(1, Relaxed);
                    self.watching.store(true, Relaxed);
                }
                Event::Changes(changes) => changes.updated.iter().for_each(|node| self.shared.arrivals.note(&node.id)),
            }
            self.worker.revision.store(revision, Relaxed);
        }
    }

    async fn follow_operators(&self, channel: Channel) -> Result<Infallible> {
        let mut client = OperatorsClient::new(channel);
        let mut lists = client.watch_operators(api::ListOperatorsRequest {}).await?.into_inner();
        loop {
            lists.message().await?.context("the watch on the operators ended")?;
            self.has_operators.store(true, Relaxed);
        }
    }

    /// As in an agent, a failure here does not end the session.
    async fn keep_following_rules(&self, channel: Channel) -> Result<Infallible> {
        loop {
            let Err(error) = self.follow_rules(channel.clone()).await;
            self.has_rules.store(false, Relaxed);
            self.note(&error);
            sleep(Timing::default().round).await;
        }
    }

    async fn follow_rules(&self, channel: Channel) -> Result<Infallible> {
        let mut client = NetworkPolicyClient::new(channel);
        let mut messages = client.watch_rules(api::WatchRulesRequest {}).await?.into_inner();
        loop {
            messages.message().await?.context("the watch on the rules ended")?;
            self.has_rules.store(true, Relaxed);
        }
    }

    fn parts(&self) -> [&AtomicBool; 4] {
        [&self.reporting, &self.watching, &self.has_operators, &self.has_rules]
    }

    fn note(&self, error: &anyhow::Error) {
        *self.shared.last_error.lock().unwrap() = format!("{error:#}");
    }
}
