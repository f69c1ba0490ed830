//! The parts of pods, namespaces and policies that the rules depend on.
//!
//! Nothing else is even parsed: a pod's spec can hold secrets, and one odd date in a status would stop the watch.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::net::Ipv4Addr;

use k8s_openapi::Resource;
use k8s_openapi::api::core::v1::{self as core, ContainerPort};
use k8s_openapi::api::networking::v1::{NetworkPolicy, NetworkPolicySpec};
use kube::api::ObjectMeta;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};

use crate::objects::stands_for;

type Labels = BTreeMap<String, String>;

#[derive(Default)]
pub struct Cluster {
    pub(super) namespaces: BTreeMap<String, Space>,
}

/// A namespace, and what is in it by name.
#[derive(Default)]
pub struct Space {
    /// Unknown until the namespace itself is seen.
    pub labels: Option<Labels>,
    pub pods: BTreeMap<String, Endpoint>,
    pub policies: BTreeMap<String, NetworkPolicySpec>,
}

/// A pod that has, or may get, an address of its own.
#[derive(Clone, PartialEq)]
pub struct Endpoint {
    pub uid: String,
    pub node: String,
    pub labels: Labels,
    /// As its kubelet says.
    pub address: Option<Ipv4Addr>,
    pub named_ports: Vec<ContainerPort>,
}

impl Cluster {
    /// Takes in an object as it now is, or its deletion. Returns whether that may change any rule.
    pub fn update<K: Kind>(&mut self, object: Object<K>, exists: bool) -> bool {
        let ObjectMeta { namespace, name, .. } = &object.metadata;
        let key = namespace.as_ref().or(name.as_ref()).cloned().unwrap_or_default();
        let space = self.namespaces.entry(key.clone()).or_default();
        let changed = K::update(space, object, exists);
        if space.labels.is_none() && space.pods.is_empty() && space.policies.is_empty() {
            self.namespaces.remove(&key);
        }
        changed
    }

    pub(super) fn has_pod(&self, ObjectMeta { namespace, name, uid, .. }: &ObjectMeta) -> bool {
        let known = || self.namespaces.get(namespace.as_ref()?)?.pods.get(name.as_ref()?);
        known().is_some_and(|pod| Some(&pod.uid) == uid.as_ref())
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Object<K> {
    #[serde(deserialize_with = "identity_and_labels")]
    pub(super) metadata: ObjectMeta,
    #[serde(default)]
    spec: K,
    #[serde(default)]
    status: Status,
}

/// The spec of one kind of object.
pub trait Kind: Clone + Debug + Default + DeserializeOwned + Send + Sync + 'static {
    type Whole: Resource;

    fn update(space: &mut Space, object: Object<Self>, exists: bool) -> bool;
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Namespace {}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct Policy(NetworkPolicySpec);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pod {
    node_name: String,
    host_network: bool,
    containers: Vec<Container>,
    init_containers: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    ports: Vec<ContainerPort>,
    restart_policy: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Status {
    phase: String,
    #[serde(rename = "podIP")]
    address: String,
}

impl Kind for Namespace {
    type Whole = core::Namespace;

    fn update(space: &mut Space, object: Object<Self>, exists: bool) -> bool {
        let labels = exists.then(|| object.metadata.labels.unwrap_or_default());
        std::mem::replace(&mut space.labels, labels) != space.labels
    }
}

impl Kind for Policy {
    type Whole = NetworkPolicy;

    fn update(space: &mut Space, object: Object<Self>, exists: bool) -> bool {
        put(&mut space.policies, object.metadata.name, exists.then_some(object.spec.0))
    }
}

impl Kind for Pod {
    type Whole = core::Pod;

    fn update(space: &mut Space, Object { metadata, spec, status }: Object<Self>, exists: bool) -> bool {
        // A pod that has ended keeps in its status an address that another may have by now.
        let has_ended = matches!(status.phase.as_str(), "Succeeded" | "Failed");
        let counts = exists && !has_ended && !spec.host_network && !spec.node_name.is_empty();
        let sidecars = spec.init_containers.into_iter().filter(|container| container.restart_policy == "Always");
        let ports = spec.containers.into_iter().chain(sidecars).flat_map(|container| container.ports);
        let endpoint = Endpoint {
            uid: metadata.uid.unwrap_or_default(),
            node: spec.node_name,
            labels: metadata.labels.unwrap_or_default(),
            address: status.address.parse().ok(),
            named_ports: ports.filter(|port| port.name.is_some()).collect(),
        };
        put(&mut space.pods, metadata.name, counts.then_some(endpoint))
    }
}

fn put<T: PartialEq>(map: &mut BTreeMap<String, T>, name: Option<String>, value: Option<T>) -> bool {
    let name = name.unwrap_or_default();
    let changed = map.get(&name) != value.as_ref();
    match value {
        Some(value) => map.insert(name, value),
        None => map.remove(&name),
    };
    changed
}

fn identity_and_labels<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Kept {
        namespace: Option<String>,
        name: Option<String>,
        uid: Option<String>,
        resource_version: Option<String>,
        labels: Option<Labels>,
    }
    let Kept { namespace, name, uid, resource_version, labels } = Kept::deserialize(deserializer)?;
    Ok(ObjectMeta { namespace, name, uid, resource_version, labels, ..ObjectMeta::default() })
}

stands_for!(Object<K: Kind>, K::Whole);
