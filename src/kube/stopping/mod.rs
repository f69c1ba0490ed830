//! Stops a node's pods before the machine stops: each with its preStop hooks and its grace period, critical pods last.
//!
//! The kubelet's own graceful shutdown needs systemd's logind, and fails each pod for good. Here only the containers
//! end, so the kubelet of the next boot starts them again.

mod hook;
mod runtime;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Pod, PodSpec};
use k8s_openapi::jiff::Timestamp;
use kube::api::{Api, Patch, PatchParams};
use runtime::{Container, Runtime};
use serde_json::json;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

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
/// What the kubelet too leaves a container whose hook has used up its grace period.
const LEAST_GRACE: Duration = Duration::from_secs(2);
/// That of `system-cluster-critical`, the lower of Kubernetes' two critical classes.
const CRITICAL_PRIORITY: i32 = 2_000_000_000;
const SYSTEM_NAMESPACE: &str = "kube-system";
/// All other pods may need these while they stop. They have no hooks, and end with the machine's other processes.
const CLUSTER_CONTAINERS: [&str; 6] =
    ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy", "coredns"];

struct RunningPod {
    namespace: String,
    name: String,
    containers: Vec<Container>,
    /// Known only if an API server answers.
    spec: Option<PodSpec>,
}

/// The kubelet must have ended, or it would start the containers again. Returns how many pods there were.
pub async fn stop_pods(socket: &Path, kubernetes: Option<&kube::Client>, limits: Limits) -> Result<usize> {
    let listing = async {
        let runtime = Runtime::connect(socket).await?;
        let containers = runtime.running().await?;
        anyhow::Ok((runtime, containers))
    };
    let (runtime, containers) = timeout(ANSWER_LIMIT, listing).await.context("containerd does not answer")??;
    let mut pods = by_pod(containers);
    if let Some(kubernetes) = kubernetes {
        join_all(pods.iter_mut().map(|pod| pod.look_up(kubernetes))).await;
    }

    let began = Instant::now();
    for (critical, limit) in [(false, limits.ordinary), (true, limits.critical)] {
        let group = pods.iter().filter(|pod| pod.is_critical() == critical);
        let stopping = join_all(group.map(|pod| pod.stop(&runtime, kubernetes, began + limit)));
        if timeout_at(began + limit + ANSWER_LIMIT, stopping).await.is_err() {
            tracing::warn!("some containers have not ended, though they were killed");
        }
    }
    Ok(pods.len())
}

fn by_pod(containers: Vec<Container>) -> Vec<RunningPod> {
    let mut pods = BTreeMap::<_, Vec<_>>::new();
    for container in containers {
        let is_the_clusters = container.namespace == SYSTEM_NAMESPACE
            && CLUSTER_CONTAINERS.contains(&container.name.as_str())
            && container.pre_stop.is_none();
        if !is_the_clusters {
            pods.entry((container.namespace.clone(), container.pod.clone())).or_default().push(container);
        }
    }
    let pod = |((namespace, name), containers)| RunningPod { namespace, name, containers, spec: None };
    pods.into_iter().map(pod).collect()
}

impl RunningPod {
    fn api(&self, kubernetes: &kube::Client) -> Api<Pod> {
        Api::namespaced(kubernetes.clone(), &self.namespace)
    }

    async fn look_up(&mut self, kubernetes: &kube::Client) {
        if let Ok(Ok(pod)) = timeout(ANSWER_LIMIT, self.api(kubernetes).get(&self.name)).await {
            self.spec = pod.spec;
        }
    }

    fn is_critical(&self) -> bool {
        match &self.spec {
            Some(spec) => spec.priority >= Some(CRITICAL_PRIORITY),
            None => self.namespace == SYSTEM_NAMESPACE,
        }
    }

    /// Lower turns end first: the main containers, then the sidecars from the last to the first.
    fn turn(&self, container: &Container) -> usize {
        let init_containers = self.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
        init_containers.rev().position(|init| init.name == container.name).map_or(0, |position| position + 1)
    }

    async fn stop(&self, runtime: &Runtime, kubernetes: Option<&kube::Client>, limit: Instant) {
        tracing::info!("stopping the pod {}/{}", self.namespace, self.name);
        let unfinished = &watch::Sender::new(self.containers.iter().map(|it| self.turn(it)).collect::<Vec<_>>());
        let containers = self.containers.iter().enumerate().map(|(index, container)| async move {
            let mut turns = unfinished.subscribe();
            let its_turn = async {
                let _ = turns.wait_for(|turns| turns.iter().all(|turn| *turn >= self.turn(container))).await;
            };
            stop_container(runtime, container, its_turn, limit).await;
            unfinished.send_modify(|turns| turns[index] = usize::MAX);
        });
        tokio::join!(self.leave_services(kubernetes), join_all(containers));
    }

    /// Otherwise Services would send it traffic until the node is missed. The next boot's kubelet undoes this.
    async fn leave_services(&self, kubernetes: Option<&kube::Client>) {
        let Some(kubernetes) = kubernetes.filter(|_| self.spec.is_some()) else { return };
        let now = Timestamp::now().strftime("%FT%TZ").to_string();
        let not_ready =
            json!({ "type": "Ready", "status": "False", "reason": "NodeShutdown", "lastTransitionTime": now });
        let patch = Patch::Strategic(json!({ "status": { "conditions": [not_ready] } }));
        let (api, options) = (self.api(kubernetes), PatchParams::default());
        if !matches!(timeout(ANSWER_LIMIT, api.patch_status(&self.name, &options, &patch)).await, Ok(Ok(_))) {
            tracing::warn!("cannot mark the pod {}/{} as not ready", self.namespace, self.name);
        }
    }
}

/// The hook and the wait for its turn both count against the grace period.
async fn stop_container(runtime: &Runtime, container: &Container, its_turn: impl Future<Output = ()>, limit: Instant) {
    let Container { namespace, pod, name, .. } = container;
    let now = Instant::now();
    let deadline = now + container.grace.min(limit.saturating_duration_since(now));
    if let Some(hook) = container.pre_stop.as_ref().filter(|_| deadline > now) {
        // The cause stays out, as in the kubelet's events: it may quote the hook, and a password in that.
        if !matches!(timeout_at(deadline, hook::run(runtime, container, hook)).await, Ok(Ok(()))) {
            tracing::warn!("the preStop hook of {name} in {namespace}/{pod} failed, or ran out of time");
        }
    }
    let _ = timeout_at(deadline, its_turn).await;
    let grace = deadline.saturating_duration_since(Instant::now()).max(LEAST_GRACE);
    if let Err(error) = runtime.stop(container, grace).await {
        tracing::warn!("cannot stop {name} in {namespace}/{pod}: {error:#}");
    }
}
