//! The gRPC services, behind one gate.

mod access;
mod audit;
mod backup;
mod diagnosis;
mod framed;
mod join;
mod keys;
mod lifecycle;
mod network_policy;
mod node;
mod operators;
mod public;
mod quota;
mod registry;
mod rejoin;
mod spec;
mod upgrade;
mod volumes;

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use cairn_api as api;
use cairn_api::keys_server::KeysServer;
use cairn_api::node_server::NodeServer;
use cairn_api::registry_server::RegistryServer;
use cairn_channel::{Caller, Principal, Who};
use cairn_model::Invalid;
use quota::Quota;
use tonic::body::Body;
use tonic::service::Routes;
use tonic::{Request, Status};
use tower::ServiceExt;
use tower::util::BoxCloneService;

use super::{Agent, revocations};

/// Init with the largest policy fits. The gate runs first, so a stranger's message is never read.
const MAX_NODE_REQUEST: usize = 2 << 20;
/// The IDs of 5,000 nodes fit.
const MAX_REGISTRY_REQUEST: usize = 256 << 10;
/// The longest ID of a key fits, and one that is too long is told so.
const MAX_KEYS_REQUEST: usize = 16 << 10;
/// Health checks and reflection only name a service or a symbol.
const MAX_STANDARD_REQUEST: usize = 4 << 10;

type Service = BoxCloneService<http::Request<Body>, http::Response<Body>, Infallible>;

pub fn routes(agent: &Arc<Agent>) -> Result<Service> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(api::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let node = NodeServer::new(node::NodeService(agent.clone()));
    let registry = RegistryServer::new(registry::RegistryService(agent.clone()));
    let keys = KeysServer::new(keys::KeysService(registry::RegistryService(agent.clone())));
    // Of all who may call the registry, only the owner may send as much as a policy.
    let roomy = registry.clone().max_decoding_message_size(MAX_NODE_REQUEST);
    let routes = Routes::new(node.max_decoding_message_size(MAX_NODE_REQUEST))
        .add_service(registry.max_decoding_message_size(MAX_REGISTRY_REQUEST))
        .add_service(upgrade::server(agent))
        .add_service(spec::server(agent))
        .add_service(diagnosis::server(agent))
        .add_service(audit::server(agent))
        .add_service(operators::server(agent))
        .add_service(public::server(agent))
        .add_service(network_policy::server(agent))
        .add_service(volumes::server(agent))
        .add_service(keys.max_decoding_message_size(MAX_KEYS_REQUEST))
        .add_service(tonic_health::server::health_reporter().1.max_decoding_message_size(MAX_STANDARD_REQUEST))
        .add_service(reflection().build_v1()?.max_decoding_message_size(MAX_STANDARD_REQUEST))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(MAX_STANDARD_REQUEST))
        .prepare();
    let (agent, quota) = (agent.clone(), Quota::default());
    Ok(BoxCloneService::new(tower::service_fn(move |request: http::Request<Body>| {
        let (agent, routes, roomy, quota) = (agent.clone(), routes.clone(), roomy.clone(), quota.clone());
        let (path, caller) = (request.uri().path().to_owned(), request.extensions().get::<Caller>().cloned());
        async move {
            let allowed = access::check(&agent, &path, caller.clone()).await;
            let permit = match allowed.and_then(|()| quota.take(&path, caller.as_ref())) {
                Ok(permit) => permit,
                Err(status) => {
                    audit::Call::new(&agent, &path, caller.as_ref()).refuse(&status);
                    return Ok(status.into_http());
                }
            };
            let is_change = access::is_audited(&path);
            let call = is_change.then(|| audit::Call::new(&agent, &path, caller.as_ref()));
            let serving = async move {
                if path == access::APPLY_POLICY {
                    roomy.oneshot(request).await
                } else {
                    routes.oneshot(request).await.map(framed::fill)
                }
            };
            let mut served: Result<http::Response<Body>, Infallible> = match call {
                Some(call) => call.record(serving).await,
                None => serving.await,
            };
            if let (Ok(response), Some(Caller { who: Who::Certified { principal, .. }, .. })) = (&mut served, &caller) {
                tell_revocations(&agent, *principal, is_change, response).await;
            }
            match permit {
                Some(permit) => served.map(|response| response.map(|body| permit.cover(body))),
                None => served,
            }
        }
    })))
}

/// A person's call may have revoked something. The reply waits until a power cut could not undo that.
async fn tell_revocations(agent: &Agent, caller: Principal, is_change: bool, response: &mut http::Response<Body>) {
    if matches!(caller, Principal::Node { .. }) || agent.control_plane.get().is_none() {
        return;
    }
    // Logs and status must stay readable, to find out why.
    if let (Err(error), true) = (revocations::settle(agent).await, is_change) {
        let message = format!("it was carried out, but an old disk could undo it; run it again: {error:#}");
        *response = Status::internal(message).into_http();
    }
    if let (Ok(counter), Principal::Owner) = (revocations::highest(agent), caller) {
        response.headers_mut().insert(api::REVOCATIONS, counter.into());
    }
}

fn open<T>(request: Request<T>) -> Result<(Caller, T), Status> {
    let (_, mut extensions, message) = request.into_parts();
    Ok((extensions.remove().ok_or_else(|| Status::unauthenticated("the caller is unknown"))?, message))
}

/// Bad input is the caller's to mend. Anything else is the node's own trouble.
fn status_of(error: anyhow::Error) -> Status {
    match error.downcast_ref::<Invalid>() {
        Some(_) => Status::invalid_argument(format!("{error:#}")),
        None => Status::internal(format!("{error:#}")),
    }
}
