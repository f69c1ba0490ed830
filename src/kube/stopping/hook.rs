//! A container's preStop hook, run as the kubelet would run it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_channel::tls::PROVIDER;
use cairn_model::Endpoint;
use cairn_os::resolver::resolve;
use http::Request;
use http::header::HOST;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{HTTPGetAction, LifecycleHandler};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::{ClientConfig, DigitallySignedStruct, SignatureScheme};
use rustls_pki_types::{CertificateDer, ServerName, UnixTime};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::sleep;
use tokio_rustls::TlsConnector;

use super::runtime::{Container, Runtime};

const ESCAPED: &AsciiSet = &CONTROLS.add(b' ');

/// It has no time limit of its own.
pub async fn run(runtime: &Runtime, container: &Container, hook: &LifecycleHandler) -> Result<()> {
    if let Some(exec) = &hook.exec {
        runtime.exec(container, exec.command.clone().unwrap_or_default()).await?;
    } else if let Some(action) = &hook.http_get {
        get(runtime, container, action).await?;
    } else if let Some(action) = &hook.sleep {
        sleep(Duration::from_secs(action.seconds.try_into()?)).await;
    }
    Ok(())
}

/// Any reply counts, whatever its status.
async fn get(runtime: &Runtime, container: &Container, action: &HTTPGetAction) -> Result<()> {
    let host = match &action.host {
        Some(host) => host.clone(),
        None => runtime.pod_address(container).await?,
    };
    let port = port_number(container, &action.port).context("the container has no port of that name")?;
    let endpoint: Endpoint = format!("{host}:{port}").parse()?;

    let path = action.path.as_deref().unwrap_or_default();
    let path = utf8_percent_encode(path.strip_prefix('/').unwrap_or(path), ESCAPED).to_string();
    let mut request = Request::get(format!("/{path}"));
    for header in action.http_headers.iter().flatten() {
        request = request.header(&header.name, &header.value);
    }
    let mut request = request.body(String::new())?;
    request.headers_mut().entry(HOST).or_insert(endpoint.to_string().try_into()?);

    let stream = TcpStream::connect(resolve(&endpoint, port.try_into()?).await?.as_slice()).await?;
    match action.scheme.as_deref() {
        Some("HTTPS") => send(unverified_tls()?.connect(ServerName::try_from(host)?, stream).await?, request).await,
        _ => send(stream, request).await,
    }
}

async fn send(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, request: Request<String>) -> Result<()> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    sender.send_request(request).await?;
    Ok(())
}

fn port_number(container: &Container, port: &IntOrString) -> Option<i32> {
    match port {
        IntOrString::Int(number) => Some(*number),
        IntOrString::String(name) => {
            container.ports.iter().find(|port| port.name.as_ref() == Some(name)).map(|port| port.container_port)
        }
    }
}

fn unverified_tls() -> Result<TlsConnector> {
    let config = ClientConfig::builder_with_provider(PROVIDER.clone())
        .with_safe_default_protocol_versions()?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyServer))
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

/// Kubernetes names no CA for a hook. The request holds only what the pod's author wrote, and the reply is dropped.
#[derive(Debug)]
struct AnyServer;

type Checked<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Checked<ServerCertVerified> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer,
        _: &DigitallySignedStruct,
    ) -> Checked<HandshakeSignatureValid> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        PROVIDER.signature_verification_algorithms.supported_schemes()
    }
}
