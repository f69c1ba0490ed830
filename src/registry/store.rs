//! Reads from a copy that one etcd watch keeps current, and writes by compare-and-swap.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail};
use cairn_api as api;
use cairn_attest::Policy;
use cairn_model::{Attempt, Digest, NodeId, Record};
use etcd_client::{Client, Compare, CompareOp, EventType, GetOptions, KeyValue, Txn, TxnOp, WatchOptions};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;

use super::etcd::Etcd;
use super::kms::KmsState;
use super::trial::{Restart, Trial};
use super::view::{
    ATTEMPTS, Entry, HEAD, KMS, NODES, OPERATORS, OWNER_SERIES, POLICY, PREFIX, RESTART, REVOCATIONS, SPEC, TRIAL, View,
};
use super::{Term, Timing};

/// A write may wait for others, and lose the race to other control planes, for this many etcd time-outs.
const WRITE_PATIENCE: u32 = 3;

pub struct Store {
    pub etcd: Etcd,
    pub timing: Timing,
    /// To this control plane's own member.
    pub(super) client: Client,
    pub(super) view: watch::Sender<View>,
    /// Whether the last check reached a quorum and found the copy current.
    pub(super) in_sync: watch::Sender<bool>,
    /// A registry that has counted fewer revocations is from an old disk.
    floor: AtomicU64,
    writing: Mutex<()>,
    /// When the last read for [`Store::catch_up_together`] began, and how it went.
    lookup: Mutex<Option<(Instant, Result<i64, Status>)>>,
}

/// What one transaction changes. The last write to a key stands, since etcd refuses a key that comes twice.
#[derive(Default)]
pub struct Writes(BTreeMap<String, Option<Vec<u8>>>);

impl Writes {
    /// How many changes a caller may batch. etcd takes 128 in a transaction.
    pub const BATCH: usize = 100;

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a caller that batches may have more.
    pub fn is_full(&self) -> bool {
        self.0.len() >= Self::BATCH
    }

    pub fn put(&mut self, record: &Record) {
        self.set(format!("{NODES}{}", record.id), Some(record));
    }

    pub fn delete(&mut self, id: NodeId) {
        self.0.insert(format!("{NODES}{id}"), None);
    }

    /// As plain TOML: the largest policy then leaves a third of etcd's 1.5 MiB for a request.
    pub fn put_policy(&mut self, policy: &Policy) {
        self.0.insert(POLICY.into(), Some(policy.to_toml().into()));
    }

    pub fn put_spec(&mut self, encrypted: Vec<u8>) {
        self.0.insert(SPEC.into(), Some(encrypted));
    }

    pub fn set_trial(&mut self, trial: Option<&Trial>) {
        self.set(TRIAL, trial);
    }

    pub fn set_restart(&mut self, restart: Option<&Restart>) {
        self.set(RESTART, restart);
    }

    pub(super) fn set_attempt(&mut self, source: &str, attempt: Option<&Attempt>) {
        self.set(format!("{ATTEMPTS}{source}"), attempt);
    }

    pub fn put_kms(&mut self, state: &KmsState) {
        self.set(KMS, Some(state));
    }

    /// Revokes the owner's kubeconfigs. The series must be random, so that no earlier one comes again.
    pub fn put_owner_series(&mut self, series: Digest) {
        self.0.insert(OWNER_SERIES.into(), Some(series.to_string().into()));
    }

    /// Stores a value as JSON, or deletes the key.
    #[expect(clippy::expect_used, reason = "records hold no map and no value that JSON lacks")]
    pub(super) fn set<T: serde::Serialize>(&mut self, key: impl Into<String>, value: Option<&T>) {
        self.0.insert(key.into(), value.map(|value| serde_json::to_vec(value).expect("a record is JSON")));
    }

    /// Counts the transaction if putting back the state before it would give somebody a right again.
    fn count_revocation(&mut self, view: &View) {
        let has_rights = |record: &Record| record.is_live() && record.failure().is_none_or(|failure| failure.pardoned);
        let revokes = self.0.iter().any(|(key, value)| match key.strip_prefix(NODES) {
            Some(id) => {
                let before = id.parse().ok().and_then(|id| view.records.get(&id));
                let after = value.as_ref().and_then(|value| serde_json::from_slice(value).ok());
                before.is_some_and(|before| after.is_none_or(|after| has_rights(before) && !has_rights(&after)))
            }
            None => [POLICY, SPEC, OPERATORS, OWNER_SERIES].contains(&key.as_str()),
        });
        if revokes {
            self.set(REVOCATIONS, Some(&view.revocations.saturating_add(1)));
        }
    }

    pub(super) fn into_operations(self) -> impl Iterator<Item = TxnOp> {
        self.0.into_iter().map(|(key, value)| match value {
            Some(value) => TxnOp::put(key, value, None),
            None => TxnOp::delete(key, None),
        })
    }
}

impl Store {
    /// It is of no use until [`Store::run`] runs.
    pub async fn new(etcd: Etcd, member: Ipv4Addr, timing: Timing) -> Result<Self, Status> {
        let client = etcd.client(member).await?;
        Ok(Self::with_client(etcd, client, timing))
    }

    /// `client` must be of this control plane's own member.
    pub fn with_client(etcd: Etcd, client: Client, timing: Timing) -> Self {
        Self {
            etcd,
            timing,
            client,
            view: watch::Sender::default(),
            in_sync: watch::Sender::default(),
            floor: AtomicU64::default(),
            writing: Mutex::default(),
            lookup: Mutex::default(),
        }
    }

    /// From here on, a registry that has counted fewer revocations is out of service.
    pub fn raise_floor(&self, revocations: u64) {
        self.floor.fetch_max(revocations, Ordering::Relaxed);
    }

    /// Whether the copy has been loaded, and is older than the floor.
    pub fn is_below_floor(&self) -> bool {
        let view = self.view();
        view.revision > 0 && view.revocations < self.floor.load(Ordering::Relaxed)
    }

    /// Keeps the copy current. `on_departure` hears of each node whose credentials stop working.
    pub async fn run(&self, on_departure: impl Fn(NodeId)) -> Infallible {
        let mirror = async {
            let mut loaded = false;
            loop {
                let Err(error) = self.mirror(&mut loaded, &on_departure).await;
                tracing::debug!("the registry's watch on etcd ended: {error:#}");
                sleep(self.timing.round / 4).await;
            }
        };
        let probe = async {
            loop {
                if let Err(status) = self.catch_up().await
                    && self.in_sync.send_replace(false)
                {
                    tracing::warn!("the registry is out of service: {}", api::explain(&status));
                }
                sleep(self.timing.round).await;
            }
        };
        tokio::select! {
            never = mirror => never,
            never = probe => never,
        }
    }

    /// The copy as it stands, which may be behind. Do not hold it across an await.
    pub fn view(&self) -> watch::Ref<'_, View> {
        self.view.borrow()
    }

    /// The records in the copy that pass `test`. These may be held across an await.
    pub fn records(&self, test: impl Fn(&Record) -> bool) -> Vec<Arc<Record>> {
        self.view().records.values().filter(|record| test(record)).cloned().collect()
    }

    /// Is marked as changed whenever the copy is.
    pub fn subscribe(&self) -> watch::Receiver<View> {
        self.view.subscribe()
    }

    /// Resolves once the copy passes `test`.
    pub async fn until(&self, test: impl FnMut(&View) -> bool) {
        // It fails only without a sender, and `self` holds one.
        let _ = self.view.subscribe().wait_for(test).await;
    }

    pub fn require_quorum(&self) -> Result<(), Status> {
        if *self.in_sync.borrow() { Ok(()) } else { Err(no_quorum()) }
    }

    /// The record of a node whose credentials work. Only a copy that is known to be current says yes.
    pub async fn live(&self, id: NodeId) -> Result<Option<Arc<Record>>, Status> {
        if self.require_quorum().is_err() || !self.view().records.contains_key(&id) {
            // Removed nodes can cause this read at will, so callers share it.
            self.catch_up_together().await?;
        }
        Ok(self.view().live(id))
    }

    /// Like [`Store::catch_up`], for many callers: all who wait share one read, which began after they asked.
    pub async fn catch_up_together(&self) -> Result<i64, Status> {
        let asked = Instant::now();
        let mut last = self.lookup.lock().await;
        if let Some((_, outcome)) = last.as_ref().filter(|(began, _)| *began >= asked) {
            return outcome.clone();
        }
        // Boxed, or each caller's future would have room for it.
        let (began, outcome) = (Instant::now(), Box::pin(self.catch_up()).await);
        *last = Some((began, outcome.clone()));
        outcome
    }

    /// Waits until the copy has every write that was acknowledged anywhere. Returns etcd's revision.
    pub async fn catch_up(&self) -> Result<i64, Status> {
        let response = self.etcd.call(self.client.kv_client().get(HEAD, None)).await?;
        self.reach(response.kvs().first().map_or(0, |head| head.mod_revision())).await?;
        self.in_sync.send_if_modified(|in_sync| !std::mem::replace(in_sync, true));
        Ok(response.header().map_or(0, |header| header.revision()))
    }

    /// Decides on the current state, and commits only if no other write came between. Otherwise it decides again.
    ///
    /// With a `term`, it also commits only while that term lasts.
    pub async fn transact<T>(
        &self,
        term: Option<&Term>,
        decide: impl Fn(&View, &mut Writes) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let attempts = async {
            let _held = self.writing.lock().await;
            loop {
                self.catch_up().await?;
                let mut writes = Writes::default();
                let (head, result) = {
                    let view = self.view();
                    let result = decide(&view, &mut writes)?;
                    writes.count_revocation(&view);
                    (view.head, result)
                };
                if writes.is_empty() || self.commit(head, term, writes).await? {
                    return Ok(result);
                }
                if let Some(term) = term {
                    self.confirm(term).await?;
                }
            }
        };
        timeout(self.timing.etcd * WRITE_PATIENCE, attempts)
            .await
            .unwrap_or_else(|_| Err(Status::unavailable("the registry is busy; try again")))
    }

    /// [`Store::transact`] for a decision that cannot fail.
    pub async fn write<T>(&self, term: Option<&Term>, decide: impl Fn(&View, &mut Writes) -> T) -> Result<T, Status> {
        self.transact(term, move |view, writes| Ok(decide(view, writes))).await
    }

    async fn commit(&self, head: i64, term: Option<&Term>, writes: Writes) -> Result<bool, Status> {
        let conditions = [Compare::mod_revision(HEAD, CompareOp::Equal, head)].into_iter().chain(term.map(Term::fence));
        let txn = Txn::new()
            .when(conditions.collect::<Vec<_>>())
            .and_then(writes.into_operations().chain([TxnOp::put(HEAD, "", None)]).collect::<Vec<_>>());
        let response = self.etcd.call(self.client.kv_client().txn(txn)).await?;
        if response.succeeded() {
            self.reach(response.header().map_or(0, |header| header.revision())).await?;
        }
        Ok(response.succeeded())
    }

    async fn reach(&self, head: i64) -> Result<(), Status> {
        timeout(self.timing.etcd, self.until(|view| view.damage.is_some() || (view.revision > 0 && view.head >= head)))
            .await
            .map_err(|_| Status::unavailable("this control plane's copy of the registry is behind etcd"))?;
        let view = self.view();
        if let Some(damage) = &view.damage {
            return Err(Status::unavailable(damage));
        }
        if view.revocations < self.floor.fetch_max(view.revocations, Ordering::Relaxed) {
            return Err(Status::unavailable(
                "etcd's data is from before a revocation, so a state disk is an old copy; \
                 attach the current disks, or use `cairn backup` and `cairn restore`",
            ));
        }
        Ok(())
    }

    async fn mirror(&self, loaded: &mut bool, on_departure: &impl Fn(NodeId)) -> Result<Infallible> {
        // A watch would meet the damage again, even after a repair.
        if !*loaded || self.view().damage.is_some() {
            self.load(on_departure).await?;
            *loaded = true;
        }
        let options = WatchOptions::new().with_prefix().with_start_revision(self.view().revision + 1);
        let mut client = self.client.watch_client().max_decoding_message_size(api::MAX_REPLY_BYTES);
        let mut stream = self.etcd.call(client.watch(PREFIX, Some(options))).await?;
        while let Some(response) = stream.message().await? {
            if response.canceled() {
                *loaded = false;
                bail!("etcd cancelled it, compacted to revision {}", response.compact_revision());
            }
            let (mut entries, mut touched) = (Vec::new(), Vec::new());
            for (event, kv) in response.events().iter().filter_map(|event| Some((event, event.kv()?))) {
                let value = (event.event_type() == EventType::Put).then(|| kv.value());
                let entry = self.read(kv, value)?;
                if let Entry::Record(id, _) = &entry {
                    touched.push(*id);
                }
                entries.push((kv.mod_revision(), entry));
            }
            self.view.send_modify(|view| entries.into_iter().for_each(|(revision, entry)| view.apply(revision, entry)));
            self.report_departures(touched, on_departure);
        }
        bail!("etcd closed it")
    }

    async fn load(&self, on_departure: &impl Fn(NodeId)) -> Result<()> {
        let mut client = self.client.kv_client().max_decoding_message_size(api::MAX_REPLY_BYTES);
        let response = self.etcd.call(client.get(PREFIX, Some(GetOptions::new().with_prefix()))).await?;
        let mut view = View::default();
        for kv in response.kvs() {
            view.apply(kv.mod_revision(), self.read(kv, Some(kv.value()))?);
        }
        view.revision = response.header().map_or(0, |header| header.revision());
        (view.floor, view.peers_floor) = (view.revision, view.revision);
        view.history.clear();
        let before = self.view.send_replace(view);
        self.report_departures(before.records.into_keys().collect(), on_departure);
        Ok(())
    }

    /// A key that cannot be read takes the registry out of service until it is repaired.
    fn read(&self, kv: &KeyValue, value: Option<&[u8]>) -> Result<Entry> {
        let key = String::from_utf8_lossy(kv.key());
        Entry::parse(&key, value).with_context(|| format!("cannot read {key} in etcd")).inspect_err(|error| {
            let damage = format!("{error:#}; repair or delete that key");
            self.in_sync.send_replace(false);
            if self.view().damage.as_ref() != Some(&damage) {
                tracing::error!("{damage}");
                self.view.send_modify(|view| view.damage = Some(damage));
            }
        })
    }

    fn report_departures(&self, mut ids: Vec<NodeId>, on_departure: &impl Fn(NodeId)) {
        ids.retain(|id| self.view().live(*id).is_none_or(|record| record.is_isolated()));
        ids.into_iter().for_each(on_departure);
    }
}

pub(super) fn no_quorum() -> Status {
    Status::unavailable("this control plane has no etcd quorum; try another")
}
