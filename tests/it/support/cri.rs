//! containerd's side of the Container Runtime Interface. It records what is done to each container.
//!
//! The labels and annotations are those of the kubelet's `kuberuntime/labels.go`, in Kubernetes 1.34.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use cairn_kube::stopping::cri::runtime_service_server::{RuntimeService, RuntimeServiceServer};
use cairn_kube::stopping::{Limits, cri, stop_pods};
use serde_json::Value;
use tokio::net::UnixListener;
use tokio::time::sleep;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status};

/// A hook with this command never ends.
pub const HANG: &str = "hang";
/// Long enough for a caller that does not wait to show in the order of events.
const WORK: Duration = Duration::from_millis(100);

type Reply<T> = Result<Response<T>, Status>;

/// `path` is `NAMESPACE/POD/CONTAINER`, and the last part is also its ID.
pub fn container(path: &str, grace_seconds: u64, pre_stop: Option<Value>) -> cri::Container {
    let parts: Vec<&str> = path.split('/').collect();
    let names = ["io.kubernetes.pod.namespace", "io.kubernetes.pod.name", "io.kubernetes.container.name"];
    let labels = names.iter().zip(&parts).map(|(name, part)| (name.to_string(), part.to_string()));
    let annotations = [
        ("io.kubernetes.pod.terminationGracePeriod", Some(grace_seconds.to_string())),
        ("io.kubernetes.container.preStopHandler", pre_stop.map(|hook| hook.to_string())),
    ];
    cri::Container {
        id: parts[2].into(),
        pod_sandbox_id: parts[1].into(),
        labels: labels.collect(),
        annotations: annotations.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect(),
    }
}

#[derive(Clone, Default)]
pub struct Runtime {
    containers: Vec<cri::Container>,
    /// Each with the timeout that came with it, or 0.
    events: Arc<Mutex<Vec<(String, i64)>>>,
}

impl Runtime {
    pub fn new(containers: impl Into<Vec<cri::Container>>) -> Self {
        Self { containers: containers.into(), ..Self::default() }
    }

    /// Has the agent's code stop the pods.
    pub async fn stop(&self, kubernetes: Option<&kube::Client>, limits: Limits) -> usize {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("containerd.sock");
        let connections = UnixListenerStream::new(UnixListener::bind(&socket).unwrap());
        let server = tonic::transport::Server::builder().add_service(RuntimeServiceServer::new(self.clone()));
        tokio::select! {
            ended = server.serve_with_incoming(connections) => panic!("the server ended: {ended:?}"),
            pods = stop_pods(&socket, kubernetes, limits) => pods.unwrap(),
        }
    }

    pub fn record(&self, event: String, timeout: i64) {
        self.events.lock().unwrap().push((event, timeout));
    }

    pub fn events(&self) -> Vec<String> {
        self.events.lock().unwrap().iter().map(|(event, _)| event.clone()).collect()
    }

    /// The seconds that a container was given after its signal.
    pub fn timeout(&self, id: &str) -> i64 {
        self.events.lock().unwrap().iter().find(|(event, _)| *event == format!("signal {id}")).unwrap().1
    }
}

#[tonic::async_trait]
impl RuntimeService for Runtime {
    async fn list_containers(&self, _: Request<cri::ListContainersRequest>) -> Reply<cri::ListContainersResponse> {
        Ok(Response::new(cri::ListContainersResponse { containers: self.containers.clone() }))
    }

    async fn pod_sandbox_status(
        &self,
        _: Request<cri::PodSandboxStatusRequest>,
    ) -> Reply<cri::PodSandboxStatusResponse> {
        let network = Some(cri::PodSandboxNetworkStatus { ip: "127.0.0.1".into() });
        Ok(Response::new(cri::PodSandboxStatusResponse { status: Some(cri::PodSandboxStatus { network }) }))
    }

    async fn exec_sync(&self, request: Request<cri::ExecSyncRequest>) -> Reply<cri::ExecSyncResponse> {
        let cri::ExecSyncRequest { container_id, cmd } = request.into_inner();
        sleep(if cmd == [HANG] { Duration::MAX } else { WORK }).await;
        self.record(format!("ran {cmd:?} in {container_id}"), 0);
        Ok(Response::new(cri::ExecSyncResponse { exit_code: (cmd == ["false"]).into() }))
    }

    async fn stop_container(&self, request: Request<cri::StopContainerRequest>) -> Reply<cri::StopContainerResponse> {
        let cri::StopContainerRequest { container_id, timeout } = request.into_inner();
        self.record(format!("signal {container_id}"), timeout);
        sleep(WORK).await;
        self.record(format!("ended {container_id}"), 0);
        Ok(Response::new(cri::StopContainerResponse {}))
    }
}
