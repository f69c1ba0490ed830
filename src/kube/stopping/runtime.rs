//! The running containers, as containerd knows them.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::core::v1::{ContainerPort, LifecycleHandler};
use serde::de::DeserializeOwned;
use tonic::transport::{Channel, Endpoint};

use super::cri;
use super::cri::runtime_service_client::RuntimeServiceClient;

/// As much as the kubelet takes.
const MAX_REPLY_BYTES: usize = 16 << 20;
/// Kubernetes' default.
const GRACE_SECONDS: u64 = 30;

pub struct Runtime(RuntimeServiceClient<Channel>);

/// The kubelet writes on each container what it takes to stop it, so that needs no API server.
pub struct Container {
    pub id: String,
    pub sandbox: String,
    pub namespace: String,
    pub pod: String,
    pub name: String,
    pub grace: Duration,
    pub pre_stop: Option<LifecycleHandler>,
    pub ports: Vec<ContainerPort>,
}

impl Runtime {
    pub async fn connect(socket: &Path) -> Result<Self> {
        let channel = Endpoint::from_shared(format!("unix://{}", socket.display()))?.connect().await?;
        Ok(Self(RuntimeServiceClient::new(channel).max_decoding_message_size(MAX_REPLY_BYTES)))
    }

    pub async fn running(&self) -> Result<Vec<Container>> {
        let state = Some(cri::ContainerStateValue { state: cri::ContainerState::ContainerRunning.into() });
        let request = cri::ListContainersRequest { filter: Some(cri::ContainerFilter { state }) };
        let listed = self.0.clone().list_containers(request).await?.into_inner();
        Ok(listed.containers.iter().map(Container::from).collect())
    }

    pub async fn pod_address(&self, container: &Container) -> Result<String> {
        let request = cri::PodSandboxStatusRequest { pod_sandbox_id: container.sandbox.clone() };
        let status = self.0.clone().pod_sandbox_status(request).await?.into_inner().status;
        let address = status.and_then(|status| status.network).map(|network| network.ip);
        address.filter(|address| !address.is_empty()).context("the pod has no address of its own")
    }

    pub async fn exec(&self, container: &Container, command: Vec<String>) -> Result<()> {
        let request = cri::ExecSyncRequest { container_id: container.id.clone(), cmd: command };
        let status = self.0.clone().exec_sync(request).await?.into_inner().exit_code;
        ensure!(status == 0, "it exited with status {status}");
        Ok(())
    }

    /// Returns once the container has ended. It is killed after `grace`.
    pub async fn stop(&self, container: &Container, grace: Duration) -> Result<()> {
        let seconds = grace.as_millis().div_ceil(1000).try_into()?;
        let request = cri::StopContainerRequest { container_id: container.id.clone(), timeout: seconds };
        self.0.clone().stop_container(request).await?;
        Ok(())
    }
}

impl From<&cri::Container> for Container {
    fn from(listed: &cri::Container) -> Self {
        let label = |name: &str| listed.labels.get(name).cloned().unwrap_or_default();
        let grace = annotation(listed, "io.kubernetes.pod.terminationGracePeriod");
        Self {
            id: listed.id.clone(),
            sandbox: listed.pod_sandbox_id.clone(),
            namespace: label("io.kubernetes.pod.namespace"),
            pod: label("io.kubernetes.pod.name"),
            name: label("io.kubernetes.container.name"),
            grace: Duration::from_secs(grace.unwrap_or(GRACE_SECONDS)),
            pre_stop: annotation(listed, "io.kubernetes.container.preStopHandler"),
            ports: annotation(listed, "io.kubernetes.container.ports").unwrap_or_default(),
        }
    }
}

fn annotation<T: DeserializeOwned>(container: &cri::Container, name: &str) -> Option<T> {
    serde_json::from_str(container.annotations.get(name)?).ok()
}
