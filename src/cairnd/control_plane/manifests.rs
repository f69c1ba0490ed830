//! The leader's duty to apply the owner's manifests.

use std::time::Duration;

use anyhow::Result;
use cairn_kube::manifests::Rollout;
use tokio::sync::watch::Receiver;

use super::leader::Leading;
use crate::controller::{Next, Reconcile, Runner};
use crate::member::report::Report;

const LAST_RETRY: Duration = Duration::from_secs(30);

struct Applier {
    leading: Leading,
    report: Receiver<Report>,
    /// Of this version of the specification. It remembers what has been applied.
    rollout: Option<(u64, Rollout)>,
    finished: Option<u64>,
}

pub fn start(runner: &Runner, leading: Leading, report: Receiver<Report>) {
    let controller = runner.controller("manifests").input(leading.plane.spec.subscribe()).input(report.clone());
    let controller = controller.retry(leading.plane.store.timing.round, LAST_RETRY);
    controller.start(Applier { leading, report, rollout: None, finished: None });
}

impl Reconcile for Applier {
    async fn reconcile(&mut self) -> Result<Next> {
        let Leading { plane, fence, .. } = &self.leading;
        let held = plane.spec.held();
        // The leader is chosen before its API server starts.
        if held.spec.settings.manifests.is_empty()
            || self.finished == Some(held.version)
            || !self.report.borrow().api_ready
        {
            return Ok(Next::OnChange);
        }
        let (_, rollout) = match self.rollout.take().filter(|(version, _)| *version == held.version) {
            Some(begun) => self.rollout.insert(begun),
            None => self.rollout.insert((held.version, Rollout::new(&held.spec.settings)?)),
        };
        tokio::select! {
            advanced = rollout.advance(&plane.kubernetes, fence) => advanced?,
            () = plane.spec.until_held(held.version + 1) => return Ok(Next::After(Duration::ZERO)),
        }
        self.finished = Some(held.version);
        self.rollout = None;
        Ok(Next::OnChange)
    }
}
