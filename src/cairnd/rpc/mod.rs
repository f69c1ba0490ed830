//! The gRPC services, behind one gate.

mod audit;
mod diagnosis;
mod framed;
mod keys;
mod network_policy;
mod node;
mod operators;
mod public;
mod quota;
mod registry;
mod spec;
mod upgrade;
mod volumes;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use cairn_api as api;
use cairn_api::audit_server::AuditServer;
use cairn_api::diagnosis_server::DiagnosisServer;
use cairn_api::keys_server::KeysServer;
use cairn_api::network_policy_server::NetworkPolicyServer;
use cairn_api::node_server::NodeServer;
use cairn_api::operators_server::OperatorsServer;
use cairn_api::public_server::PublicServer;
use cairn_api::registry_server::RegistryServer;
use cairn_api::specification_server::SpecificationServer;
use cairn_api::upgrade_server::UpgradeServer;
use cairn_api::volumes_server::VolumesServer;
use cairn_channel::{Caller, ConnectionId, Principal, Who};
use cairn_trust::{Node, gate};
use futures::FutureExt;
use futures::stream::BoxStream;
use quota::Quota;
use tonic::body::Body;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tower::ServiceExt;
use tower::util::BoxCloneService;

use crate::audit::Audit;
use crate::control_plane::ControlPlane;
use crate::control_plane::restore::Restore;
use crate::diagnosis::Diagnosis;
use crate::kubeadm::Kubeadm;
use crate::member::Link;
use crate::member::volumes::SharedVolumes;
use crate::site::Site;

/// Init with the largest policy fits. The gate runs first, so an unauthenticated peer's message is never read.
const MAX_NODE_REQUEST: usize = 2 << 20;
/// The IDs of 5,000 nodes fit.
const MAX_REGISTRY_REQUEST: usize = 256 << 10;
/// The longest ID of a key fits, and one that is too long is told so.
const MAX_KEYS_REQUEST: usize = 16 << 10;
/// Health checks and reflection only name a service or a symbol, and the longest name of a pod fits too.
const MAX_STANDARD_REQUEST: usize = 4 << 10;
/// For requests that hold a name and a number at most.
const MAX_SHORT_REQUEST: usize = 1 << 10;
const MAX_PUBLIC_REQUEST: usize = 256;

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;
type Service = BoxCloneService<http::Request<Body>, http::Response<Body>, Infallible>;

/// What the services call on, filled in as the node comes up.
#[derive(Default)]
pub struct Running {
    pub link: Arc<Link>,
    pub restore: Restore,
    pub kubeadm: OnceLock<Arc<Kubeadm>>,
    pub volumes: OnceLock<SharedVolumes>,
    pub plane: OnceLock<Arc<ControlPlane>>,
}

/// What every service is.
pub struct Target {
    node: Node,
    running: Arc<Running>,
    audit: Audit,
    diagnosis: Arc<Diagnosis>,
    site: Arc<Site>,
    quota: Quota,
    /// The latest connections that got a statement.
    answered: Mutex<VecDeque<ConnectionId>>,
}

pub fn routes(node: &Node, running: &Arc<Running>, audit: &Audit, diagnosis: &Arc<Diagnosis>) -> Result<Service> {
    let target = Arc::new(Target {
        node: node.clone(),
        running: running.clone(),
        audit: audit.clone(),
        diagnosis: diagnosis.clone(),
        site: diagnosis.site.clone(),
        quota: Quota::default(),
        answered: Mutex::default(),
    });
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(api::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let routes = Routes::new(NodeServer::from_arc(target.clone()).max_decoding_message_size(MAX_NODE_REQUEST))
        .add_service(RegistryServer::from_arc(target.clone()).max_decoding_message_size(MAX_REGISTRY_REQUEST))
        .add_service(UpgradeServer::from_arc(target.clone()).max_decoding_message_size(MAX_NODE_REQUEST))
        // No worker gets past the gate here, so requests may be as large as an Init.
        .add_service(SpecificationServer::from_arc(target.clone()).max_decoding_message_size(MAX_NODE_REQUEST))
        .add_service(DiagnosisServer::from_arc(target.clone()).max_decoding_message_size(MAX_STANDARD_REQUEST))
        .add_service(AuditServer::from_arc(target.clone()).max_decoding_message_size(MAX_SHORT_REQUEST))
        .add_service(OperatorsServer::from_arc(target.clone()).max_decoding_message_size(MAX_SHORT_REQUEST))
        .add_service(PublicServer::from_arc(target.clone()).max_decoding_message_size(MAX_PUBLIC_REQUEST))
        .add_service(NetworkPolicyServer::from_arc(target.clone()).max_decoding_message_size(MAX_SHORT_REQUEST))
        .add_service(VolumesServer::from_arc(target.clone()).max_decoding_message_size(MAX_SHORT_REQUEST))
        .add_service(KeysServer::from_arc(target.clone()).max_decoding_message_size(MAX_KEYS_REQUEST))
        .add_service(tonic_health::server::health_reporter().1.max_decoding_message_size(MAX_STANDARD_REQUEST))
        .add_service(reflection().build_v1()?.max_decoding_message_size(MAX_STANDARD_REQUEST))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(MAX_STANDARD_REQUEST))
        .prepare();
    Ok(BoxCloneService::new(tower::service_fn(move |request| target.clone().serve(routes.clone(), request).map(Ok))))
}

impl Target {
    /// Takes a call through the gate, the quota and the audit log.
    async fn serve(self: Arc<Self>, routes: Routes, request: http::Request<Body>) -> http::Response<Body> {
        let path = request.uri().path().to_owned();
        let Some(caller) = request.extensions().get::<Caller>().cloned() else {
            return Status::unauthenticated("the caller is unknown").into_http();
        };
        let permit = match self.node.authorize(&path, &caller).await.and_then(|()| self.quota.take(&path, &caller)) {
            Ok(permit) => permit,
            Err(status) => {
                audit::Call::new(&self, &path, &caller).refuse(&status);
                return status.into_http();
            }
        };
        let serving = async {
            let Ok(response) = if path == gate::APPLY_POLICY {
                // Of all who may call the registry, only the owner may send as much as a policy.
                let registry = RegistryServer::from_arc(self.clone()).max_decoding_message_size(MAX_NODE_REQUEST);
                registry.oneshot(request).await
            } else {
                routes.oneshot(request).await
            };
            framed::fill(response)
        };
        let is_change = gate::is_audited(&path);
        let mut response =
            if is_change { audit::Call::new(&self, &path, &caller).record(serving).await } else { serving.await };
        if let Who::Certified { principal, .. } = &caller.who {
            tell_revocations(&self.node, *principal, is_change, &mut response).await;
        }
        match permit {
            Some(permit) => response.map(|body| permit.cover(body)),
            None => response,
        }
    }

    fn plane(&self) -> Result<&ControlPlane, Status> {
        self.node.authority()?;
        Ok(self.running.plane.get().ok_or_else(|| Status::unavailable("this control plane is still starting"))?)
    }
}

/// A person's call may have revoked something. The reply waits until a power cut could not undo that.
async fn tell_revocations(node: &Node, caller: Principal, is_change: bool, response: &mut http::Response<Body>) {
    if matches!(caller, Principal::Node { .. }) {
        return;
    }
    let Ok(authority) = node.authority() else { return };
    // Logs and status must stay readable, to find out why.
    if let (Err(error), true) = (authority.settle_revocations().await, is_change) {
        let message = format!("it was carried out, but an old disk could undo it; run it again: {error:#}");
        *response = Status::internal(message).into_http();
    }
    if let (Some(counter), Principal::Owner) = (node.revocation_counter(), caller) {
        response.headers_mut().insert(api::REVOCATIONS, counter.into());
    }
}

fn open<T>(request: Request<T>) -> Result<(Caller, T), Status> {
    let (_, mut extensions, message) = request.into_parts();
    Ok((extensions.remove().ok_or_else(|| Status::unauthenticated("the caller is unknown"))?, message))
}

/// Runs work to its end even if the caller leaves, so that nothing is left half done.
async fn finish(work: impl Future<Output = Result<(), Status>> + Send + 'static) -> Result<(), Status> {
    tokio::spawn(work).await.map_err(api::internal)?
}
