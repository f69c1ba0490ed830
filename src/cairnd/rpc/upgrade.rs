//! The Upgrade service: a node's slots, and the cluster's part, which spares a node, takes it back, and settles on a
//! version of Kubernetes.

use std::sync::Arc;

use cairn_api::upgrade_server::Upgrade;
use cairn_api::{self as api, field};
use cairn_kube::kubeadm::Stage;
use cairn_kube::{addons, cloud, nodes, rollout};
use cairn_model::rollout::check_quorum;
use cairn_model::{BootId, ClusterSpec, Components, Digest, NodeId, Record, text};
use cairn_registry::membership;
use cairn_slots as slots;
use cairn_trust::Member;
use tonic::{Request, Response, Status, Streaming};

use super::{Reply, Target, audit, finish};
use crate::control_plane::{ControlPlane, spec, within};
use crate::kubeadm::Kubeadm;
use crate::upgrade;

#[tonic::async_trait]
impl Upgrade for Target {
    async fn get_slots(&self, _: Request<api::GetSlotsRequest>) -> Reply<api::GetSlotsResponse> {
        upgrade::describe(&self.site, &self.node, self.plane().ok()).await.map(Response::new)
    }

    async fn write_slot(&self, request: Request<Streaming<api::WriteSlotRequest>>) -> Reply<api::WriteSlotResponse> {
        let image = upgrade::write(&self.site, &self.node, request.into_inner()).await?;
        audit::about(format!("the image {image}"));
        Ok(Response::new(api::WriteSlotResponse {}))
    }

    async fn boot_slot(&self, request: Request<api::BootSlotRequest>) -> Reply<api::BootSlotResponse> {
        let request = request.into_inner();
        let target: Digest = field("root_hash", &request.root_hash)?;
        audit::about(format!("the image {target}"));
        if field::<BootId>("boot_id", &request.boot_id)? == self.node.boot_id {
            finish(upgrade::boot(self.site.clone(), self.node.clone(), target)).await?;
        }
        Ok(Response::new(api::BootSlotResponse {}))
    }

    async fn retire_slot(&self, request: Request<api::RetireSlotRequest>) -> Reply<api::RetireSlotResponse> {
        let image: Digest = field("root_hash", &request.get_ref().root_hash)?;
        audit::about(format!("the image {image}"));
        finish(upgrade::retire(self.site.clone(), self.node.clone(), image)).await?;
        Ok(Response::new(api::RetireSlotResponse {}))
    }

    async fn get_rollout(&self, _: Request<api::GetRolloutRequest>) -> Reply<api::GetRolloutResponse> {
        let plane = self.plane()?;
        let held = ask(plane, rollout::held(&plane.kubernetes)).await?;
        Ok(Response::new(api::GetRolloutResponse { held }))
    }

    async fn hold_node(&self, request: Request<api::HoldNodeRequest>) -> Reply<api::HoldNodeResponse> {
        let id: NodeId = field("node_id", &request.get_ref().node_id)?;
        audit::about(format!("node {id}"));
        let plane = self.plane()?;
        let (record, timing) = (node(plane, id).await?, plane.store.timing);
        if record.is_control_plane() {
            check_spare(plane, &record).await?;
        }
        ask(plane, rollout::hold(&plane.kubernetes, &record.name)).await?;
        let draining = nodes::drain(&plane.kubernetes, &record.name, record.healthy, timing.heartbeat * 2);
        let drained = within(timing.silence, "the evictions take long", draining).await;
        let obstacle = drained.err().map(|error| format!("{error:#}")).unwrap_or_default();
        Ok(Response::new(api::HoldNodeResponse { obstacle }))
    }

    async fn release_node(&self, request: Request<api::ReleaseNodeRequest>) -> Reply<api::ReleaseNodeResponse> {
        let request = request.into_inner();
        let id: NodeId = field("node_id", &request.node_id)?;
        let image: Digest = field("root_hash", &request.root_hash)?;
        audit::about(format!("node {id} with the image {image}"));
        let components = field("components", &request.components)?;
        let plane = self.plane()?;
        let (record, policy) = (node(plane, id).await?, plane.authority.policy());
        if let Some(failure) = record.failure().filter(|failure| !failure.pardoned) {
            let message = format!("its evidence was refused, and it needs `cairn node pardon`: {}", failure.reason);
            return Err(Status::failed_precondition(message));
        }
        // Only evidence shows which image a node runs.
        let attested =
            policy.images.iter().find(|entry| record.node.as_ref().is_some_and(|node| node.image == entry.name));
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
        ask(plane, rollout::release(&plane.kubernetes, &record.name, components)).await?;
        Ok(Response::new(api::ReleaseNodeResponse {}))
    }

    async fn settle_kubernetes(
        &self,
        request: Request<api::SettleKubernetesRequest>,
    ) -> Reply<api::SettleKubernetesResponse> {
        let plane = self.plane()?;
        let kubeadm = self.running.kubeadm.get().ok_or_else(|| Status::unavailable("the node is starting"))?;
        pin_controllers(plane, &*self.node.member()?, &request.get_ref().cloud_images).await?;
        let mut kept_addons = Vec::new();
        let settled = if planes_agree(plane, kubeadm).await? {
            kept_addons = ask(plane, addons::renew(&plane.kubernetes, &plane.spec.get())).await?;
            settle(plane, kubeadm).await?
        } else {
            plane.spec.get().kubernetes.clone()
        };
        audit::about(format!("Kubernetes {}", settled.version));
        let components = settled.components.into_iter().map(|(name, digest)| (name, digest.to_string())).collect();
        Ok(Response::new(api::SettleKubernetesResponse { version: settled.version, components, kept_addons }))
    }
}

/// Installs a cloud's controllers again by digest, if the specification names them by their tags.
async fn pin_controllers(plane: &ControlPlane, member: &Member, images: &str) -> Result<(), Status> {
    let mut pinned = ClusterSpec::clone(&plane.spec.get());
    let Some(cloud) = pinned.cloud.as_mut().filter(|cloud| !images.is_empty() && cloud.check_pinned().is_err()) else {
        return Ok(());
    };
    cloud.images = text::parse_toml(images.as_bytes())?;
    cloud.check_pinned()?;
    let credential = member.bundle.issuer.as_ref().and_then(|issuer| issuer.cloud_credential());
    ask(plane, cloud::apply(&plane.kubernetes, &pinned, credential)).await?;
    spec::change(plane, |spec| spec.cloud.clone_from(&pinned.cloud)).await
}

async fn check_spare(plane: &ControlPlane, record: &Record) -> Result<(), Status> {
    let held = ask(plane, rollout::held(&plane.kubernetes)).await?;
    let is_held = |other: &&Arc<Record>| other.id != record.id && held.contains(&other.name.to_string());
    if let Some(busy) = plane.store.view().control_planes().find(is_held) {
        return Err(Status::failed_precondition(format!("the upgrade of {} must end first", busy.name)));
    }
    let mut voters = plane.store.etcd_members().await?;
    voters.retain(|member| !member.learner);
    let others_up = voters.iter().filter(|member| member.reachable && !member.is(record)).count();
    check_quorum(record.name.as_str(), voters.len(), others_up).map_err(Status::failed_precondition)
}

/// Whether every control plane has this one's Kubernetes.
async fn planes_agree(plane: &ControlPlane, kubeadm: &Kubeadm) -> Result<bool, Status> {
    plane.store.catch_up().await?;
    let reference = kubeadm.site.image.kubernetes.reference();
    let differs = |other: &Arc<Record>| other.node.as_ref().is_some_and(|node| node.components != reference);
    Ok(!plane.store.view().control_planes().any(|other| other.is_live() && differs(other)))
}

/// Returns what the specification has afterwards.
async fn settle(plane: &ControlPlane, kubeadm: &Kubeadm) -> Result<Components, Status> {
    let (own, specified) = (&kubeadm.site.image.kubernetes, plane.spec.get().kubernetes.clone());
    if specified.check_against(own).is_ok() {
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
    let outcome = within(plane.store.timing.silence, "no answer", call).await;
    outcome.map_err(|error| Status::unavailable(format!("the API server: {error:#}")))
}
