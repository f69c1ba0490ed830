//! Secrets are encrypted in etcd. An API server does that with a seed of its own, which the agent wraps for it.

pub mod secrets;
pub mod wrap;

use std::convert::Infallible;
use std::fs::{self, DirBuilder, Permissions};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_model::Secret;
use cairn_model::text::quoted;
use cairn_os::files;
use futures::future::BoxFuture;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use prost::Message;
use prost::bytes::Bytes;
use serde_json::{Value, json};
use tokio::net::UnixListener;
use tokio::time::{sleep, timeout};
use tonic::{Request, Response, Status};
use zeroize::Zeroizing;

use self::api::key_management_service_server::{KeyManagementService, KeyManagementServiceServer};
use super::Paths;
use super::authorizer::ACCEPT_PAUSE;

/// The messages of `proto/kubernetes/kms.proto`.
pub mod api {
    tonic::include_proto!("v2");
}
cairn_api::opaque_debug!(api::EncryptRequest, api::DecryptResponse);

/// Part of every stored Secret, so it can never change.
const PROVIDER: &str = "cairn";
const KEY_ID_PREFIX: &str = "epoch-";
/// A seed has 32 bytes, and Kubernetes stores no wrapped one over 1 KiB.
const MAX_REQUEST_BYTES: usize = 4 << 10;
const STREAMS: u32 = 64;
/// For a restarted agent to read the registry. It is less than the API server waits.
const EPOCH_WAIT: Duration = Duration::from_secs(5);

/// In a folder that the API server's pod alone mounts, so it finds the new socket of a restarted agent.
pub fn socket(paths: &Paths) -> PathBuf {
    paths.kms().join("socket")
}

/// With no `identity` provider, a Secret that was put into etcd as plaintext is not read.
pub(super) fn configuration(paths: &Paths) -> Value {
    let endpoint = format!("unix://{}", socket(paths).display());
    json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{
            "resources": ["secrets"],
            "providers": [{ "kms": { "apiVersion": "v2", "name": PROVIDER, "endpoint": endpoint, "timeout": "15s" } }],
        }],
    })
}

/// The epoch of the key that a value in etcd is under, if it is one of ours.
pub fn stored_epoch(value: &[u8]) -> Option<u32> {
    let object = value.strip_prefix(format!("k8s:enc:kms:v2:{PROVIDER}:").as_bytes())?;
    epoch_of(&api::StoredObject::decode(object).ok()?.key_id)
}

/// Makes the socket, for root alone, in place of an earlier agent's.
pub fn listen(paths: &Paths) -> Result<UnixListener> {
    let path = socket(paths);
    let attempt = || {
        // The folder keeps others out until the socket has its own mode.
        DirBuilder::new().recursive(true).mode(0o700).create(paths.kms())?;
        files::remove(&path)?;
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        anyhow::Ok(listener)
    };
    attempt().with_context(|| format!("cannot listen on {}", path.display()))
}

/// `key_of` gives the key of an epoch.
/// `epoch` resolves to the current epoch once that is known, and never to an earlier one than before.
pub async fn serve(
    listener: UnixListener,
    key_of: impl Fn(u32) -> Secret + Send + Sync + 'static,
    epoch: impl Fn() -> BoxFuture<'static, u32> + Send + Sync + 'static,
) -> Infallible {
    let provider = Provider { key_of: Box::new(key_of), epoch: Box::new(epoch) };
    let service = KeyManagementServiceServer::new(provider).max_decoding_message_size(MAX_REQUEST_BYTES);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let connection = http2::Builder::new(TokioExecutor::new())
            .max_concurrent_streams(STREAMS)
            .serve_connection(TokioIo::new(stream), TowerToHyperService::new(service.clone()));
        tokio::spawn(connection);
    }
}

struct Provider {
    key_of: Box<dyn Fn(u32) -> Secret + Send + Sync>,
    epoch: Box<dyn Fn() -> BoxFuture<'static, u32> + Send + Sync>,
}

type Reply<T> = Result<Response<T>, Status>;

impl Provider {
    async fn epoch(&self) -> Result<u32, Status> {
        let unknown = |_| Status::unavailable("the agent has not read the key's epoch; etcd may have no quorum");
        timeout(EPOCH_WAIT, (self.epoch)()).await.map_err(unknown)
    }
}

#[tonic::async_trait]
impl KeyManagementService for Provider {
    async fn status(&self, _: Request<api::StatusRequest>) -> Reply<api::StatusResponse> {
        let key_id = key_id(self.epoch().await?);
        Ok(Response::new(api::StatusResponse { version: "v2".into(), healthz: "ok".into(), key_id }))
    }

    async fn encrypt(&self, request: Request<api::EncryptRequest>) -> Reply<api::EncryptResponse> {
        let seed = Zeroizing::new(request.into_inner().plaintext);
        let epoch = self.epoch().await?;
        let ciphertext = wrap::wrap(&(self.key_of)(epoch), &seed)?;
        Ok(Response::new(api::EncryptResponse { ciphertext, key_id: key_id(epoch) }))
    }

    async fn decrypt(&self, request: Request<api::DecryptRequest>) -> Reply<api::DecryptResponse> {
        let api::DecryptRequest { ciphertext, key_id } = request.into_inner();
        let unknown = || Status::invalid_argument(format!("this release knows no key {}", quoted(&key_id)));
        let key = (self.key_of)(epoch_of(&key_id).ok_or_else(unknown)?);
        Ok(Response::new(api::DecryptResponse { plaintext: Bytes::from_owner(wrap::unwrap(&key, &ciphertext)?) }))
    }
}

fn key_id(epoch: u32) -> String {
    format!("{KEY_ID_PREFIX}{epoch}")
}

fn epoch_of(id: &str) -> Option<u32> {
    id.strip_prefix(KEY_ID_PREFIX)?.parse().ok().filter(|epoch| key_id(*epoch) == id)
}
