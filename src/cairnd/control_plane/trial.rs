//! Takes a trial to its end. Every control plane does, so a change needs neither the command nor a leader.

use std::sync::Arc;

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_model::{Invalid, NodeId};
use cairn_registry::restart::Restart;
use cairn_registry::trial::{Running, Trial, Verdict};
use cairn_registry::{View, Writes};
use cairn_trust::Versioned;
use tokio::time::Instant;
use tonic::Status;

use super::{ControlPlane, conditions};
use crate::controller::{Next, Reconcile, Runner};

/// How many times `silence` a trial may go without progress. An API server needs up to 12 to fail.
const PATIENCE: u32 = 15;

/// The version and the first node of a trial, which tell its stages from all others.
type Stage = (u64, Option<NodeId>);

impl ControlPlane {
    /// What a node is to try, unless it has a version as high.
    pub fn trial_for(&self, id: NodeId, its_version: u64) -> Result<Option<Versioned>, Invalid> {
        let view = self.store.view();
        let due = view.running_trial().filter(|trial| trial.includes(id) && trial.version > its_version);
        due.map(|trial| self.open_trial(trial)).transpose()
    }

    pub(super) fn open_trial(&self, trial: &Running) -> Result<Versioned, Invalid> {
        self.authority.decrypt_spec(&BASE64_STANDARD.decode(&trial.spec).unwrap_or_default())?.try_into()
    }
}

/// Returns the version that will hold when it has ended, with either content.
pub fn begin(plane: &ControlPlane, new: &Versioned, first: NodeId, writes: &mut Writes) -> Result<u64, Status> {
    let spec = BASE64_STANDARD.encode(plane.authority.encrypt_spec(new)?);
    writes.set_trial(Some(&Trial::Running(Running {
        version: new.version,
        spec,
        only: Some(first),
        down: Default::default(),
    })));
    Ok(new.version + 1)
}

struct Judge {
    plane: Arc<ControlPlane>,
    /// Where the trial stood at the last look, and since when.
    last: Option<(Stage, Verdict)>,
    since: Instant,
}

pub fn start(runner: &Runner, plane: Arc<ControlPlane>) {
    let controller = runner.controller("specification-trial").input(plane.store.subscribe());
    controller.start(Judge { plane, last: None, since: Instant::now() });
}

impl Reconcile for Judge {
    async fn reconcile(&mut self) -> Result<Next> {
        let plane = &self.plane;
        let timing = plane.store.timing;
        if plane.store.view().running_trial().is_none() {
            return Ok(Next::OnChange);
        }
        let heard = conditions::gather(plane, 0, |other| other.healthy).await;
        let now = {
            let view = plane.store.view();
            view.running_trial().map(|trial| ((trial.version, trial.only), trial.judge(&view, &heard)))
        };
        if now != self.last {
            self.last = now;
            self.since = Instant::now();
        }
        if let Some((stage, verdict)) = &self.last {
            let is_overdue = self.since.elapsed() > timing.silence * PATIENCE;
            plane
                .store
                .transact(None, |view, writes| advance(plane, *stage, verdict, is_overdue, view, writes))
                .await?;
        }
        Ok(Next::After(timing.round))
    }
}

fn advance(
    plane: &ControlPlane,
    stage: Stage,
    verdict: &Verdict,
    is_overdue: bool,
    view: &View,
    writes: &mut Writes,
) -> Result<(), Status> {
    let Some(trial) = view.running_trial().filter(|trial| (trial.version, trial.only) == stage) else { return Ok(()) };
    let held = plane.spec_in(view)?;
    // A restore has overtaken it, or a control plane that knows nothing of trials.
    if held.version >= trial.version {
        writes.set_trial(None);
        return Ok(());
    }
    let failure = match (verdict, trial.only) {
        (Verdict::Wait(_), _) if !is_overdue => return Ok(()),
        (Verdict::Failed(cause), _) => Some(cause.clone()),
        (Verdict::Wait(names), Some(_)) => Some(format!("{} did not put the change in force", names.join(", "))),
        (Verdict::Passed, Some(_)) => {
            writes.set_trial(Some(&Trial::Running(trial.on_all(view))));
            return Ok(());
        }
        // A node that keeps its verdict to itself must not hold up the others for ever.
        (Verdict::Passed | Verdict::Wait(_), None) => None,
    };
    let spec = match failure {
        Some(_) => held.spec,
        None => plane.open_trial(trial)?.spec,
    };
    // A later version either way, since that is all that nodes take.
    let version = trial.version + 1;
    writes.put_spec(plane.authority.encrypt_spec(&Versioned { version, spec })?);
    writes.set_trial(failure.map(|cause| Trial::Failed { version, cause }).as_ref());
    if matches!(view.restart, Some(Restart::Failed { .. })) {
        writes.set_restart(None);
    }
    Ok(())
}
