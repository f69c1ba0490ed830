//! The Operators service.

use cairn_api::operators_server::Operators;
use cairn_api::{self as api, field};
use cairn_model::{Operator, OperatorName};
use cairn_registry::now;
use cairn_registry::operators::{add, revoke};
use futures::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response};

use super::{Reply, Target, audit, framed, open};

#[tonic::async_trait]
impl Operators for Target {
    type WatchOperatorsStream = framed::Stream<api::OperatorList>;

    async fn add_operator(&self, request: Request<api::Operator>) -> Reply<api::AddOperatorResponse> {
        let (plane, new) = (self.plane()?, Operator::try_from(request.into_inner())?);
        audit::about(format!("{} {} ({})", new.level, new.name, new.id));
        plane.store.transact(None, |view, writes| add(&new, now(), view, writes)).await?;
        plane.authority.enforce();
        Ok(Response::new(api::AddOperatorResponse {}))
    }

    async fn revoke_operator(
        &self,
        request: Request<api::RevokeOperatorRequest>,
    ) -> Reply<api::RevokeOperatorResponse> {
        let (plane, name) = (self.plane()?, field::<OperatorName>("name", &request.get_ref().name)?);
        audit::about(name.to_string());
        plane.store.transact(None, |view, writes| revoke(&name, view, writes)).await?;
        plane.authority.enforce();
        Ok(Response::new(api::RevokeOperatorResponse {}))
    }

    async fn list_operators(&self, _: Request<api::ListOperatorsRequest>) -> Reply<api::OperatorList> {
        let list = api::OperatorList::new(&self.plane()?.store.view().operators);
        Ok(Response::new(list))
    }

    async fn watch_operators(&self, _: Request<api::ListOperatorsRequest>) -> Reply<Self::WatchOperatorsStream> {
        let plane = self.plane()?;
        // A worker that has heard of a revocation elsewhere must not be told otherwise here.
        plane.store.catch_up_together().await?;
        plane.authority.enforce();
        let lists = WatchStream::new(self.node.member()?.operators.subscribe());
        Ok(framed::reply(lists.map(|list| Ok(api::frame(&api::OperatorList::new(&list)))).boxed()))
    }

    async fn issue_kubeconfig(&self, request: Request<api::IssueKubeconfigRequest>) -> Reply<api::IssuedKubeconfig> {
        let (caller, request) = open(request)?;
        let issued = self.node.kubeconfig(&caller.who, request.seconds).await?;
        let seconds = issued.expires.abs_diff(now()).min(request.seconds);
        audit::about(format!("{}, for {seconds} seconds", issued.user));
        Ok(Response::new(issued))
    }

    async fn revoke_owner_kubeconfigs(
        &self,
        request: Request<api::RevokeOwnerKubeconfigsRequest>,
    ) -> Reply<api::RevokeOwnerKubeconfigsResponse> {
        let (plane, series) = (self.plane()?, field("series", &request.get_ref().series)?);
        plane.store.write(None, |_, writes| writes.put_owner_series(series)).await?;
        Ok(Response::new(api::RevokeOwnerKubeconfigsResponse {}))
    }
}
