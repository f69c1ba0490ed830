//! The specification in the registry: encrypted, since it holds passwords and manifests. Until it first changes, the
//! one in the tickets holds.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use cairn_api::{self as api, required};
use cairn_kube::kms::wrap::{unwrap, wrap};
use cairn_model::changes::{self, Change};
use cairn_model::{ClusterSpec, Invalid, NodeId, Role};
use cairn_registry::View;
use cairn_registry::restart::Restart;
use cairn_registry::trial::first_node;
use prost::Message;
use tokio::time::{sleep, timeout};
use tonic::Status;
use zeroize::Zeroizing;

use super::{ControlPlane, conditions, trial};
use crate::Agent;
use crate::spec::Versioned;

/// In base64, as a trial has it, it still fits etcd's 1.5 MiB for a request.
const MAX_BYTES: usize = 1 << 20;

/// Edits the specification by compare-and-swap, with no trial, and no regard to which fields the owner may change.
pub async fn change(
    agent: &Agent,
    plane: &ControlPlane,
    edit: impl Fn(&mut ClusterSpec) + Send + Sync,
) -> Result<(), Status> {
    let written = plane.store.transact(None, |view, writes| {
        let old = plane.spec_in(view)?;
        let mut new = ClusterSpec::clone(&old.spec);
        edit(&mut new);
        if new == *old.spec {
            return Ok(old.version);
        }
        if view.running_trial().is_some() {
            return Err(Status::unavailable("a change of the specification is on trial"));
        }
        let new = Versioned { version: old.version + 1, spec: Arc::new(new) };
        writes.put_spec(plane.seal_spec(&new)?);
        Ok(new.version)
    });
    let (version, mut held) = (written.await?, plane.member.versioned.subscribe());
    // It is in the registry either way.
    let _ = timeout(agent.environment.timing.etcd, held.wait_for(|held| held.version >= version)).await;
    Ok(())
}

pub async fn apply(plane: &ControlPlane, request: api::ApplySpecRequest) -> Result<api::ApplySpecResponse, Status> {
    let api::ApplySpecRequest { spec, keep_endpoint, dry_run, replaces } = request;
    let asked: ClusterSpec = required("spec", spec)?;
    let heard = conditions::gather(plane, 0, |other| other.healthy && !dry_run).await;
    let decided = plane.store.transact(None, |view, writes| {
        let (old, mut new) = (plane.spec_in(view)?, asked.clone());
        if keep_endpoint {
            new.endpoint = old.spec.endpoint.clone();
        }
        // The file may name fewer programs than an upgrade has put here.
        if new.kubernetes.check_against(&old.spec.kubernetes).is_ok() {
            new.kubernetes = old.spec.kubernetes.clone();
        }
        let changes = changes::of_spec(&old.spec, &new)?;
        changes::refuse_fixed(&changes)?;
        let changes = Change::summary(changes).into_iter().map(Into::into).collect();
        let (is_same, new) = (new == *old.spec, Versioned { version: old.version + 1, spec: Arc::new(new) });
        if dry_run {
            plane.seal_spec(&new)?;
            return Ok(api::ApplySpecResponse { version: old.version, changes });
        }
        if let Some(running) = view.running_trial() {
            // The reply to the call that began it may have been lost.
            if plane.open_trial(running)?.spec == new.spec {
                return Ok(api::ApplySpecResponse { version: running.version + 1, changes });
            }
            return Err(Status::aborted("another change is on trial; run the command again"));
        }
        if !is_same && replaces != old.version {
            return Err(Status::aborted("someone else has changed the cluster meanwhile; run the command again"));
        }
        if matches!(view.restart, Some(Restart::Failed { .. })) {
            writes.set_restart(None);
        }
        if is_same {
            // The owner has given up what failed.
            if view.trial.is_some() {
                writes.set_trial(None);
            }
            return Ok(api::ApplySpecResponse { version: old.version, changes });
        }
        let none = || Status::unavailable("no node is known to be up, so none can try the change");
        let version = trial::begin(plane, &new, first_node(view, &heard).ok_or_else(none)?, writes)?;
        Ok(api::ApplySpecResponse { version, changes })
    });
    decided.await
}

/// Hands this node what the registry holds.
pub async fn follow(plane: Arc<ControlPlane>) -> Infallible {
    loop {
        let stage = |view: &View| view.running_trial().map(|trial| (trial.version, trial.only));
        let (sealed, tried) = {
            let view = plane.store.view();
            (view.spec.clone(), stage(&view))
        };
        let adopted = adopt(&plane, sealed.as_deref());
        if let Err(error) = &adopted {
            tracing::warn!("cannot take the cluster's specification: {error:#}");
        }
        tokio::select! {
            () = plane.store.until(|view| view.spec != sealed || stage(view) != tried) => {}
            () = sleep(plane.store.timing.silence), if adopted.is_err() => {}
        }
    }
}

fn adopt(plane: &ControlPlane, sealed: Option<&[u8]>) -> Result<()> {
    if let Some(sealed) = sealed {
        plane.member.adopt_spec(plane.open_spec(sealed)?)?;
    }
    if let Some(trial) = plane.trial_for(plane.member.id, 0)? {
        plane.member.try_spec(trial);
    }
    Ok(())
}

impl ControlPlane {
    /// For the reply to a worker's heartbeat: the specification that holds and the one to try, where it lacks them.
    pub fn specs_for(&self, id: NodeId, saved: u64, wanted: u64) -> [Option<api::VersionedSpec>; 2] {
        let held = Some(self.member.versioned_spec()).filter(|held| held.version > saved);
        // A trial that cannot be read runs out of time, and must not cost the worker its heartbeat.
        let trial = self.trial_for(id, wanted).unwrap_or_default();
        [held, trial].map(|spec| spec.map(|spec| spec.message(Role::Worker)))
    }

    pub(super) fn spec_in(&self, view: &View) -> Result<Versioned, Status> {
        let unreadable =
            |Invalid(cause)| Status::unavailable(format!("cannot read the specification in etcd: {cause}"));
        let read = |sealed: &[u8]| self.open_spec(sealed).and_then(Versioned::try_from).map_err(unreadable);
        Ok(self.member.versioned_spec().or_later(view.spec.as_deref().map(read).transpose()?))
    }

    pub(super) fn seal_spec(&self, spec: &Versioned) -> Result<Vec<u8>, Status> {
        let message = spec.message(Role::ControlPlane);
        let bytes = Zeroizing::new(message.encode_to_vec());
        // As every node will check it.
        Versioned::try_from(message)?;
        if bytes.len() > MAX_BYTES {
            let cause = format!("cluster.toml and the files that it names are over {MAX_BYTES} bytes; leave some out");
            return Err(Status::invalid_argument(cause));
        }
        wrap(&self.issuer.secrets.spec_key(), &bytes)
    }

    pub(super) fn open_spec(&self, sealed: &[u8]) -> Result<api::VersionedSpec, Invalid> {
        let bytes = unwrap(&self.issuer.secrets.spec_key(), sealed).ok();
        let message = bytes.and_then(|bytes| api::VersionedSpec::decode(bytes.as_slice()).ok());
        message.ok_or_else(|| Invalid("it is damaged, or is a later release's".into()))
    }
}
