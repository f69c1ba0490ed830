//! A control plane's registry, with the policy and the revocation counter that follow from it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_api as api;
use cairn_attest::{AttestationResult, Policy};
use cairn_channel as channel;
use cairn_kube::kms::wrap::{unwrap, wrap};
use cairn_model::{ClusterId, Invalid, NodeId, Record, Role};
use cairn_os::tasks::blocking;
use cairn_registry::{Heartbeats, Store, View, attestation, membership, now};
use prost::Message;
use tokio::sync::{Mutex, watch};
use tonic::Status;
use zeroize::Zeroizing;

use crate::issuer::Issuer;
use crate::member::Member;
use crate::revocations::Valid;
use crate::spec::Versioned;
use crate::stored::REVOCATIONS;

/// In base64, as a trial has it, a specification still fits etcd's 1.5 MiB for a request.
const MAX_SPEC_BYTES: usize = 1 << 20;

/// The members whose evidence was refused, each with the policy that was used and the reason.
pub type Refusals = BTreeMap<NodeId, (Arc<Policy>, String)>;

pub struct Authority {
    pub store: Arc<Store>,
    /// When each node's evidence last passed. Only changes of attestation status reach etcd.
    pub passes: Heartbeats,
    pub(crate) member: Arc<Member>,
    pub(crate) issuer: Arc<Issuer>,
    /// Those that are not in the registry yet. Each member has one place, and unauthenticated peers have none.
    unwritten: watch::Sender<Refusals>,
    /// The highest revocation counter that a power cut cannot take back.
    settled: AtomicU64,
    /// What the state disk has been given. Held to write it.
    saved: Mutex<Option<Valid>>,
}

impl Authority {
    /// It is of no use until the store runs.
    pub fn new(member: Arc<Member>, store: Store) -> Result<Self> {
        let issuer = member.bundle.issuer.clone().context("this node is not a control plane")?;
        store.raise_floor(member.own.boot.saved.floor()?.saturating_sub(issuer.first_count()));
        Ok(Self {
            store: store.into(),
            passes: Heartbeats::default(),
            unwritten: watch::Sender::default(),
            settled: AtomicU64::default(),
            saved: Mutex::default(),
            member,
            issuer,
        })
    }

    /// Succeeds once the registry is in service. The founder enters itself.
    pub async fn enter(&self) -> Result<(), Status> {
        let bundle = &self.member.bundle;
        // A registry is empty only before this write, so a founder that was removed does not return.
        let entered = self.store.write(None, |view, writes| {
            if bundle.founds_cluster() && view.records.is_empty() {
                writes.put(&bundle.record);
            }
        });
        entered.await
    }

    /// For a node whose credentials have stopped working.
    pub fn disconnect(&self, id: NodeId) {
        self.member.own.server.disconnect(id);
        self.passes.forget(id);
    }

    pub fn cluster_id(&self) -> ClusterId {
        self.issuer.cluster_id()
    }

    /// The one that this node judges by.
    pub fn policy(&self) -> Arc<Policy> {
        self.issuer.policy()
    }

    /// The registry's or, until the owner applies one, the one that the cluster began with.
    pub fn policy_in(&self, view: &View) -> Arc<Policy> {
        view.policy.clone().unwrap_or_else(|| self.policy())
    }

    pub async fn until_enforced(&self, policy: &Arc<Policy>) {
        self.issuer.until_enforced(policy).await;
    }

    /// What a member needs to know of the policy.
    pub fn terms(&self) -> api::UpdateNodeStatusResponse {
        // The digest first: a member that gets an old one with a new interval takes the next reply too.
        let policy_digest = self.issuer.policy_digest().to_string();
        let attestation_interval = self.policy().reattestation.interval.as_secs().try_into().unwrap_or(u32::MAX);
        api::UpdateNodeStatusResponse { policy_digest, attestation_interval, ..Default::default() }
    }

    /// Judges by the registry's policy and operators from here on. The registry must be in service.
    pub fn enforce(&self) {
        // The copy is held meanwhile, so an older one never follows a newer.
        let view = self.store.view();
        self.member.operators.take(&view.operators);
        let held = self.policy();
        let Some(wanted) = view.policy.as_ref().filter(|wanted| !Arc::ptr_eq(wanted, &held)) else { return };
        self.issuer.enforce(wanted.clone());
        if *wanted != held {
            // Their evidence has passed only the old one.
            self.member.own.server.close_attesters();
            tracing::info!("the policy has changed");
        }
    }

    /// Keeps on the state disk what a cold start needs: the policy, and what is valid at the present count.
    pub async fn save(&self) -> Result<()> {
        let mut saved = self.saved.lock().await;
        let (policy, valid) = {
            let view = self.store.view();
            (view.policy.clone(), self.valid_in(&view))
        };
        if saved.as_ref() == Some(&valid) {
            return Ok(());
        }
        let stored = self.member.stored.clone();
        let kept = blocking(move || policy.map_or(Ok(()), |policy| stored.save_policy(&policy))).await;
        self.settle_revocations().await.context("cannot keep the revocation counter")?;
        let (folder, list) = (self.member.stored.folder.clone(), valid.clone());
        blocking(move || folder.write_json(REVOCATIONS, &list)).await?;
        kept.context("cannot keep the policy on the state disk")?;
        *saved = Some(valid);
        Ok(())
    }

    fn valid_in(&self, view: &View) -> Valid {
        Valid {
            counter: self.counter_in(view),
            policy: self.issuer.digest_of(&self.policy_in(view)),
            control_planes: view.control_planes().filter(|record| record.is_live()).map(|record| record.id).collect(),
            operators: view.operators.iter().filter(|held| !held.revoked).map(|held| held.id).collect(),
        }
    }

    pub(crate) fn counter_in(&self, view: &View) -> u64 {
        self.issuer.first_count().saturating_add(view.revocations)
    }

    /// Raises the floor to the registry's count, in the TPM too if that unlocks this node. It does not touch the disk.
    pub async fn settle_revocations(&self) -> Result<()> {
        let counter = self.counter_in(&self.store.view());
        if counter > self.settled.load(Ordering::Relaxed) {
            self.member.own.boot.saved.raise_floor(counter)?;
            self.member.own.disk.keep_counter(&self.member.bundle, counter).await?;
            self.settled.fetch_max(counter, Ordering::Relaxed);
        }
        Ok(())
    }

    pub async fn judge_self(&self, policy: Arc<Policy>) -> Result<AttestationResult, channel::Error> {
        self.member.own.judge_self(policy).await
    }

    /// Makes this control plane give its evidence again now.
    pub fn attest_again(&self) {
        self.member.own.hints.add([]);
    }

    /// Takes a member's evidence that passed the policy. Returns its record if it may have new certificates.
    pub(crate) async fn take_pass(&self, verdict: &AttestationResult) -> Result<Arc<Record>, Status> {
        let id = verdict.node_id();
        let image = &verdict.image.name;
        let record = self.store.live(id).await?.ok_or_else(|| membership::not_live(id, &self.store.view()))?;
        if let Err(status) = attestation::check_fixed(&record, verdict) {
            self.take_refusal(id, &self.policy(), status.message());
            return Err(status);
        }
        if self.unwritten.borrow().contains_key(&id) {
            return Err(Status::failed_precondition("earlier evidence of this node was refused"));
        }
        if attestation::passed(id, image, &self.store.view())?.is_some() {
            let update = self.store.transact(None, |view, writes| {
                attestation::passed(id, image, view)?.inspect(|record| writes.put(record));
                Ok(())
            });
            update.await?;
        }
        self.passes.hear(id, Duration::ZERO);
        Ok(record)
    }

    /// For evidence that came under the key of `id`. Returns whether that is a node of this cluster.
    pub fn take_refusal(&self, id: NodeId, policy: &Arc<Policy>, reason: &str) -> bool {
        let Some(record) = self.store.view().live(id) else { return false };
        if attestation::can_fail(&record) {
            self.unwritten.send_modify(|unwritten| {
                unwritten.entry(id).or_insert_with(|| (policy.clone(), reason.into()));
            });
        }
        true
    }

    pub fn unwritten_refusals(&self) -> watch::Receiver<Refusals> {
        self.unwritten.subscribe()
    }

    /// A refusal is kept until it is written, however long etcd is away.
    pub async fn write_refusals(&self) -> Result<(), Status> {
        let unwritten = self.unwritten.borrow().clone();
        for (id, (policy, reason)) in unwritten {
            let written = self.store.write(None, |view, writes| {
                // Under a policy that has been replaced since, the node is simply asked again.
                if self.policy_in(view) == policy {
                    attestation::fail(id, &reason, now(), policy.reattestation.on_failure, view, writes);
                }
            });
            written.await?;
            tracing::warn!("refused the evidence of node {id}: {reason}");
            self.unwritten.send_modify(|unwritten| drop(unwritten.remove(&id)));
        }
        Ok(())
    }

    /// For etcd. It is encrypted there, since it holds passwords and manifests.
    pub fn encrypt_spec(&self, spec: &Versioned) -> Result<Vec<u8>, Status> {
        let message = spec.message(Role::ControlPlane);
        let bytes = Zeroizing::new(message.encode_to_vec());
        // As every node will check it.
        Versioned::try_from(message)?;
        if bytes.len() > MAX_SPEC_BYTES {
            return Err(Status::invalid_argument(format!(
                "cluster.toml and the files that it names are over {MAX_SPEC_BYTES} bytes; leave some out"
            )));
        }
        wrap(&self.issuer.spec_key(), &bytes)
    }

    pub fn decrypt_spec(&self, encrypted: &[u8]) -> Result<api::VersionedSpec, Invalid> {
        let bytes = unwrap(&self.issuer.spec_key(), encrypted).ok();
        let message = bytes.and_then(|bytes| api::VersionedSpec::decode(bytes.as_slice()).ok());
        message.ok_or_else(|| Invalid("it is damaged, or is a later release's".into()))
    }
}
