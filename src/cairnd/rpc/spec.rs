//! The Specification service.

use cairn_api as api;
use cairn_api::specification_server::Specification;
use tonic::{Request, Response};

use super::{Reply, Target, audit};
use crate::control_plane::{spec, spec_progress};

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
        spec_progress::gather(self.plane()?, request.into_inner().version).await.map(Response::new)
    }

    async fn list_spec_holders(
        &self,
        request: Request<api::SpecProgressRequest>,
    ) -> Reply<api::ListSpecHoldersResponse> {
        let plane = self.plane()?;
        Ok(Response::new(plane.conditions.list(request.into_inner().version, plane.store.timing.silence)))
    }
}
