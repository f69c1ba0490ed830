//! The Upgrade service.

use std::sync::Arc;

use cairn_api::upgrade_server::{Upgrade, UpgradeServer};
use cairn_api::{self as api, field};
use cairn_model::{BootId, Digest, NodeId};
use tonic::{Request, Response, Status, Streaming};

use super::{MAX_NODE_REQUEST, Reply, Target, audit, finish};
use crate::control_plane::rollout;
use crate::site::Site;
use crate::upgrade::slot;

pub struct Service {
    target: Target,
    site: Arc<Site>,
}

pub fn server(target: &Target, site: &Arc<Site>) -> UpgradeServer<Service> {
    let service = Service { target: target.clone(), site: site.clone() };
    UpgradeServer::new(service).max_decoding_message_size(MAX_NODE_REQUEST)
}

#[tonic::async_trait]
impl Upgrade for Service {
    async fn get_slots(&self, _: Request<api::GetSlotsRequest>) -> Reply<api::GetSlotsResponse> {
        slot::describe(&self.site, &self.target.node, self.target.plane().ok().map(Arc::as_ref))
            .await
            .map(Response::new)
    }

    async fn write_slot(&self, request: Request<Streaming<api::WriteSlotRequest>>) -> Reply<api::WriteSlotResponse> {
        let image = slot::write(&self.site, &self.target.node, request.into_inner()).await?;
        audit::about(format!("the image {image}"));
        Ok(Response::new(api::WriteSlotResponse {}))
    }

    async fn boot_slot(&self, request: Request<api::BootSlotRequest>) -> Reply<api::BootSlotResponse> {
        let request = request.into_inner();
        let target: Digest = field("root_hash", &request.root_hash)?;
        audit::about(format!("the image {target}"));
        if field::<BootId>("boot_id", &request.boot_id)? == self.target.node.boot_id {
            finish(slot::boot(self.site.clone(), self.target.node.clone(), target)).await?;
        }
        Ok(Response::new(api::BootSlotResponse {}))
    }

    async fn retire_slot(&self, request: Request<api::RetireSlotRequest>) -> Reply<api::RetireSlotResponse> {
        let image: Digest = field("root_hash", &request.get_ref().root_hash)?;
        audit::about(format!("the image {image}"));
        finish(slot::retire(self.site.clone(), self.target.node.clone(), image))
            .await
            .map(|()| Response::new(api::RetireSlotResponse {}))
    }

    async fn get_rollout(&self, _: Request<api::GetRolloutRequest>) -> Reply<api::GetRolloutResponse> {
        let held = rollout::held(self.target.plane()?).await?;
        Ok(Response::new(api::GetRolloutResponse { held }))
    }

    async fn hold_node(&self, request: Request<api::HoldNodeRequest>) -> Reply<api::HoldNodeResponse> {
        let id: NodeId = field("node_id", &request.get_ref().node_id)?;
        audit::about(format!("node {id}"));
        let obstacle = rollout::hold(self.target.plane()?, id).await?;
        Ok(Response::new(api::HoldNodeResponse { obstacle: obstacle.unwrap_or_default() }))
    }

    async fn release_node(&self, request: Request<api::ReleaseNodeRequest>) -> Reply<api::ReleaseNodeResponse> {
        let request = request.into_inner();
        let id: NodeId = field("node_id", &request.node_id)?;
        let image: Digest = field("root_hash", &request.root_hash)?;
        audit::about(format!("node {id} with the image {image}"));
        let components = field("components", &request.components)?;
        rollout::release(self.target.plane()?, id, image, components).await?;
        Ok(Response::new(api::ReleaseNodeResponse {}))
    }

    async fn settle_kubernetes(
        &self,
        request: Request<api::SettleKubernetesRequest>,
    ) -> Reply<api::SettleKubernetesResponse> {
        let plane = self.target.plane()?;
        let kubeadm = self.target.running.kubeadm.get().ok_or_else(|| Status::unavailable("the node is starting"))?;
        let member = self.target.node.member()?;
        let credential = member.bundle.issuer.as_ref().and_then(|issuer| issuer.cloud_credential());
        rollout::pin_controllers(plane, credential, &request.get_ref().cloud_images).await?;
        let settled = rollout::settle(plane, kubeadm).await?;
        audit::about(format!("Kubernetes {}", settled.version));
        let components = settled.components.into_iter().map(|(name, digest)| (name, digest.to_string())).collect();
        Ok(Response::new(api::SettleKubernetesResponse { version: settled.version, components }))
    }
}
