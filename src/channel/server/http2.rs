//! Serves requests on a connection whose caller is known.

use std::time::Duration;

use anyhow::Result;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::time::timeout;
use tonic::body::Body;
use tower::{BoxError, Service, ServiceExt};

use super::admit::TlsStream;
use super::connections::Slot;
use crate::{Caller, Who};

/// Enough to be told in words that a call needs a certificate.
const STRANGER_LIFE: Duration = Duration::from_secs(15);
/// Evidence shows one moment, so it must not admit a node much later.
const CANDIDATE_LIFE: Duration = Duration::from_secs(10 * 60);
/// A member's evidence counts for this long, so that it cannot renew for ever on one connection.
const RENEWAL_TIME: Duration = Duration::from_secs(60);
/// Without a certificate there is one call to make, and each stream may hold a whole request.
const UNCERTIFIED_STREAMS: u32 = 2;
const STREAMS: u32 = 64;
/// What one connection may have in flight towards us, and one stream towards the peer.
const BUFFER_BYTES: u32 = 128 * 1024;
const HEADER_BYTES: u32 = 8 * 1024;
/// Finds peers that lost power. A busy emulated one may be silent for a long time.
const PING_INTERVAL: Duration = Duration::from_secs(60);
const PING_TIME: Duration = Duration::from_secs(60);

/// A tower service such as `tonic::service::Routes`.
pub trait GrpcService:
    Service<Request<Body>, Response = Response<Body>, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static
{
}

impl<S> GrpcService for S where
    S: Service<Request<Body>, Response = Response<Body>, Error: Into<BoxError>, Future: Send> + Clone + Send + 'static
{
}

pub async fn serve(stream: TlsStream, caller: Caller, service: impl GrpcService, slot: Slot) -> Result<()> {
    let (life, streams) = match caller.who {
        Who::Unauthenticated => (Some(STRANGER_LIFE), UNCERTIFIED_STREAMS),
        Who::Candidate(_) => (Some(CANDIDATE_LIFE), UNCERTIFIED_STREAMS),
        Who::Attested(_) => (Some(RENEWAL_TIME), UNCERTIFIED_STREAMS),
        Who::Certified { .. } => (None, STREAMS),
    };
    let service = hyper::service::service_fn(move |mut request: Request<Incoming>| {
        request.extensions_mut().insert(caller.clone());
        service.clone().oneshot(request.map(Body::new))
    });
    let connection = hyper::server::conn::http2::Builder::new(slot)
        .timer(TokioTimer::new())
        .max_concurrent_streams(streams)
        .initial_connection_window_size(BUFFER_BYTES)
        .initial_stream_window_size(BUFFER_BYTES / 2)
        .max_send_buf_size(BUFFER_BYTES as usize)
        .max_header_list_size(HEADER_BYTES)
        .keep_alive_interval(PING_INTERVAL)
        .keep_alive_timeout(PING_TIME)
        .serve_connection(TokioIo::new(stream), service);
    match life {
        Some(life) => Ok(timeout(life, connection).await??),
        None => Ok(connection.await?),
    }
}

/// Requests run as tasks of their connection, so closing it ends them too.
impl<F: Future<Output = ()> + Send + 'static> hyper::rt::Executor<F> for Slot {
    fn execute(&self, task: F) {
        self.spawn(task);
    }
}
