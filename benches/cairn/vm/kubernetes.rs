//! What either cluster's API says. Raw requests spare an emulated API server the cost of discovery.

use std::collections::BTreeMap;
use std::process::Child;
use std::time::{Duration, Instant};

use cairn_image::local::Node;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::follower::Follower;
use super::machines::Machines;
use crate::lab::{Lab, run, within};

pub const PODS: &str = "/api/v1/namespaces/kube-system/pods";
/// Several times what emulated nodes take on two cores.
pub const UP_TIME: Duration = Duration::from_secs(25 * 60);
const SETTLE_TIME: Duration = Duration::from_secs(10 * 60);
const WATCH_RETRY: Duration = Duration::from_secs(1);

/// When a watch had shown each of the nodes Ready. `check` is called all the while, to fail early.
pub fn until_ready(lab: &Lab, machines: &Machines, nodes: &[Node], mut check: impl FnMut()) -> Instant {
    let (mut watch, mut ready) = (None::<Watch>, BTreeMap::new());
    machines.wait("the nodes to be Ready", UP_TIME, || {
        check();
        if watch.as_mut().is_none_or(Watch::has_ended) && lab.workspace.join("kubeconfig").exists() {
            watch = Some(Watch::start(lab));
        }
        for (at, node) in watch.as_mut()?.news().into_iter().filter(|(_, node)| is_ready(node)) {
            ready.entry(name(&node).to_owned()).or_insert(at);
        }
        let times: Option<Vec<Instant>> = nodes.iter().map(|node| ready.get(&node.name()).copied()).collect();
        times?.into_iter().max()
    })
}

/// Waits until the system's pods are all Ready, and returns how often each that restarted did so.
pub fn settle(lab: &Lab, machines: &Machines, nodes: usize) -> Value {
    within(SETTLE_TIME, || {
        machines.check();
        let list = get(lab, PODS)?;
        let pods = list["items"].as_array().unwrap();
        let count = |prefix: &str| pods.iter().filter(|pod| name(pod).starts_with(prefix)).count();
        if let Some(late) = pods.iter().find(|pod| !is_ready(pod)) {
            return Err(format!("{} is not Ready: {:#}", name(late), late["status"]));
        }
        if count("kube-proxy") < nodes || count("coredns") == 0 {
            return Err("a pod of kube-proxy or CoreDNS is missing".into());
        }
        let restarts = pods
            .iter()
            .map(|pod| (name(pod).to_owned(), pod["status"]["containerStatuses"][0]["restartCount"].clone()));
        Ok(Value::Object(restarts.filter(|(_, count)| *count != 0).collect()))
    })
}

/// What the node says that it runs.
pub fn versions(lab: &Lab, node: &Node) -> Value {
    let node = within(SETTLE_TIME, || get(lab, &format!("/api/v1/nodes/{}", node.name())));
    let info = &node["status"]["nodeInfo"];
    json!({ "kubelet": info["kubeletVersion"], "runtime": info["containerRuntimeVersion"], "kernel": info["kernelVersion"] })
}

pub fn get(lab: &Lab, path: &str) -> Result<Value, String> {
    run(&mut lab.kubectl(&["get", "--raw", path])).result().map(|text| serde_json::from_str(&text).unwrap())
}

/// For a node or a pod.
pub fn is_ready(object: &Value) -> bool {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

/// A watch on the nodes. It begins with their present state.
struct Watch {
    kubectl: Child,
    started: Instant,
    events: Follower,
    seen: usize,
}

impl Watch {
    fn start(lab: &Lab) -> Self {
        // Both ends keep the file open after it is deleted.
        let file = NamedTempFile::new().unwrap();
        let mut command = lab.kubectl(&["get", "--raw", "/api/v1/nodes?watch=true"]);
        let kubectl = command.stdout(file.reopen().unwrap()).spawn().unwrap();
        Self { kubectl, started: Instant::now(), events: Follower::start(file.path(), |_| ()), seen: 0 }
    }

    fn has_ended(&mut self) -> bool {
        self.started.elapsed() > WATCH_RETRY && self.kubectl.try_wait().unwrap().is_some()
    }

    fn news(&mut self) -> Vec<(Instant, Value)> {
        let lines = self.events.after(self.seen);
        self.seen += lines.len();
        let node = |text: &str| serde_json::from_str::<Value>(text).unwrap()["object"].clone();
        lines.iter().map(|line| (line.at, node(&line.text))).collect()
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = self.kubectl.kill();
        let _ = self.kubectl.wait();
    }
}
