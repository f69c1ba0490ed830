//! The cluster's part in an upgrade: it spares a node, takes it back, and settles on a version of Kubernetes.

use std::sync::Arc;

use anyhow::anyhow;
use cairn_kube::kubeadm::Stage;
use cairn_kube::{cloud, nodes, rollout};
use cairn_model::rollout::check_quorum;
use cairn_model::{CloudCredential, ClusterSpec, Components, Digest, NodeId, Record, text};
use cairn_registry::membership;
use cairn_slots as slots;
use tokio::time::timeout;
use tonic::Status;

use super::{ControlPlane, spec};
use crate::kubeadm::Kubeadm;

/// Installs a cloud's controllers again by digest, if the specification names them by their tags.
pub async fn pin_controllers(
    plane: &ControlPlane,
    credential: Option<&CloudCredential>,
    images: &str,
) -> Result<(), Status> {
    let mut pinned = ClusterSpec::clone(&plane.spec.get());
    let Some(cloud) = pinned.cloud.as_mut().filter(|cloud| !images.is_empty() && cloud.check_pinned().is_err()) else {
        return Ok(());
    };
    cloud.images = text::parse_toml(images.as_bytes())?;
    cloud.check_pinned()?;
    ask(plane, cloud::apply(&plane.kubernetes, &pinned, credential)).await?;
    spec::change(plane, |spec| spec.cloud.clone_from(&pinned.cloud)).await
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
pub async fn release(plane: &ControlPlane, id: NodeId, image: Digest, components: Digest) -> Result<(), Status> {
    let (record, policy) = (node(plane, id).await?, plane.authority.policy());
    if let Some(failure) = record.failure().filter(|failure| !failure.pardoned) {
        let message = format!("its evidence was refused, and it needs `cairn node pardon`: {}", failure.reason);
        return Err(Status::failed_precondition(message));
    }
    let attested = policy.images.iter().find(|entry| record.node.as_ref().is_some_and(|node| node.image == entry.name));
    if attested.and_then(|entry| slots::root_hash(&entry.measurements.cmdline)) != Some(image) {
        if id == plane.peers.id {
            // A single control plane last judged itself before it had a registry to tell. This makes it attest again.
            plane.authority.attest_again();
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
pub async fn settle(plane: &ControlPlane, kubeadm: &Kubeadm) -> Result<Components, Status> {
    plane.store.catch_up().await?;
    let (own, specified) = (&kubeadm.site.image.kubernetes, plane.spec.get().kubernetes.clone());
    let reference = own.reference();
    let differs = |other: &Arc<Record>| other.node.as_ref().is_some_and(|node| node.components != reference);
    let is_mixed = plane.store.view().control_planes().any(|other| other.is_live() && differs(other));
    if is_mixed || specified.check_against(own).is_ok() {
        return Ok(specified);
    }
    if specified.version.trim_start_matches('v') != own.version.trim_start_matches('v') {
        ask(plane, rollout::state_runtime(&plane.kubernetes, &kubeadm.record.name)).await?;
        let upgraded = kubeadm.lock().await.run(&plane.spec.get(), Stage::Upgrade).await;
        upgraded.map_err(|error| Status::aborted(format!("kubeadm upgrade failed: {error:#}")))?;
    }
    spec::change(plane, |spec| spec.kubernetes = own.clone()).await?;
    Ok(own.clone())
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
