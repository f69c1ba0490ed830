//! A running container as containerd knows it, and how it is stopped as the kubelet would stop it.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cairn_model::Endpoint;
use cairn_os::resolver::resolve;
use http::Request;
use http::header::HOST;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::{ContainerPort, HTTPGetAction, LifecycleHandler};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::client::ConfigExt;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_rustls::TlsConnector;
use tonic::transport::{self, Channel};

use super::cri;
use super::cri::runtime_service_client::RuntimeServiceClient;

/// As much as the kubelet takes.
const MAX_REPLY_BYTES: usize = 16 << 20;
/// Kubernetes' default.
const GRACE_SECONDS: u64 = 30;
/// What the kubelet too leaves a container whose hook has used up its grace period.
const LEAST_GRACE: Duration = Duration::from_secs(2);
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ');

/// The kubelet writes on each container what it takes to stop it, so that needs no API server.
pub struct Container {
    runtime: RuntimeServiceClient<Channel>,
    listed: cri::Container,
}

impl Container {
    pub async fn running(socket: &Path) -> Result<Vec<Self>> {
        let channel = transport::Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect().await?;
        let mut runtime = RuntimeServiceClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES);
        let state = Some(cri::ContainerStateValue { state: cri::ContainerState::ContainerRunning.into() });
        let request = cri::ListContainersRequest { filter: Some(cri::ContainerFilter { state }) };
        let all = runtime.list_containers(request).await?.into_inner().containers;
        Ok(all.into_iter().map(|listed| Self { runtime: runtime.clone(), listed }).collect())
    }

    /// Its pod's namespace and name.
    pub fn pod(&self) -> (String, String) {
        (self.label("io.kubernetes.pod.namespace").into(), self.label("io.kubernetes.pod.name").into())
    }

    pub fn name(&self) -> &str {
        self.label("io.kubernetes.container.name")
    }

    pub fn pre_stop(&self) -> Option<LifecycleHandler> {
        self.annotation("io.kubernetes.container.preStopHandler")
    }

    /// Returns once it has ended. The hook and the wait for its turn both count against the grace period.
    pub async fn stop(&self, its_turn: impl Future<Output = ()>, limit: Instant) {
        let (namespace, pod) = self.pod();
        let grace = self.annotation("io.kubernetes.pod.terminationGracePeriod").unwrap_or(GRACE_SECONDS);
        let now = Instant::now();
        let deadline = now + Duration::from_secs(grace).min(limit.saturating_duration_since(now));
        if let Some(hook) = self.pre_stop().filter(|_| deadline > now) {
            // The cause stays out, as in the kubelet's events: it may quote the hook, and a password in that.
            if !matches!(timeout_at(deadline, self.run(hook)).await, Ok(Ok(()))) {
                tracing::warn!("the preStop hook of {} in {namespace}/{pod} failed, or ran out of time", self.name());
            }
        }
        let _ = timeout_at(deadline, its_turn).await;
        let left = deadline.saturating_duration_since(Instant::now()).max(LEAST_GRACE);
        let seconds = left.as_millis().div_ceil(1000) as i64;
        let request = cri::StopContainerRequest { container_id: self.listed.id.clone(), timeout: seconds };
        if let Err(error) = self.runtime.clone().stop_container(request).await {
            tracing::warn!("cannot stop {} in {namespace}/{pod}: {:#}", self.name(), anyhow::Error::from(error));
        }
    }

    /// It has no time limit of its own.
    async fn run(&self, hook: LifecycleHandler) -> Result<()> {
        if let Some(exec) = hook.exec {
            let cmd = exec.command.unwrap_or_default();
            let request = cri::ExecSyncRequest { container_id: self.listed.id.clone(), cmd };
            let status = self.runtime.clone().exec_sync(request).await?.into_inner().exit_code;
            ensure!(status == 0, "it exited with status {status}");
        } else if let Some(action) = hook.http_get {
            self.get(action).await?;
        } else if let Some(action) = hook.sleep {
            sleep(Duration::from_secs(action.seconds.try_into()?)).await;
        }
        Ok(())
    }

    /// Any reply counts, whatever its status.
    async fn get(&self, action: HTTPGetAction) -> Result<()> {
        let host = match action.host {
            Some(host) => host,
            None => self.pod_address().await?,
        };
        let port = match action.port {
            IntOrString::Int(number) => number,
            IntOrString::String(name) => self.named_port(&name).context("the container has no port of that name")?,
        };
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
            Some("HTTPS") => send(unverified_tls()?.connect(host.try_into()?, stream).await?, request).await,
            _ => send(stream, request).await,
        }
    }

    async fn pod_address(&self) -> Result<String> {
        let request = cri::PodSandboxStatusRequest { pod_sandbox_id: self.listed.pod_sandbox_id.clone() };
        let status = self.runtime.clone().pod_sandbox_status(request).await?.into_inner().status;
        let address = status.and_then(|status| status.network).map(|network| network.ip);
        address.filter(|address| !address.is_empty()).context("the pod has no address of its own")
    }

    fn named_port(&self, name: &str) -> Option<i32> {
        let ports: Vec<ContainerPort> = self.annotation("io.kubernetes.container.ports")?;
        ports.iter().find(|port| port.name.as_deref() == Some(name)).map(|port| port.container_port)
    }

    fn label(&self, name: &str) -> &str {
        self.listed.labels.get(name).map_or("", String::as_str)
    }

    fn annotation<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_str(self.listed.annotations.get(name)?).ok()
    }
}

async fn send(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, request: Request<String>) -> Result<()> {
    let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    sender.send_request(request).await?;
    Ok(())
}

/// Kubernetes names no CA for a hook. The request holds only what the pod's author wrote, and the reply is dropped.
fn unverified_tls() -> Result<TlsConnector> {
    let mut config = kube::Config::new(Default::default());
    // Without a list of roots, it would first look for the system's.
    config.root_cert = Some(Vec::new());
    config.accept_invalid_certs = true;
    Ok(Arc::new(config.rustls_client_config()?).into())
}
