//! The background work that one control plane does for all. Each duty is a controller, so that none waits for another.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_attest::Policy;
use cairn_kube::manifests::Rollout;
use cairn_kube::{Fence, joining_node, labels, nodes};
use cairn_model::{NodeId, Phase};
use cairn_registry::vanished::Vanished;
use cairn_registry::{Term, View, Writes, admission, attestation, holds, membership, now};
use futures::FutureExt;
use tokio::time::{Instant, timeout};

use super::gathering::Gatherer;
use super::{ControlPlane, outreach, removal, volumes, within};
use crate::controller::{self, Next, Reconcile, Runner};
use crate::member::report::Reports;

/// For clearing away one node, however slow Kubernetes is.
const REMOVAL_LIMIT: Duration = Duration::from_secs(60);
/// How many times `silence` a member may be silent without a Node: enough to reboot, and register again.
const SILENCES_UNTIL_VANISHED: u32 = 8;
/// A node may miss one interval, as when the control plane that heard it is lost.
const INTERVALS_UNTIL_OVERDUE: u32 = 2;
const LAST_RETRY_OF_MANIFESTS: Duration = Duration::from_secs(30);

struct Election {
    plane: Arc<ControlPlane>,
    report: Reports,
    /// Runs the duties while this control plane leads.
    duties: Runner,
}

/// One spell as leader.
#[derive(Clone)]
pub struct Leading {
    pub plane: Arc<ControlPlane>,
    term: Term,
    /// Fails once the term has ended. It comes before each change to Kubernetes.
    pub fence: Fence,
}

pub fn start(runner: &Runner, plane: Arc<ControlPlane>, report: Reports) {
    let round = plane.store.timing.round;
    let controller = runner.controller("election").input(plane.store.subscribe()).retry(round / 2, round);
    controller.start(Election { plane, report, duties: runner.group() });
}

impl Reconcile for Election {
    async fn reconcile(&mut self) -> Result<Next> {
        let store = &self.plane.store;
        if store.view().leader.is_some() {
            return Ok(Next::OnChange);
        }
        if let Some(term) = store.campaign(self.plane.peers.id).await? {
            tracing::info!("this control plane leads");
            controller::working();
            self.start_duties(term);
            store.hold(&term).await;
            self.duties.stop().await;
            tracing::info!("this control plane no longer leads");
        }
        Ok(Next::After(store.timing.round / 2))
    }
}

impl Election {
    fn start_duties(&self, term: Term) {
        let Self { plane, duties, .. } = self;
        let timing = plane.store.timing;
        let store = plane.store.clone();
        let fence: Fence = Arc::new(move || {
            let store = store.clone();
            async move { Ok(store.confirm(&term).await?) }.boxed()
        });
        let leading = Leading { plane: plane.clone(), term, fence: fence.clone() };
        let duty = |name| duties.controller(name).retry(timing.round, timing.round);

        let began = Instant::now();
        duty("node-health").start(NodeHealth { leading: leading.clone(), began, gatherer: Gatherer::default() });
        let policy = plane.authority.policy();
        duty("overdue-evidence").start(Overdue { leading: leading.clone(), policy, watched: HashMap::new() });
        duty("join-expiry").start_with(leading.clone(), expire_joins);
        duty("etcd-members").start_with(leading.clone(), |Leading { plane, term, .. }| async move {
            plane.store.reconcile_etcd(&term).await?;
            Ok(Next::After(plane.store.timing.round))
        });
        duty("node-removal").input(plane.store.subscribe()).start_with(leading.clone(), finish_removals);
        duty("address-release").input(plane.store.subscribe()).start_with(plane.clone(), |plane| async move {
            removal::release_addresses(&plane).await?;
            let is_waiting = plane.store.view().holds.count() > 0;
            Ok(if is_waiting { Next::After(plane.store.timing.round) } else { Next::OnChange })
        });
        let sweeper = duties.controller("deleted-instances").retry(timing.silence, timing.silence);
        sweeper.start_with((leading.clone(), Arc::new(Vanished::default())), sweep);
        duty("absent-nodes").start_with(plane.clone(), outreach::call_absent_nodes);

        let seen = Arc::new(labels::Nodes::default());
        duty("node-labels").start_with((leading.clone(), seen.clone()), label_nodes);
        let kubernetes = plane.kubernetes.clone();
        duty("node-watch").serve(async move { seen.watch(&kubernetes).await });
        duty("joining-nodes").serve(joining_node::control(plane.kubernetes.clone(), fence));
        duty("volumes").serve(volumes::provide(leading.clone()));
        let manifests = duties.controller("manifests").input(plane.spec.subscribe()).input(self.report.subscribe());
        let applier = Manifests { leading, report: self.report.clone(), version: None, rollout: None };
        manifests.retry(timing.round, LAST_RETRY_OF_MANIFESTS).start(applier);
    }
}

impl Leading {
    /// Writes one batch of changes. After a full one there may be more, so the next round follows at once.
    async fn settle(&self, decide: impl Fn(&View, &mut Writes)) -> Result<Next> {
        let is_full = self.plane.store.write(Some(&self.term), |view, writes| {
            decide(view, writes);
            writes.is_full()
        });
        Ok(Next::After(if is_full.await? { Duration::ZERO } else { self.plane.store.timing.round }))
    }
}

async fn label_nodes((Leading { plane, fence, .. }, seen): (Leading, Arc<labels::Nodes>)) -> Result<Next> {
    // A copy that is not loaded yet would take every node's labels.
    plane.store.require_quorum()?;
    let wanted = seen.wanted(&plane.store.view().records, &plane.spec.get().settings);
    seen.mark(&plane.kubernetes, &wanted, &fence).await?;
    Ok(Next::After(plane.store.timing.round))
}

async fn expire_joins(Leading { plane, term, .. }: Leading) -> Result<Next> {
    let expired = plane.store.write(Some(&term), |view, writes| {
        membership::expire_joins(now(), view, writes);
        if writes.is_empty() {
            admission::forget_old_attempts(now(), view, writes);
        }
    });
    expired.await?;
    Ok(Next::After(plane.store.timing.round))
}

async fn sweep((Leading { plane, term, .. }, vanished): (Leading, Arc<Vanished>)) -> Result<Next> {
    let silence = plane.store.timing.silence;
    let present = async {
        let records = plane.store.records(|_| true);
        let listing = nodes::present_or_with_volumes(&plane.kubernetes, &records);
        timeout(silence, listing).await.context("no list of Nodes")?
    };
    vanished.sweep(&plane.store, &term, silence * SILENCES_UNTIL_VANISHED, present).await?;
    Ok(Next::After(silence))
}

/// Gathers the heartbeats from all control planes, and writes the changes of health that follow.
struct NodeHealth {
    leading: Leading,
    began: Instant,
    gatherer: Gatherer,
}

impl Reconcile for NodeHealth {
    async fn reconcile(&mut self) -> Result<Next> {
        let plane = &self.leading.plane;
        let timing = plane.store.timing;
        self.gatherer.gather(plane).await;
        let heard = plane.heartbeats.ages(timing.silence);
        // What the lost leader had heard is lost with it.
        let listened_long_enough = self.began.elapsed() > timing.silence;
        let health = |id| Some(heard.contains_key(&id)).filter(|healthy| *healthy || listened_long_enough);
        self.leading.settle(|view, writes| membership::settle_health(health, view, writes)).await
    }
}

/// Says whose evidence is overdue, and who is isolated. A new leader, node or policy begins a node's time anew.
struct Overdue {
    leading: Leading,
    policy: Arc<Policy>,
    /// Since when it has watched each node under this policy.
    watched: HashMap<NodeId, Instant>,
}

impl Reconcile for Overdue {
    async fn reconcile(&mut self) -> Result<Next> {
        let Self { leading, policy, watched } = self;
        let ControlPlane { store, authority, .. } = &*leading.plane;
        let enforced = authority.policy();
        if *policy != enforced {
            *policy = enforced;
            watched.clear();
        }
        let since = |id: &NodeId| (*id, watched.get(id).copied().unwrap_or_else(Instant::now));
        *watched = store.view().records.keys().map(since).collect();

        let limit = policy.reattestation.interval * INTERVALS_UNTIL_OVERDUE + store.timing.silence;
        let ages = authority.passes.ages(limit);
        let now = Instant::now();
        let recent = |id| attestation::is_recent(ages.get(&id).copied(), now - *watched.get(&id)?, limit);
        let settled = leading.settle(|view, writes| {
            if authority.policy_in(view) == *policy {
                attestation::settle(recent, policy.reattestation.on_failure, view, writes);
            }
        });
        settled.await
    }
}

/// Applies the owner's manifests.
struct Manifests {
    leading: Leading,
    report: Reports,
    /// Of the specification whose manifests it has begun to apply.
    version: Option<u64>,
    /// It remembers what has been applied, and goes once all is.
    rollout: Option<Rollout>,
}

impl Reconcile for Manifests {
    async fn reconcile(&mut self) -> Result<Next> {
        let Leading { plane, fence, .. } = &self.leading;
        let held = plane.spec.held();
        // The leader is chosen before its API server starts.
        if held.spec.settings.manifests.is_empty() || !self.report.borrow().api_ready {
            return Ok(Next::OnChange);
        }
        if self.version != Some(held.version) {
            self.rollout = Some(Rollout::new(&held.spec.settings)?);
            self.version = Some(held.version);
        }
        let Some(rollout) = &mut self.rollout else { return Ok(Next::OnChange) };
        tokio::select! {
            advanced = rollout.advance(&plane.kubernetes, fence) => advanced?,
            () = plane.spec.until_held(held.version + 1) => return Ok(Next::After(Duration::ZERO)),
        }
        self.rollout = None;
        Ok(Next::OnChange)
    }
}

/// A record goes last, so that its name is not given again while anything still refers to it.
async fn finish_removals(Leading { plane, term, fence }: Leading) -> Result<Next> {
    let store = &plane.store;
    let leaving = store.records(|record| record.phase == Phase::Leaving);
    // A control plane waits until it is out of etcd, which the registry does not show.
    let next = if leaving.is_empty() { Next::OnChange } else { Next::After(store.timing.round) };
    for record in leaving {
        if record.is_control_plane() && store.is_in_etcd(&record).await? {
            continue;
        }
        if record.node.is_some() {
            let deleted = within(REMOVAL_LIMIT, "no answer", nodes::delete(&plane.kubernetes, &record.name, &fence));
            deleted.await.with_context(|| format!("Node {}", record.name))?;
        }
        store.write(Some(&term), |view, writes| holds::replace_record(record.id, view, writes)).await?;
        tracing::info!("{} is out of the cluster", record.name);
    }
    Ok(next)
}
