//! The Specification service: a change, and how far a version is in force.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use cairn_api as api;
use cairn_api::specification_server::Specification;
use cairn_kube::{manifests, node_groups};
use cairn_model::{Record, Settings};
use cairn_registry::View;
use cairn_registry::heartbeats::Heard;
use cairn_registry::trial::{Restart, Trial, Verdict};
use tokio::time::timeout;
use tonic::{Request, Response};

use super::{Reply, Target, audit};
use crate::control_plane::{ControlPlane, gathering, spec, tenancy};

/// How many times `silence` a fault may take to mend by itself.
const PATIENCE: u32 = 3;

#[tonic::async_trait]
impl Specification for Target {
    async fn apply_spec(&self, request: Request<api::ApplySpecRequest>) -> Reply<api::ApplySpecResponse> {
        let dry_run = request.get_ref().dry_run;
        let reply = spec::apply(self.plane()?, request.into_inner()).await?;
        let is_idle = dry_run || reply.changes.is_empty();
        audit::about(format!("version {}{}", reply.version, if is_idle { ", which changed nothing" } else { "" }));
        Ok(Response::new(reply))
    }

    async fn get_spec_progress(
        &self,
        request: Request<api::SpecProgressRequest>,
    ) -> Reply<api::GetSpecProgressResponse> {
        let (plane, version) = (self.plane()?, request.get_ref().version);
        let store = &plane.store;
        store.catch_up().await?;
        let heard = gathering::conditions(plane, version, |other| other.healthy).await;
        let (mut progress, spec) = {
            let view = store.view();
            let mut progress = of_nodes(&view, &heard, version);
            if let Some(trial) = view.running_trial() {
                progress.on_trial = true;
                if let Verdict::Wait(names) = trial.judge(&view, &heard) {
                    progress.trying = names;
                }
            }
            if let Some(Trial::Failed { version: failed, cause }) = &view.trial
                && *failed == version
            {
                (progress.failure, progress.went_back) = (cause.clone(), true);
            } else if let Some(Restart::Failed { version: failed, cause }) = &view.restart
                && *failed >= version
                && !progress.on_trial
            {
                progress.failure.clone_from(cause);
            }
            (progress, plane.spec_in(&view)?.spec)
        };
        progress.patience_seconds = (store.timing.silence * PATIENCE).as_secs();
        if progress.waiting.is_empty() && !progress.on_trial {
            let checked = timeout(store.timing.etcd * 2, check_kubernetes(plane, &spec.settings)).await;
            if let Err(error) = checked.context("the API server does not answer").flatten() {
                progress.unapplied = format!("{error:#}");
            }
        }
        Ok(Response::new(progress))
    }

    async fn list_spec_holders(
        &self,
        request: Request<api::SpecProgressRequest>,
    ) -> Reply<api::ListSpecHoldersResponse> {
        let plane = self.plane()?;
        Ok(Response::new(plane.conditions.list(request.into_inner().version, plane.store.timing.silence)))
    }
}

fn of_nodes(view: &View, heard: &Heard, version: u64) -> api::GetSpecProgressResponse {
    let mut progress = api::GetSpecProgressResponse::default();
    for record in view.records.values().filter(|record| record.node.is_some() && record.is_live()) {
        let (name, condition) = (record.name.to_string(), heard.condition(record.id));
        let has_tried = condition.map_or(heard.holders.contains(&record.id), |it| it.tried_version >= version);
        let problem = heard.problem(record);
        if !record.healthy && condition.is_none() && !has_tried {
            progress.down.push(name);
        } else if !has_tried || problem.is_some() {
            progress.waiting.push(name.clone());
            progress.faults.extend(problem.filter(|_| has_tried).map(|problem| (name, problem)));
        }
    }
    progress
}

/// The part that is put in force through Kubernetes' API.
async fn check_kubernetes(plane: &ControlPlane, settings: &Settings) -> Result<()> {
    let problem = manifests::problem(&plane.kubernetes, settings).await?;
    ensure!(problem.is_empty(), "the manifests are not all applied: {problem}");
    // The admission rule must hold by the time that the command returns.
    let own = plane.store.view().live(plane.peers.id).context("this control plane has left the cluster")?;
    tenancy::enforce(plane, &own.name).await?;
    let groups =
        |record: &Arc<Record>| Some((record.name.to_string(), settings.membership(&record.name, record.role()?)));
    let wanted = plane.store.view().records.values().filter_map(groups).collect();
    match node_groups::differing(&plane.kubernetes, &wanted).await?.first() {
        Some(name) => bail!("{name} does not have the labels and taints of its groups"),
        None => Ok(()),
    }
}
