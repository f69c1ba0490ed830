//! The cluster's part in an upgrade: it spares a node, takes it back, and settles on a version of Kubernetes.

use std::sync::Arc;

use anyhow::anyhow;
use cairn_kube::kubeadm::Stage;
use cairn_kube::{cloud, nodes, rollout};
use cairn_model::rollout::check_quorum;
use cairn_model::{ClusterSpec, Components, Digest, NodeId, Record, Role, text};
use cairn_registry::membership;
use cairn_slots as slots;
use tokio::time::timeout;
use tonic::Status;

use super::{ControlPlane, spec};
use crate::{Agent, member};

/// Installs a cloud's controllers again by digest, if the specification names them by their tags.
pub async fn pin_controllers(agent: &Agent, plane: &ControlPlane, images: &str) -> Result<(), Status> {
    let mut pinned = ClusterSpec::clone(&plane.member.spec());
    let Some(cloud) = pinned.cloud.as_mut().filter(|cloud| !images.is_empty() && cloud.check_pinned().is_err()) else {
        return Ok(());
    };
    cloud.images = text::parse_toml(images.as_bytes())?;
    cloud.check_pinned()?;
    ask(plane, cloud::apply(&plane.kubernetes, &pinned, plane.issuer.cloud_credential.as_ref())).await?;
    spec::change(agent, plane, |spec| spec.cloud.clone_from(&pinned.cloud)).await
}

pub async fn held(plane: &ControlPlane) -> Result<Vec<String>, Status> {
    ask(plane, rollout::held(&plane.kubernetes)).await
}

/// Returns what the drain still waits for.
pub async fn hold(plane: &ControlPlane, id: NodeId) -> Result<Option<String>, Status> {
    let (record, timing) = (node(plane, id).await?, plane.store.timing);
    if record.is_control_plane() {
        check_spare(plane, &record).await?;
    }
    ask(plane, rollout::hold(&plane.kubernetes, &record.name)).await?;
    let draining = nodes::drain(&plane.kubernetes, &record.name, record.healthy, timing.heartbeat * 2);
    let drained = timeout(timing.silence, draining).await;
    Ok(drained.unwrap_or_else(|_| Err(anyhow!("the evictions take long"))).err().map(|error| format!("{error:#}")))
}

async fn check_spare(plane: &ControlPlane, record: &Record) -> Result<(), Status> {
    let held = held(plane).await?;
    let is_held = |other: &&Arc<Record>| other.id != record.id && held.contains(&other.name.to_string());
    let busy = plane.store.view().control_planes().find(is_held).map(|other| other.name.clone());
    if let Some(name) = busy {
        return Err(Status::failed_precondition(format!("the upgrade of {name} must end first")));
    }
    let mut voters = plane.store.etcd_members().await?;
    voters.retain(|member| !member.learner);
    let others_up = voters.iter().filter(|member| member.reachable && !member.is(record)).count();
    check_quorum(record.name.as_str(), voters.len(), others_up).map_err(Status::failed_precondition)
}

/// Only evidence shows which image a node runs.
pub async fn release(
    agent: &Agent,
    plane: &ControlPlane,
    id: NodeId,
    image: Digest,
    components: Digest,
) -> Result<(), Status> {
    let (record, policy) = (node(plane, id).await?, plane.issuer.policy());
    if let Some(failure) = record.failure().filter(|failure| !failure.pardoned) {
        let message = format!("its evidence was refused, and it needs `cairn node pardon`: {}", failure.reason);
        return Err(Status::failed_precondition(message));
    }
    let attested = policy.images.iter().find(|entry| record.node.as_ref().is_some_and(|node| node.image == entry.name));
    if attested.and_then(|entry| slots::root_hash(&entry.measurements.cmdline)) != Some(image) {
        if id == plane.member.id {
            // A single control plane last judged itself before it had a registry to tell. This makes it attest again.
            agent.hint([]);
        }
        return Err(Status::unavailable("it has not attested with this image"));
    }
    let noted = plane.store.transact(None, |view, writes| {
        let mut record = Record::clone(&*view.live(id).ok_or_else(|| membership::unknown(id))?);
        if let Some(node) = record.node.as_mut().filter(|node| node.components != components) {
            node.components = components;
            writes.put(&record);
        }
        Ok(())
    });
    noted.await?;
    ask(plane, rollout::release(&plane.kubernetes, &record.name, components)).await
}

/// Returns what the specification has afterwards.
pub async fn settle(agent: &Agent, plane: &ControlPlane) -> Result<Components, Status> {
    plane.store.catch_up().await?;
    let (own, specified) = (&agent.image.kubernetes, plane.member.spec().kubernetes.clone());
    let reference = own.reference();
    let differs = |other: &Arc<Record>| other.node.as_ref().is_some_and(|node| node.components != reference);
    let is_mixed = plane.store.view().control_planes().any(|other| other.is_live() && differs(other));
    if is_mixed || specified.check_against(own).is_ok() {
        return Ok(specified);
    }
    if specified.version.trim_start_matches('v') != own.version.trim_start_matches('v') {
        let claim = agent.claimed().ok_or_else(|| Status::unavailable("this control plane has no ticket"))?;
        ask(plane, rollout::state_runtime(&plane.kubernetes, &claim.ticket.record.name)).await?;
        let upgrade = async {
            let _turn = plane.member.kubeadm_turn.lock().await;
            let spec = plane.member.spec();
            let setup = member::setup(agent, &plane.member, &claim.ticket, &spec)?;
            agent.machine.kubeadm(&plane.measured, &setup, Stage::Upgrade).await
        };
        upgrade.await.map_err(|error| Status::aborted(format!("kubeadm upgrade failed: {error:#}")))?;
    }
    spec::change(agent, plane, |spec| spec.kubernetes = own.clone()).await?;
    Ok(own.clone())
}

/// Whether a rollout is between two images, and nodes of this role run this one.
pub fn is_midway(plane: &ControlPlane, role: Role, uki: Digest) -> bool {
    let (policy, view) = (plane.issuer.policy(), plane.store.view());
    let nodes = || view.records.values().filter(|record| record.is_live()).filter_map(|record| record.node.as_ref());
    let is_it = |name: &str| policy.images.iter().any(|image| image.name == name && image.measurements.uki == uki);
    let running = nodes().find(|node| node.role == role && is_it(&node.image));
    running.is_some_and(|running| nodes().any(|other| other.components != running.components))
}

async fn node(plane: &ControlPlane, id: NodeId) -> Result<Arc<Record>, Status> {
    plane.store.catch_up().await?;
    let record = plane.store.view().live(id);
    record.filter(|record| record.node.is_some()).ok_or_else(|| membership::unknown(id))
}

async fn ask<T>(plane: &ControlPlane, call: impl Future<Output = anyhow::Result<T>>) -> Result<T, Status> {
    let outcome = timeout(plane.store.timing.silence, call).await.unwrap_or_else(|_| Err(anyhow!("no answer")));
    outcome.map_err(|error| Status::unavailable(format!("the API server: {error:#}")))
}
