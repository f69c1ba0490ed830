//! Resolves Kubernetes' NetworkPolicies for all nodes, so that no worker needs to read pods or namespaces.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use cairn_api as api;
use cairn_kube::network_policy::{PodRanges, Resolved, Watcher};
use tokio::sync::watch;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

use super::ControlPlane;
use crate::controller::{self, Runner};

/// The least time between two rounds. A round that takes long is followed by a pause of three times that.
const PAUSE: Duration = Duration::from_millis(50);
/// A round also waits for the API server.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// `None` while this control plane cannot tell what is current.
pub type Published = watch::Sender<Option<Arc<Resolved>>>;

pub fn start(runner: &Runner, plane: Arc<ControlPlane>) {
    let round = plane.store.timing.round;
    runner.controller("network-policy-source").retry(round, round).start_with(plane, |plane| async move {
        let Err(error) = follow(&plane).await;
        plane.network_rules.send_replace(None);
        Err(error)
    });
}

async fn follow(plane: &ControlPlane) -> Result<Infallible> {
    let (mut watcher, mut ranges) = (Watcher::new(&plane.kubernetes), pod_ranges(plane)?);
    let (mut resolved, mut is_stale, mut due) = (Arc::<Resolved>::default(), true, Instant::now());
    let mut rounds = interval(plane.store.timing.round);
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        tokio::select! {
            changed = watcher.step() => is_stale |= changed?,
            _ = rounds.tick() => is_stale |= std::mem::replace(&mut ranges, pod_ranges(plane)?) != ranges,
            () = sleep_until(due), if is_stale && watcher.has_listed_all() => {
                let began = Instant::now();
                resolved = Arc::new(watcher.resolve(ranges.clone(), resolved).await?);
                plane.network_rules.send_replace(Some(resolved.clone()));
                controller::working();
                (is_stale, due) = (false, Instant::now() + (began.elapsed() * 3).clamp(PAUSE, LONGEST_PAUSE));
            }
        }
    }
}

fn pod_ranges(plane: &ControlPlane) -> Result<PodRanges> {
    // Without quorum the API server's watches just fall silent, and members would never look elsewhere.
    plane.store.require_quorum().map_err(|status| anyhow!(api::explain(&status)))?;
    let view = plane.store.view();
    let nodes = view.records.values().filter(|record| record.node.is_some());
    Ok(nodes.map(|record| (record.name.to_string(), record.addresses.pods)).collect())
}
