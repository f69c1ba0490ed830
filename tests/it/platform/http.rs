//! The HTTP client's limits.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cairn_cloud::http::{Client, Reply, Request};
use cairn_model::Cloud;
use rustls::ServerConfig;
use rustls_pki_types::PrivatePkcs8KeyDer;
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{assert_error, start};
use crate::support::metadata::{self, Fault};

fn client() -> Client {
    Client { root: "/nonexistent".into(), max_reply_bytes: 1000, ..Client::default() }
}

#[tokio::test]
async fn a_reply_is_bounded_and_a_redirect_is_not_followed() {
    let server = start(Cloud::Gcp).await;
    let url = |path: &str| format!("{}/{path}", server.services().metadata);
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(7200));
    server.world().replies.extend([
        ("full", metadata::Reply::ok([7; 1000])),
        ("over", metadata::Reply::ok([7; 1001])),
        ("moved", metadata::Reply::status(302).header("location", &url("full")).header("retry-after", &date)),
    ]);
    assert_eq!(client().send(&Request::get(url("full"))).await.unwrap().body, [7; 1000]);
    assert_error(client().send(&Request::get(url("over"))).await.map(drop), "over the limit of 1000 bytes");
    let moved = client().send(&Request::get(url("moved"))).await.unwrap();
    assert!(moved.retry_after().unwrap() > Duration::from_secs(3600));
    assert_error(moved.success().map(drop), "302 Found");
    let split = Request::get(url("full")).header("token", "a\r\nother: b");
    assert_error(client().send(&split).await.map(drop), "a header is not valid");
    assert_eq!(server.world().requests.len(), 3);

    server.world().faults.push_back(Fault::Hang);
    let impatient = Client { time_limit: Duration::from_millis(50), ..client() };
    assert_error(impatient.send(&Request::get(url("full"))).await.map(drop), "no reply came in time");
}

#[tokio::test]
async fn retries_end_whatever_the_server_asks() {
    let server = start(Cloud::Gcp).await;
    let (request, retry) = (Request::get(format!("{}/", server.services().metadata)), server.services().retry);
    server.world().faults.extend([Fault::Throttle; 7]);
    let last = client().send_retrying(&request, retry, Reply::is_transient).await.unwrap();
    assert_eq!((last.status.as_u16(), last.retry_after()), (429, Some(Duration::from_secs(3600))));
    assert_eq!(server.world().requests.len(), 6);
    // The last fault, then a refusal, which is final.
    assert_eq!(client().send_retrying(&request, retry, Reply::is_transient).await.unwrap().status, 403);
    assert_eq!(server.world().requests.len(), 8);
}

#[tokio::test]
#[expect(deprecated, reason = "ring is the one provider in this build")]
async fn a_certificate_from_no_public_root_is_refused() {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let config = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let acceptor =
        TlsAcceptor::from(Arc::new(config.with_single_cert(vec![made.cert.der().clone()], key.into()).unwrap()));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let request = Request::get(format!("https://localhost:{}/", listener.local_addr().unwrap().port()));
    tokio::spawn(async move { acceptor.accept(listener.accept().await.unwrap().0).await.map(drop) });
    assert_error(client().send(&request).await.map(drop), "UnknownIssuer");
}
