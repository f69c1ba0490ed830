//! The KMS v2 provider.

use std::convert::Infallible;
use std::fs::{self, DirBuilder, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_model::Secret;
use futures::future::BoxFuture;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use prost::bytes::Bytes;
use tokio::net::UnixListener;
use tokio::time::{sleep, timeout};
use tonic::{Request, Response, Status};
use zeroize::Zeroizing;

use super::api::key_management_service_server::{KeyManagementService, KeyManagementServiceServer};
use super::{api, epoch_of, key_id, wrap};
use crate::Paths;
use crate::authorizer::ACCEPT_PAUSE;

/// A seed has 32 bytes, and Kubernetes stores no wrapped one over 1 KiB.
const MAX_REQUEST_BYTES: usize = 4 << 10;
const STREAMS: u32 = 64;
/// For a restarted agent to read the registry. It is less than the API server waits.
const EPOCH_WAIT: Duration = Duration::from_secs(5);

/// Makes the socket, for root alone, in place of an earlier agent's.
pub fn listen(paths: &Paths) -> Result<UnixListener> {
    let path = super::socket(paths);
    let attempt = || {
        // The folder keeps others out until the socket has its own mode.
        path.parent().map(|folder| DirBuilder::new().recursive(true).mode(0o700).create(folder)).transpose()?;
        fs::remove_file(&path)
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| listener)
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
        let unknown = || Status::invalid_argument(format!("this release knows no key {key_id:.80?}"));
        let key = (self.key_of)(epoch_of(&key_id).ok_or_else(unknown)?);
        Ok(Response::new(api::DecryptResponse { plaintext: Bytes::from_owner(wrap::unwrap(&key, &ciphertext)?) }))
    }
}
