//! The background work that one control plane does for all. Each duty is a controller, so that none waits for another.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use cairn_kube::{Fence, joining_node, labels, nodes};
use cairn_model::Phase;
use cairn_registry::vanished::Vanished;
use cairn_registry::{Term, admission, holds, membership, now};
use futures::FutureExt;
use tokio::time::{Instant, timeout};

use super::gathering::Gatherer;
use super::{ControlPlane, manifests, outreach, overdue, removal, volumes};
use crate::controller::{self, Next, Reconcile, Runner};
use crate::member::report::Reports;

/// For clearing away one node, however slow Kubernetes is.
const REMOVAL_LIMIT: Duration = Duration::from_secs(60);
/// How many times `silence` a member may be silent without a Node: enough to reboot, and register again.
const SILENCES_UNTIL_VANISHED: u32 = 8;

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
    pub term: Term,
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

        duty("node-health").start(NodeHealth {
            leading: leading.clone(),
            began: Instant::now(),
            gatherer: Default::default(),
        });
        duty("overdue-evidence").start(overdue::Overdue::new(leading.clone()));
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
        manifests::start(duties, leading, self.report.subscribe());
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
    let expired = plane.store.transact(Some(&term), |view, writes| {
        membership::expire_joins(now(), view, writes);
        if writes.is_empty() {
            admission::forget_old_attempts(now(), view, writes);
        }
        Ok(())
    });
    expired.await?;
    Ok(Next::After(plane.store.timing.round))
}

async fn sweep((Leading { plane, term, .. }, vanished): (Leading, Arc<Vanished>)) -> Result<Next> {
    let silence = plane.store.timing.silence;
    let present = async {
        let records: Vec<_> = plane.store.view().records.values().cloned().collect();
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
        let Leading { plane, term, .. } = &self.leading;
        let timing = plane.store.timing;
        self.gatherer.gather(plane).await;
        let heard = plane.heartbeats.ages(timing.silence);
        // What the lost leader had heard is lost with it.
        let listened_long_enough = self.began.elapsed() > timing.silence;
        let health = |id| Some(heard.contains_key(&id)).filter(|healthy| *healthy || listened_long_enough);
        let settled = plane.store.transact(Some(term), |view, writes| {
            membership::settle_health(health, view, writes);
            Ok(writes.is_full())
        });
        // After a full batch there may be more.
        Ok(Next::After(if settled.await? { Duration::ZERO } else { timing.round }))
    }
}

/// A record goes last, so that its name is not given again while anything still refers to it.
async fn finish_removals(leading: Leading) -> Result<Next> {
    let Leading { plane, term, fence } = &leading;
    let store = &plane.store;
    let leaving: Vec<_> =
        store.view().records.values().filter(|record| record.phase == Phase::Leaving).cloned().collect();
    // A control plane waits until it is out of etcd, which the registry does not show.
    let next = if leaving.is_empty() { Next::OnChange } else { Next::After(store.timing.round) };
    for record in leaving {
        if record.is_control_plane() && store.is_in_etcd(&record).await? {
            continue;
        }
        if record.node.is_some() {
            let deleted = timeout(REMOVAL_LIMIT, nodes::delete(&plane.kubernetes, &record.name, fence)).await;
            deleted.unwrap_or_else(|_| Err(anyhow!("no answer"))).with_context(|| format!("Node {}", record.name))?;
        }
        let deleted = store.transact(Some(term), |view, writes| {
            holds::replace_record(record.id, view, writes);
            Ok(())
        });
        deleted.await?;
        tracing::info!("{} is out of the cluster", record.name);
    }
    Ok(next)
}
