//! How pods are stopped before the machine is, where no API server answers.

use std::sync::Arc;
use std::time::Duration;

use cairn_channel::tls::PROVIDER;
use cairn_kube::stopping::{LIMITS, Limits};
use rustls_pki_types::PrivatePkcs8KeyDer;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use crate::support::cri::{HANG, Runtime, container};

fn exec(command: &str) -> Option<Value> {
    Some(json!({ "exec": { "command": [command] } }))
}

#[tokio::test]
async fn the_hook_comes_first_then_the_grace_period_and_critical_pods_last() {
    let runtime = Runtime::new([
        container("kube-system/driver/csi", 30, exec("false")),
        container("kube-system/proxy/kube-proxy", 30, None),
        // Only in kube-system does a name mean anything.
        container("shop/database/etcd", 100, exec("flush")),
    ]);
    assert_eq!(runtime.stop(None, LIMITS).await, 2);
    let flush = r#"ran ["flush"] in etcd"#;
    let failed = r#"ran ["false"] in csi"#;
    assert_eq!(runtime.events(), [flush, "signal etcd", "ended etcd", failed, "signal csi", "ended csi"]);
    assert!((31..=100).contains(&runtime.timeout("etcd")));
}

#[tokio::test]
async fn a_hook_counts_against_the_grace_period_and_that_against_the_limit() {
    let runtime = Runtime::new([
        container("shop/a/stuck", u64::MAX, exec(HANG)),
        container("shop/b/asleep", 1, Some(json!({ "sleep": { "seconds": i64::MAX } }))),
        container("shop/c/hasty", 0, exec("skipped")),
        container("kube-system/d/patient", 3600, None),
    ]);
    runtime.stop(None, Limits { ordinary: Duration::from_secs(1), ..LIMITS }).await;
    assert_eq!(["stuck", "asleep", "hasty"].map(|id| runtime.timeout(id)), [2; 3]);
    assert!((100..150).contains(&runtime.timeout("patient")));
    assert!(!runtime.events().iter().any(|event| event.starts_with("ran")), "{:?}", runtime.events());
}

#[tokio::test]
async fn the_clusters_own_pods_are_not_waited_for() {
    let names = ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy", "coredns"];
    let runtime = Runtime::new(names.map(|name| container(&format!("kube-system/{name}/{name}"), 30, None)));
    assert_eq!(runtime.stop(None, LIMITS).await, 0);
    assert_eq!(runtime.events(), [""; 0]);
}

#[tokio::test]
async fn a_hook_is_called_over_http_and_https() {
    for scheme in ["HTTP", "HTTPS"] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let headers = [json!({ "name": "Host", "value": "shop.example" })];
        let get = json!({ "scheme": scheme, "port": "admin", "path": "drain all?now", "httpHeaders": headers });
        let mut web = container("shop/web/web", 100, Some(json!({ "httpGet": get })));
        let ports = json!([{ "name": "admin", "containerPort": listener.local_addr().unwrap().port() }]);
        web.annotations.insert("io.kubernetes.container.ports".into(), ports.to_string());
        let runtime = Runtime::new([web]);
        let server = runtime.clone();
        tokio::spawn(async move {
            let (stream, _) = listener.accept().await.unwrap();
            match scheme {
                "HTTPS" => answer(self_signed().accept(stream).await.unwrap(), &server).await,
                _ => answer(stream, &server).await,
            }
        });
        runtime.stop(None, LIMITS).await;
        assert_eq!(
            runtime.events(),
            ["GET /drain%20all?now HTTP/1.1", "host: shop.example", "signal web", "ended web"]
        );
    }
}

async fn answer(stream: impl AsyncRead + AsyncWrite + Unpin, runtime: &Runtime) {
    let mut lines = BufReader::new(stream).lines();
    while let Some(line) = lines.next_line().await.unwrap().filter(|line| !line.is_empty()) {
        runtime.record(line, 0);
    }
    let mut stream = lines.into_inner();
    stream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
    stream.flush().await.unwrap();
}

fn self_signed() -> TlsAcceptor {
    let made = rcgen::generate_simple_self_signed(["web".to_owned()]).unwrap();
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let builder = rustls::ServerConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions();
    let config = builder.unwrap().with_no_client_auth().with_single_cert(vec![made.cert.der().clone()], key.into());
    Arc::new(config.unwrap()).into()
}
