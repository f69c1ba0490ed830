//! The Upgrade service.

use std::sync::Arc;

use cairn_api::upgrade_server::{Upgrade, UpgradeServer};
use cairn_api::{self as api, field};
use cairn_model::{BootId, Digest, NodeId};
use tonic::{Request, Response, Status, Streaming};

use super::registry::RegistryService;
use super::{MAX_NODE_REQUEST, audit};
use crate::Agent;
use crate::control_plane::rollout;
use crate::upgrade::slot;

type Reply<T> = Result<Response<T>, Status>;

pub struct Service {
    agent: Arc<Agent>,
    registry: RegistryService,
}

pub fn server(agent: &Arc<Agent>) -> UpgradeServer<Service> {
    let service = Service { agent: agent.clone(), registry: RegistryService(agent.clone()) };
    UpgradeServer::new(service).max_decoding_message_size(MAX_NODE_REQUEST)
}

#[tonic::async_trait]
impl Upgrade for Service {
    async fn get_slots(&self, _: Request<api::GetSlotsRequest>) -> Reply<api::GetSlotsResponse> {
        slot::describe(&self.agent).await.map(Response::new)
    }

    async fn write_slot(&self, request: Request<Streaming<api::WriteSlotRequest>>) -> Reply<api::WriteSlotResponse> {
        let image = slot::write(&self.agent, request.into_inner()).await?;
        audit::about(format!("the image {image}"));
        Ok(Response::new(api::WriteSlotResponse {}))
    }

    async fn boot_slot(&self, request: Request<api::BootSlotRequest>) -> Reply<api::BootSlotResponse> {
        let request = request.into_inner();
        let target: Digest = field("root_hash", &request.root_hash)?;
        audit::about(format!("the image {target}"));
        if field::<BootId>("boot_id", &request.boot_id)? == self.agent.boot {
            finish(slot::boot(self.agent.clone(), target)).await?;
        }
        Ok(Response::new(api::BootSlotResponse {}))
    }

    async fn retire_slot(&self, request: Request<api::RetireSlotRequest>) -> Reply<api::RetireSlotResponse> {
        let image: Digest = field("root_hash", &request.get_ref().root_hash)?;
        audit::about(format!("the image {image}"));
        finish(slot::retire(self.agent.clone(), image)).await.map(|()| Response::new(api::RetireSlotResponse {}))
    }

    async fn get_rollout(&self, _: Request<api::GetRolloutRequest>) -> Reply<api::GetRolloutResponse> {
        let held = rollout::held(self.registry.plane()?).await?;
        Ok(Response::new(api::GetRolloutResponse { held }))
    }

    async fn hold_node(&self, request: Request<api::HoldNodeRequest>) -> Reply<api::HoldNodeResponse> {
        let id: NodeId = field("node_id", &request.get_ref().node_id)?;
        audit::about(format!("node {id}"));
        let obstacle = rollout::hold(self.registry.plane()?, id).await?;
        Ok(Response::new(api::HoldNodeResponse { obstacle: obstacle.unwrap_or_default() }))
    }

    async fn release_node(&self, request: Request<api::ReleaseNodeRequest>) -> Reply<api::ReleaseNodeResponse> {
        let request = request.into_inner();
        let id: NodeId = field("node_id", &request.node_id)?;
        let image: Digest = field("root_hash", &request.root_hash)?;
        audit::about(format!("node {id} with the image {image}"));
        let components = field("components", &request.components)?;
        rollout::release(&self.agent, self.registry.plane()?, id, image, components).await?;
        Ok(Response::new(api::ReleaseNodeResponse {}))
    }

    async fn settle_kubernetes(
        &self,
        request: Request<api::SettleKubernetesRequest>,
    ) -> Reply<api::SettleKubernetesResponse> {
        rollout::pin_controllers(&self.agent, self.registry.plane()?, &request.get_ref().cloud_images).await?;
        let settled = rollout::settle(&self.agent, self.registry.plane()?).await?;
        audit::about(format!("Kubernetes {}", settled.version));
        let components = settled.components.into_iter().map(|(name, digest)| (name, digest.to_string())).collect();
        Ok(Response::new(api::SettleKubernetesResponse { version: settled.version, components }))
    }
}

/// On its own, so that a seal is not left half replaced when the caller goes away.
async fn finish(work: impl Future<Output = Result<(), Status>> + Send + 'static) -> Result<(), Status> {
    tokio::spawn(work).await.map_err(|error| Status::internal(error.to_string()))?
}
