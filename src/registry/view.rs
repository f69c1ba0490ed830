//! The registry's keys in etcd, and one control plane's copy of them.

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Result, bail};
use cairn_attest::Policy;
use cairn_model::{Attempt, NodeId, Operator, Phase, Record, Role};
use serde::de::DeserializeOwned;

use super::holds::{Hold, Holds};
use super::index::Index;
use super::kms::KmsState;
use super::trial::{Restart, Trial};
use super::watch::Encoded;

pub(super) const PREFIX: &str = "/cairn/v1/";
/// Every write touches this key, so its revision stands for the whole registry.
pub(super) const HEAD: &str = "/cairn/v1/head";
/// Absent, or 1. A release whose records this one would misread sets it higher.
const VERSION: &str = "/cairn/v1/version";
pub(super) const LEADER: &str = "/cairn/v1/leader";
pub(super) const POLICY: &str = "/cairn/v1/policy";
pub(super) const SPEC: &str = "/cairn/v1/spec";
pub(super) const TRIAL: &str = "/cairn/v1/trial";
pub(super) const RESTART: &str = "/cairn/v1/restart";
pub(super) const OPERATORS: &str = "/cairn/v1/operators";
pub(super) const OWNER_SERIES: &str = "/cairn/v1/owner-series";
pub(super) const NODES: &str = "/cairn/v1/nodes/";
pub(super) const ATTEMPTS: &str = "/cairn/v1/attempts/";
pub(super) const REVOCATIONS: &str = "/cairn/v1/revocations";
pub(super) const HELD: &str = "/cairn/v1/held/";
pub(super) const KMS: &str = "/cairn/v1/kms";

/// How many changes a watcher may be behind.
pub(super) const HISTORY: usize = 4096;

#[derive(Default)]
pub struct View {
    pub records: BTreeMap<NodeId, Arc<Record>>,
    /// By machine, or by address where the machine is unknown.
    pub attempts: BTreeMap<String, Attempt>,
    pub operators: Arc<Vec<Operator>>,
    pub holds: Holds,
    /// What the owner's kubeconfigs must name. Absent until they are first revoked.
    pub owner_series: Option<String>,
    pub leader: Option<NodeId>,
    pub kms: KmsState,
    /// Until the owner applies one, the policy in the join bundles holds.
    pub policy: Option<Arc<Policy>>,
    /// The specification, still encrypted. Absent until it first changes.
    pub spec: Option<Arc<[u8]>>,
    pub trial: Option<Trial>,
    pub restart: Option<Restart>,
    /// How many writes have taken something away: a policy, a specification, a credential or a node.
    pub revocations: u64,
    /// The etcd revision that this copy has reached.
    pub revision: i64,
    pub(super) head: i64,
    pub(super) index: Index,
    /// The revision at which the leader was elected.
    pub(super) elected: Option<i64>,
    /// Why this copy cannot follow etcd.
    pub(super) damage: Option<String>,
    /// Every change to a record after revision `floor`.
    pub(super) history: VecDeque<Change>,
    pub(super) floor: i64,
    /// Between this revision and `floor`, only workers' health changed.
    pub(super) peers_floor: i64,
    pub(super) encoded: Encoded,
}

pub(super) struct Change {
    pub revision: i64,
    pub id: NodeId,
    pub record: Option<Arc<Record>>,
    /// Not if only a worker's health changed.
    pub concerns_peers: bool,
}

/// One key's new value, where `None` is a deletion.
pub(super) enum Entry {
    Head,
    Operators(Option<Vec<Operator>>),
    OwnerSeries(Option<String>),
    Leader(Option<NodeId>),
    Policy(Option<Arc<Policy>>),
    Spec(Option<Arc<[u8]>>),
    Trial(Option<Trial>),
    Restart(Option<Restart>),
    Record(NodeId, Option<Arc<Record>>),
    Attempt(String, Option<Attempt>),
    Hold(Ipv4Addr, Option<Hold>),
    Kms(Option<KmsState>),
    Revocations(Option<u64>),
    /// A later release's.
    Other,
}

impl Entry {
    /// A record that cannot be read is an error and never absent, or its addresses would be given again.
    pub fn parse(key: &str, value: Option<&[u8]>) -> Result<Self> {
        let text = || value.map(String::from_utf8_lossy);
        Ok(match key {
            HEAD => Self::Head,
            OPERATORS => Self::Operators(json(value)?),
            OWNER_SERIES => Self::OwnerSeries(text().map(String::from)),
            LEADER => Self::Leader(text().map(|id| id.parse()).transpose()?),
            KMS => Self::Kms(json(value)?),
            REVOCATIONS => Self::Revocations(json(value)?),
            SPEC => Self::Spec(value.map(Arc::from)),
            TRIAL => Self::Trial(json(value)?),
            RESTART => Self::Restart(json(value)?),
            POLICY => Self::Policy(value.map(Policy::parse).transpose()?.map(Arc::new)),
            VERSION if let Some(version) = text().filter(|version| version != "1") => {
                bail!("the records have version {version:.10}; boot the release that wrote them")
            }
            _ if let Some(id) = key.strip_prefix(NODES) => Self::Record(id.parse()?, json(value)?.map(Arc::new)),
            _ if let Some(source) = key.strip_prefix(ATTEMPTS) => Self::Attempt(source.to_owned(), json(value)?),
            _ if let Some(address) = key.strip_prefix(HELD) => Self::Hold(address.parse()?, json(value)?),
            _ => Self::Other,
        })
    }
}

fn json<T: DeserializeOwned>(value: Option<&[u8]>) -> serde_json::Result<Option<T>> {
    value.map(serde_json::from_slice).transpose()
}

impl View {
    pub fn control_planes(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.records.values().filter(|record| record.is_control_plane())
    }

    /// A node whose credentials work.
    pub fn live(&self, id: NodeId) -> Option<Arc<Record>> {
        self.records.get(&id).filter(|record| record.is_live()).cloned()
    }

    /// A worker that waits for approval after a restore.
    pub fn restored(&self, id: NodeId) -> Option<Arc<Record>> {
        self.records.get(&id).filter(|record| record.phase == Phase::Restored).cloned()
    }

    pub(super) fn apply(&mut self, revision: i64, entry: Entry) {
        self.revision = self.revision.max(revision);
        match entry {
            Entry::Head => self.head = revision,
            Entry::Operators(operators) => self.operators = Arc::new(operators.unwrap_or_default()),
            Entry::OwnerSeries(series) => self.owner_series = series,
            Entry::Leader(leader) => (self.leader, self.elected) = (leader, leader.map(|_| revision)),
            Entry::Policy(policy) => self.policy = policy,
            Entry::Spec(spec) => self.spec = spec,
            Entry::Trial(trial) => self.trial = trial,
            Entry::Restart(restart) => self.restart = restart,
            Entry::Record(id, record) => {
                if let Some(old) = self.records.get(&id) {
                    self.index.set(id, old, false);
                }
                if let Some(new) = &record {
                    self.index.set(id, new, true);
                }
                let concerns_peers = self.records.get(&id).zip(record.as_ref()).is_none_or(|(old, new)| {
                    new.role() != Some(Role::Worker) || **new != Record { healthy: new.healthy, ..Record::clone(old) }
                });
                self.holds.note_record(id, record.as_deref(), revision);
                set(&mut self.records, id, record.clone());
                self.encoded = Encoded::default();
                self.history.push_back(Change { revision, id, record, concerns_peers });
                if self.history.len() > HISTORY
                    && let Some(forgotten) = self.history.pop_front()
                {
                    self.floor = forgotten.revision;
                    if forgotten.concerns_peers {
                        self.peers_floor = forgotten.revision;
                    }
                }
            }
            Entry::Attempt(source, attempt) => set(&mut self.attempts, source, attempt),
            Entry::Hold(address, hold) => {
                self.index.set_address(address, None, hold.is_some());
                self.holds.set(address, hold, revision);
            }
            Entry::Kms(state) => self.kms = state.unwrap_or_default(),
            Entry::Revocations(count) => self.revocations = count.unwrap_or(0),
            Entry::Other => {}
        }
    }
}

pub(super) fn set<K: Ord, V>(map: &mut BTreeMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

#[cfg(test)]
pub(super) mod tests {
    use cairn_model::{Ranges, WireguardKey};

    use super::*;

    pub fn record(slot: u32) -> Record {
        Record {
            id: NodeId(u128::from(slot).to_be_bytes()),
            name: format!("node-{slot}").parse().unwrap(),
            wireguard: WireguardKey([0; 32]),
            addresses: Ranges::default().addresses(slot).unwrap(),
            phase: Phase::Joining { deadline: 0 },
            healthy: false,
            node: None,
        }
    }

    /// A control plane, a worker and an operator's machine, at revision 1.
    pub fn sample() -> View {
        let sample: BTreeMap<String, String> =
            serde_json::from_str(include_str!("../../tests/samples/etcd-records-v1.json")).unwrap();
        let mut view = View::default();
        for (key, value) in &sample {
            view.apply(1, Entry::parse(key, Some(value.as_bytes())).unwrap());
        }
        view
    }

    #[test]
    fn the_records_of_version_1_are_read_and_later_ones_refused() {
        let view = sample();
        let mut records: Vec<_> = view.records.values().map(|record| (record.name.as_str(), record.role())).collect();
        records.sort();
        assert_eq!(records, [("first", Some(Role::ControlPlane)), ("laptop", None), ("worker", Some(Role::Worker))]);
        assert!(view.attempts.len() == 1 && view.live(view.leader.unwrap()).is_some());

        assert!(Entry::parse(VERSION, Some(b"1")).is_ok());
        let refusal = Entry::parse(VERSION, Some(b"2")).err().unwrap();
        assert!(format!("{refusal:#}").contains("version 2; boot the release that wrote them"));
    }

    #[test]
    fn a_later_releases_key_is_ignored() {
        assert!(matches!(Entry::parse("/cairn/v1/upgrades/1", Some(b"\xff")), Ok(Entry::Other)));
    }
}
