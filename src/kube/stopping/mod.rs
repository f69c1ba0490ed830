//! Stops a node's pods before the machine stops: each with its preStop hooks and its grace period, critical pods last.
//!
//! The kubelet's own graceful shutdown needs systemd's logind, and fails each pod for good. Here only the containers
//! end, so the kubelet of the next boot starts them again.

mod container;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use container::Container;
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use k8s_openapi::jiff::Timestamp;
use kube::Client;
use kube::api::{Api, Patch, PatchParams};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::addons::NAMESPACE;

/// The messages of `proto/kubernetes/cri.proto`.
pub mod cri {
    tonic::include_proto!("runtime.v1");
}

/// By when pods are killed, counted from when the first is told to stop.
#[derive(Clone, Copy)]
pub struct Limits {
    pub ordinary: Duration,
    pub critical: Duration,
}

pub const LIMITS: Limits = Limits { ordinary: Duration::from_secs(120), critical: Duration::from_secs(150) };

/// How long a containerd or an API server that does not answer may hold up each step.
const ANSWER_LIMIT: Duration = Duration::from_secs(10);
/// That of `system-cluster-critical`, the lower of Kubernetes' two critical classes.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;
/// All other pods may need these while they stop. They have no hooks, and end with the machine's other processes.
const CLUSTER_CONTAINERS: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy", "coredns"];

struct RunningPod {
    namespace: String,
    name: String,
    containers: Vec<Container>,
    /// Only if an API server answers.
    known: Option<(Api<Pod>, PodSpec)>,
}

/// The kubelet must have ended, or it would start the containers again. Returns how many pods there were.
pub async fn stop_pods(socket: &Path, kubernetes: Option<&Client>, limits: Limits) -> Result<usize> {
    let running = timeout(ANSWER_LIMIT, Container::running(socket)).await.context("containerd does not answer")??;
    let mut by_pod = BTreeMap::<_, Vec<_>>::new();
    for container in running {
        let (namespace, pod) = container.pod();
        let is_the_clusters = namespace == NAMESPACE && CLUSTER_CONTAINERS.contains(&container.name());
        if !is_the_clusters || container.pre_stop().is_some() {
            by_pod.entry((namespace, pod)).or_default().push(container);
        }
    }
    let pods = join_all(by_pod.into_iter().map(|(pod, containers)| RunningPod::new(pod, containers, kubernetes))).await;

    let began = Instant::now();
    for (critical, limit) in [(false, limits.ordinary), (true, limits.critical)] {
        let group = pods.iter().filter(|pod| pod.is_critical() == critical);
        let stopping = join_all(group.map(|pod| pod.stop(began + limit)));
        if timeout_at(began + limit + ANSWER_LIMIT, stopping).await.is_err() {
            tracing::warn!("some containers have not ended, though they were killed");
        }
    }
    Ok(pods.len())
}

impl RunningPod {
    async fn new((namespace, name): (String, String), containers: Vec<Container>, kubernetes: Option<&Client>) -> Self {
        let look_up = async {
            let api = Api::<Pod>::namespaced(kubernetes?.clone(), &namespace);
            let spec = api.get(&name).await.ok()?.spec?;
            Some((api, spec))
        };
        let known = timeout(ANSWER_LIMIT, look_up).await.unwrap_or_default();
        Self { namespace, name, containers, known }
    }

    fn is_critical(&self) -> bool {
        match &self.known {
            Some((_, spec)) => spec.priority >= Some(CRITICAL_PRIORITY),
            None => self.namespace == NAMESPACE,
        }
    }

    /// Lower turns end first: the main containers, then the sidecars from the last to the first.
    fn turn(&self, container: &Container) -> usize {
        let init_containers = self.known.iter().flat_map(|(_, spec)| spec.init_containers.iter().flatten());
        init_containers.rev().position(|init| init.name == container.name()).map_or(0, |position| position + 1)
    }

    async fn stop(&self, limit: Instant) {
        tracing::info!("stopping the pod {}/{}", self.namespace, self.name);
        let unfinished = &watch::Sender::new(self.containers.iter().map(|it| self.turn(it)).collect::<Vec<_>>());
        let containers = self.containers.iter().enumerate().map(|(index, container)| async move {
            let mut turns = unfinished.subscribe();
            let its_turn = async {
                let _ = turns.wait_for(|turns| turns.iter().all(|turn| *turn >= self.turn(container))).await;
            };
            container.stop(its_turn, limit).await;
            unfinished.send_modify(|turns| turns[index] = usize::MAX);
        });
        tokio::join!(self.leave_services(), join_all(containers));
    }

    /// Otherwise Services would send it traffic until the node is missed. The next boot's kubelet undoes this.
    async fn leave_services(&self) {
        let Some((api, _)) = &self.known else { return };
        let now = Timestamp::now().strftime("%FT%TZ").to_string();
        let not_ready =
            json!({ "type": "Ready", "status": "False", "reason": "NodeShutdown", "lastTransitionTime": now });
        let patch = Patch::Strategic(json!({ "status": { "conditions": [not_ready] } }));
        let options = PatchParams::default();
        if !matches!(timeout(ANSWER_LIMIT, api.patch_status(&self.name, &options, &patch)).await, Ok(Ok(_))) {
            tracing::warn!("cannot mark the pod {}/{} as not ready", self.namespace, self.name);
        }
    }
}
