//! Passes one client's requests to the API server, each with headers that say who sent it.
//!
//! It speaks HTTP/1.1, which `exec` needs anyway. A client that would use HTTP/2 opens a connection for each watch.

use std::future::pending;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Result, ensure};
use http::{HeaderMap, HeaderValue, Request, StatusCode};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{client, server, upgrade};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional};
use tokio::sync::Mutex;
use tokio_util::task::AbortOnDropHandle;

use super::Client;

/// For a request's line and headers. The URL of `kubectl exec` holds the whole command.
const MAX_HEAD_BYTES: usize = 128 << 10;
/// For an idle connection too. A Go client closes its own after 90 s.
const HEAD_LIMIT: Duration = Duration::from_secs(120);
/// The API server believes these, so a client's own must not pass.
const TRUSTED_PREFIXES: [&str; 3] = ["x-remote-", "x-forwarded-for", "x-real-ip"];

/// The client's address for the audit log, and all that the API server would have read from its certificate.
pub fn headers(from: IpAddr, client: Option<&Client>) -> Result<HeaderMap> {
    let mut headers = HeaderMap::new();
    let mut add = |name: &'static str, value: &str| {
        // HTTP drops the spaces around a value, which would make it another's name.
        ensure!(!value.is_empty() && value.trim() == value, "a header cannot carry this name");
        headers.try_append(name, HeaderValue::from_str(value)?)?;
        Ok(())
    };
    add("x-forwarded-for", &from.to_string())?;
    if let Some(Client { user, groups, certificate, .. }) = client {
        add("x-remote-user", user)?;
        groups.iter().try_for_each(|group| add("x-remote-group", group))?;
        add("x-remote-extra-authentication.kubernetes.io%2fcredential-id", &format!("X509SHA256={certificate}"))?;
    }
    Ok(headers)
}

/// Runs until either side hangs up. Dropping it closes both connections, also after an upgrade.
///
/// It sets `may_be_a_pod` once a request may have had a pod's token, which ends with the pod's node.
pub async fn relay(
    near: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    far: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    headers: &HeaderMap,
    may_be_a_pod: &AtomicBool,
) -> Result<()> {
    let (sender, to_server) = client::conn::http1::handshake(TokioIo::new(far)).await?;
    let mut to_server = AbortOnDropHandle::new(tokio::spawn(to_server.with_upgrades()));
    // Locked from a request until the head of its answer. It also has both ends, once the server agrees to an upgrade.
    let exchange = Mutex::new((sender, None));
    let forward = |mut request: Request<Incoming>| {
        may_be_a_pod.fetch_or(!super::tokens::is_foreign(request.headers()), Ordering::Relaxed);
        replace_trusted(request.headers_mut(), headers);
        let exchange = &exchange;
        async move {
            let (near, (sender, upgraded)) = (upgrade::on(&mut request), &mut *exchange.lock().await);
            sender.ready().await?;
            let mut response = sender.send_request(request).await?;
            if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                *upgraded = Some((near, upgrade::on(&mut response)));
            }
            hyper::Result::Ok(response)
        }
    };
    let server_hung_up = async {
        let _ = (&mut to_server).await;
        if exchange.lock().await.1.is_some() {
            // An upgrade ends HTTP, and not the connection.
            pending::<()>().await;
        }
    };

    let mut builder = server::conn::http1::Builder::new();
    builder.max_buf_size(MAX_HEAD_BYTES).timer(TokioTimer::new()).header_read_timeout(HEAD_LIMIT);
    let mut to_client = pin!(builder.serve_connection(TokioIo::new(near), service_fn(forward)).with_upgrades());
    tokio::select! {
        ended = &mut to_client => ended?,
        () = server_hung_up => {
            // The client may not have all of the last answer yet.
            to_client.as_mut().graceful_shutdown();
            to_client.await?;
        }
    }
    let Some((near, far)) = exchange.lock().await.1.take() else { return Ok(()) };
    copy_bidirectional(&mut TokioIo::new(near.await?), &mut TokioIo::new(far.await?)).await?;
    Ok(())
}

fn replace_trusted(sent: &mut HeaderMap, ours: &HeaderMap) {
    let is_trusted = |name: &str| TRUSTED_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    let forged: Vec<_> = sent.keys().filter(|name| is_trusted(name.as_str())).cloned().collect();
    for name in forged {
        sent.remove(name);
    }
    sent.extend(ours.clone());
}
