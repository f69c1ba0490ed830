//! The background work that one control plane does for all. Each duty has its own loop, so that none waits for another.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use cairn_api as api;
use cairn_kube::joining_node::{self, Fence};
use cairn_kube::volumes::Inventory;
use cairn_kube::{labels, nodes};
use cairn_model::Phase;
use cairn_registry::vanished::Vanished;
use cairn_registry::{Term, admission, holds, membership, now};
use futures::FutureExt;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tonic::Status;

use super::gathering::Gatherer;
use super::{ControlPlane, outreach, removal, standing};

/// For clearing away one node, however slow Kubernetes is.
const REMOVAL_LIMIT: Duration = Duration::from_secs(60);
/// How many times `silence` a member may be silent without a Node: enough to reboot, and register again.
const SILENCES_UNTIL_VANISHED: u32 = 8;

pub async fn run(plane: Arc<ControlPlane>) -> Infallible {
    loop {
        if let Ok(Some(term)) = plane.store.campaign(plane.member.id).await {
            tracing::info!("this control plane leads");
            tokio::select! {
                () = plane.store.hold(&term) => {}
                () = lead(&plane, term).boxed() => {}
            }
            tracing::info!("this control plane no longer leads");
        }
        sleep(plane.store.timing.round / 2).await;
    }
}

async fn lead(plane: &Arc<ControlPlane>, term: Term) {
    let (store, round) = (&plane.store, plane.store.timing.round);
    let fence: Fence = {
        let plane = plane.clone();
        Arc::new(move || {
            let plane = plane.clone();
            async move { Ok(plane.store.confirm(&term).await?) }.boxed()
        })
    };
    let expire = || async {
        let expired = store.transact(Some(&term), |view, writes| {
            membership::expire_joins(now(), view, writes);
            if writes.is_empty() {
                admission::forget_old_attempts(now(), view, writes);
            }
            Ok(())
        });
        Ok(expired.await?)
    };
    let nodes = labels::Nodes::default();
    let volumes = watch::Sender::<Option<Inventory>>::default();
    let mark = || async {
        // A copy that is not loaded yet would take every node's labels.
        store.require_quorum()?;
        let wanted = {
            let (spec, view) = (plane.member.spec(), store.view());
            let mut wanted = labels::wanted(&view.records);
            labels::add_groups(&mut wanted, &view.records, &spec.settings);
            if let Some(volumes) = &*volumes.borrow() {
                labels::add_volumes(&mut wanted, &volumes.holders(view.records.values()));
            }
            wanted
        };
        nodes.mark(&plane.kubernetes, &wanted, &fence).await
    };
    let (vanished, silence) = (Vanished::default(), store.timing.silence);
    let present = || async {
        let records: Vec<_> = store.view().records.values().cloned().collect();
        let listing = nodes::present_or_with_volumes(&plane.kubernetes, &records);
        timeout(silence, listing).await.context("no list of Nodes")?
    };
    let sweep = || vanished.sweep(store, &term, silence * SILENCES_UNTIL_VANISHED, present());
    tokio::join!(
        watch_health(plane, &term),
        standing::settle(plane, &term),
        nodes.watch(&plane.kubernetes),
        Inventory::watch(&plane.kubernetes, &volumes).boxed(),
        super::manifests::keep_applied(plane, &fence),
        repeat("labelling Nodes", round, mark),
        repeat("expiring joins", round, expire),
        repeat("reconciling etcd", round, || async { Ok(store.reconcile_etcd(&term).await?) }),
        repeat("removing nodes", round, || finish_removals(plane, &term, &fence)),
        repeat("releasing addresses", round, || async { Ok(removal::release_addresses(plane).await?) }),
        repeat("removing deleted instances", silence, sweep),
        repeat("calling absent nodes", store.timing.silence / 2, || outreach::call_absent_nodes(plane)),
        super::volumes::provide(plane, &fence).boxed(),
        joining_node::control(plane.kubernetes.clone(), fence.clone()),
    );
}

async fn repeat<F: Future<Output = Result<()>>>(duty: &str, round: Duration, work: impl Fn() -> F) {
    let mut last_cause = String::new();
    loop {
        if let Err(error) = work().await {
            let cause = error.downcast_ref::<Status>().map_or_else(|| format!("{error:#}"), api::explain);
            if cause != last_cause {
                tracing::warn!("{duty}: {cause}");
                last_cause = cause;
            }
        }
        sleep(round).await;
    }
}

/// Gathers the heartbeats from all control planes, and writes the changes of health that follow.
async fn watch_health(plane: &ControlPlane, term: &Term) {
    let (store, timing, began) = (&plane.store, plane.store.timing, Instant::now());
    let mut gatherer = Gatherer::default();
    loop {
        gatherer.gather(plane).await;
        let heard = plane.heartbeats.ages(timing.silence);
        // What the lost leader had heard is lost with it.
        let listened_long_enough = began.elapsed() > timing.silence;
        let verdict = |id| Some(heard.contains_key(&id)).filter(|healthy| *healthy || listened_long_enough);
        let settled = store.transact(Some(term), |view, writes| {
            membership::settle_health(verdict, view, writes);
            Ok(!writes.is_full())
        });
        // After a full batch there may be more.
        if settled.await.unwrap_or(true) {
            sleep(timing.round).await;
        }
    }
}

/// A record goes last, so that its name is not given again while anything still refers to it.
async fn finish_removals(plane: &ControlPlane, term: &Term, fence: &Fence) -> Result<()> {
    let store = &plane.store;
    let leaving: Vec<_> =
        store.view().records.values().filter(|record| record.phase == Phase::Leaving).cloned().collect();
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
    Ok(())
}
