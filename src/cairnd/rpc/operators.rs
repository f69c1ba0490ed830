//! The Operators service.

use std::sync::Arc;
use std::time::Duration;

use cairn_api::operators_server::{Operators, OperatorsServer};
use cairn_api::{self as api, field};
use cairn_channel::{Principal, Who};
use cairn_kube::operators::{Holder, kubeconfig};
use cairn_model::{Operator, OperatorName};
use cairn_registry::now;
use cairn_registry::operators::{add, revoke};
use futures::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Status};

use super::registry::RegistryService;
use super::{audit, framed, open, status_of};
use crate::control_plane::ControlPlane;
use crate::{Agent, operators};

const MAX_REQUEST: usize = 1 << 10;
const MAX_KUBECONFIG_SECONDS: u64 = 365 * 24 * 3600;

type Reply<T> = Result<Response<T>, Status>;

pub struct Service(RegistryService);

pub fn server(agent: &Arc<Agent>) -> OperatorsServer<Service> {
    OperatorsServer::new(Service(RegistryService(agent.clone()))).max_decoding_message_size(MAX_REQUEST)
}

#[tonic::async_trait]
impl Operators for Service {
    type WatchOperatorsStream = framed::Stream<api::OperatorList>;

    async fn add_operator(&self, request: Request<api::Operator>) -> Reply<api::AddOperatorResponse> {
        let (plane, new) = (self.0.plane()?, Operator::try_from(request.into_inner())?);
        audit::about(format!("{} {} ({})", new.level, new.name, new.id));
        plane.store.transact(None, |view, writes| add(&new, now(), view, writes)).await?;
        operators::publish(plane);
        Ok(Response::new(api::AddOperatorResponse {}))
    }

    async fn revoke_operator(
        &self,
        request: Request<api::RevokeOperatorRequest>,
    ) -> Reply<api::RevokeOperatorResponse> {
        let (plane, name) = (self.0.plane()?, field::<OperatorName>("name", &request.get_ref().name)?);
        audit::about(name.to_string());
        plane.store.transact(None, |view, writes| revoke(&name, view, writes)).await?;
        operators::publish(plane);
        Ok(Response::new(api::RevokeOperatorResponse {}))
    }

    async fn list_operators(&self, _: Request<api::ListOperatorsRequest>) -> Reply<api::OperatorList> {
        let list = api::OperatorList::new(&self.0.plane()?.member.operators.list.borrow());
        Ok(Response::new(list))
    }

    async fn watch_operators(&self, _: Request<api::ListOperatorsRequest>) -> Reply<Self::WatchOperatorsStream> {
        let plane = self.0.plane()?;
        // A worker that has heard of a revocation elsewhere must not be told otherwise here.
        plane.store.catch_up_together().await?;
        operators::publish(plane);
        let lists = WatchStream::new(plane.member.operators.list.subscribe());
        Ok(framed::reply(lists.map(|list| Ok(api::frame(&api::OperatorList::new(&list)))).boxed()))
    }

    async fn issue_kubeconfig(&self, request: Request<api::IssueKubeconfigRequest>) -> Reply<api::IssuedKubeconfig> {
        let (plane, (caller, request)) = (self.0.plane()?, open(request)?);
        if !(1..=MAX_KUBECONFIG_SECONDS).contains(&request.seconds) {
            return Err(Status::invalid_argument("a kubeconfig is valid for a second at least, and 365 days at most"));
        }
        // The certificate alone says whose it is.
        let (holder, limit) = match caller.who {
            Who::Certified { principal: Principal::Owner, .. } => {
                // It may not have heard of a revocation elsewhere yet. Without quorum the owner needs a way in still.
                let _ = plane.store.catch_up_together().await;
                (owner(plane), i64::MAX)
            }
            Who::Certified { principal: Principal::Operator { id }, .. } => {
                let operator = operators::valid(&self.0.0, id)?;
                let limit = operator.expires;
                (Holder::Operator(operator), limit)
            }
            _ => return Err(Status::permission_denied("only the owner and operators have kubeconfigs")),
        };
        let now = now();
        let expires = now.saturating_add_unsigned(request.seconds).min(limit).max(now);
        let (user, seconds) = (holder.user_name(), expires.abs_diff(now));
        audit::about(format!("{user}, for {seconds} seconds"));
        let text = kubeconfig(&plane.issuer.pki, &plane.member.spec(), &holder, Duration::from_secs(seconds));
        Ok(Response::new(api::IssuedKubeconfig { kubeconfig: text.map_err(status_of)?.to_string(), user, expires }))
    }

    async fn revoke_owner_kubeconfigs(
        &self,
        request: Request<api::RevokeOwnerKubeconfigsRequest>,
    ) -> Reply<api::RevokeOwnerKubeconfigsResponse> {
        let (plane, series) = (self.0.plane()?, field("series", &request.get_ref().series)?);
        let revoked = plane.store.transact(None, |_, writes| {
            writes.put_owner_series(series);
            Ok(())
        });
        revoked.await.map(|()| Response::new(api::RevokeOwnerKubeconfigsResponse {}))
    }
}

/// What an Init ends with. It lasts as long as any may.
pub fn first_kubeconfig(agent: &Agent) -> Result<String, Status> {
    let plane = agent.control_plane.get().ok_or_else(|| Status::unavailable("the registry has not started"))?;
    let lifetime = Duration::from_secs(MAX_KUBECONFIG_SECONDS);
    Ok(kubeconfig(&plane.issuer.pki, &plane.member.spec(), &owner(plane), lifetime).map_err(status_of)?.to_string())
}

fn owner(plane: &ControlPlane) -> Holder {
    Holder::Owner { series: plane.store.view().owner_series.clone() }
}
