//! The Specification service.

use cairn_api as api;
use cairn_api::specification_server::{Specification, SpecificationServer};
use tonic::{Request, Response, Status};

use super::{MAX_NODE_REQUEST, Target, audit};
use crate::control_plane::{spec, spec_progress};

type Reply<T> = Result<Response<T>, Status>;

pub struct Service(Target);

/// No worker gets past the gate, so requests may be as large as an Init.
pub fn server(target: &Target) -> SpecificationServer<Service> {
    SpecificationServer::new(Service(target.clone())).max_decoding_message_size(MAX_NODE_REQUEST)
}

#[tonic::async_trait]
impl Specification for Service {
    async fn apply_spec(&self, request: Request<api::ApplySpecRequest>) -> Reply<api::ApplySpecResponse> {
        let dry_run = request.get_ref().dry_run;
        let reply = spec::apply(self.0.plane()?, request.into_inner()).await?;
        let is_idle = dry_run || reply.changes.is_empty();
        audit::about(format!("version {}{}", reply.version, if is_idle { ", which changed nothing" } else { "" }));
        Ok(Response::new(reply))
    }

    async fn get_spec_progress(
        &self,
        request: Request<api::SpecProgressRequest>,
    ) -> Reply<api::GetSpecProgressResponse> {
        spec_progress::gather(self.0.plane()?, request.into_inner().version).await.map(Response::new)
    }

    async fn list_spec_holders(
        &self,
        request: Request<api::SpecProgressRequest>,
    ) -> Reply<api::ListSpecHoldersResponse> {
        let plane = self.0.plane()?;
        Ok(Response::new(plane.conditions.list(request.into_inner().version, plane.store.timing.silence)))
    }
}
