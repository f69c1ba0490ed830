//! Kubernetes' objects, and pods that are attached as containerd does it.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use cairn_api::NetworkRules;
use cairn_host::net::attachments::{Attachments, RESULTS};
use cairn_host::net::cni;
use cairn_host::net::firewall::run_script;
use cairn_kube::network_policy::{self, Kind, Namespace, Pod, Policy, Resolved, compile};
use ipnet::Ipv4Net;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::net::cluster::{Cluster, run_plugins};
use crate::support::netns::Host;

/// Namespaces, pods and policies.
#[derive(Clone, Debug)]
pub struct World(pub Vec<Value>);

impl World {
    /// For node `a` or `b`.
    pub fn rules(&self, node: &str) -> NetworkRules {
        fn add<K: Kind>(cluster: &mut network_policy::Cluster, object: &Value) {
            cluster.update::<K>(serde_json::from_value(object.clone()).unwrap(), true);
        }
        let mut cluster = network_policy::Cluster::default();
        for object in &self.0 {
            match object["kind"].as_str().unwrap() {
                "Namespace" => add::<Namespace>(&mut cluster, object),
                "Pod" => add::<Pod>(&mut cluster, object),
                _ => add::<Policy>(&mut cluster, object),
            }
        }
        let ranges = [("a", "10.32.0.0/24"), ("b", "10.32.1.0/24")];
        let ranges = ranges.map(|(node, range)| (node.to_owned(), range.parse().unwrap())).into();
        Resolved::new(&cluster, &ranges, &Resolved::default()).node(node).message()
    }

    pub fn with(&self, more: impl IntoIterator<Item = Value>) -> Self {
        Self(self.0.iter().cloned().chain(more).collect())
    }
}

pub fn namespace(name: &str, mut labels: Value) -> Value {
    labels["kubernetes.io/metadata.name"] = name.into();
    json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": name, "labels": labels } })
}

/// Its name is also its UID and its label `role`. It is on the node that has its address.
pub fn pod(namespace: &str, name: &str, address: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "namespace": namespace, "name": name, "uid": name, "labels": { "role": name } },
        "spec": { "nodeName": node_of(address), "containers": [{ "name": "main", "image": "none" }] },
        "status": { "phase": "Running", "podIP": address },
    })
}

pub fn policy(namespace: &str, name: &str, spec: Value) -> Value {
    let metadata = json!({ "namespace": namespace, "name": name });
    json!({ "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": metadata, "spec": spec })
}

pub fn role(name: &str) -> Value {
    json!({ "matchLabels": { "role": name } })
}

/// A policy in `default` that lets only `caller` call `target`.
pub fn only(caller: &str, target: &str) -> Value {
    let rule = json!({ "from": [{ "podSelector": role(caller) }] });
    policy("default", target, json!({ "podSelector": role(target), "ingress": [rule] }))
}

pub fn node_of(address: &str) -> &'static str {
    if address.starts_with("10.32.0.") { "a" } else { "b" }
}

/// Two nodes, each with a folder for its `/`.
pub struct Nodes {
    pub cluster: Cluster,
    roots: TempDir,
}

impl Nodes {
    pub fn new() -> Self {
        Self { cluster: Cluster::new(), roots: TempDir::new().unwrap() }
    }

    pub fn host(&self, node: &str) -> &Host {
        if node == "a" { &self.cluster.a.host } else { &self.cluster.b.host }
    }

    pub fn root(&self, node: &str) -> PathBuf {
        self.roots.path().join(node)
    }

    pub fn attach(&self, uid: &str, address: &str) -> Sandbox {
        Sandbox::attach(self.host(node_of(address)), &self.root(node_of(address)), uid, address)
    }

    /// Both nodes have the rules when this returns.
    pub fn apply(&self, world: &World) {
        for node in ["a", "b"] {
            let (rules, root) = (world.rules(node), self.root(node));
            let applying = async { run_script(&compile(&rules, &Attachments::watch(&root)?.list()?)).await };
            self.host(node).block_on(applying).unwrap();
        }
    }
}

pub struct Sandbox {
    pub host: Host,
    plugins: String,
    result: PathBuf,
}

impl Sandbox {
    /// Runs the plugins, and leaves their result where containerd's CNI library does, in its format.
    pub fn attach(node: &Host, root: &Path, uid: &str, address: &str) -> Self {
        let range = Ipv4Net::new(address.parse::<Ipv4Addr>().unwrap(), 24).unwrap().trunc();
        let (host, plugins) = (Host::unplugged(), cni::config(range, 1420));
        let cached = json!({
            "kind": "cniCacheV1",
            "containerId": host.id().to_string(),
            "ifName": "eth0",
            "networkName": "cairn",
            "cniArgs": [["IgnoreUnknown", "1"], ["K8S_POD_NAME", "any"], ["K8S_POD_UID", uid]],
            "result": run_plugins(node, &plugins, "ADD", &host, &format!("IgnoreUnknown=1;IP={address}")),
        });
        let result = root.join(RESULTS).join(format!("cairn-{}-eth0", host.id()));
        fs::create_dir_all(root.join(RESULTS)).unwrap();
        fs::write(&result, cached.to_string()).unwrap();
        Self { host, plugins, result }
    }

    /// Frees its address, and returns its result, which is the caller's to remove.
    pub fn detach(self, node: &Host) -> PathBuf {
        run_plugins(node, &self.plugins, "DEL", &self.host, "");
        self.result
    }
}
