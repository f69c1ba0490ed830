//! The add-ons of a cluster with a `[cloud]` table: the cloud's controllers and the autoscaler.

mod policies;
mod rights;
mod settings;

use anyhow::Result;
use cairn_model::{Cloud, CloudCredential, CloudSpec, ClusterSpec, Controller, NodeGroup, ports};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client};
use serde_json::{Value, json};
use settings::Settings;

use super::addons::{self, NAMESPACE};
use super::{CONTROL_PLANE_ROLE, merged, nodes};

/// A node has this taint until its cloud's controller has labelled it.
pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

const CONTROLLER_MANAGER: &str = "cloud-controller-manager";
const NODE_MANAGER: &str = "cloud-node-manager";
const AUTOSCALER: &str = "cluster-autoscaler";
/// Each update is a try to replace the mesh address, which is refused and logged.
const RARE_ADDRESS_UPDATES: &str = "--node-status-update-frequency=24h";
const LOOPBACK_ONLY: &str = "--bind-address=127.0.0.1";

/// Does nothing without a `[cloud]` table.
pub async fn apply(client: &Client, spec: &ClusterSpec, credential: Option<&CloudCredential>) -> Result<()> {
    let Some(cloud) = &spec.cloud else { return Ok(()) };
    let settings = Settings::new(&spec.name, cloud, credential);

    let mut manifests = [policies::all(), settings.objects()].concat();
    manifests.extend(controller_manager(spec, cloud, &settings, cloud.pinned_image(Controller::Manager)?));
    if cloud.provider == Cloud::Azure {
        manifests.extend(node_manager(cloud.pinned_image(Controller::NodeManager)?));
    }
    if cloud.node_groups.is_empty() {
        // A backup may have brought one.
        let sets = Api::<DaemonSet>::namespaced(client.clone(), NAMESPACE);
        nodes::found(sets.delete(AUTOSCALER, &Default::default()).await)?;
    } else {
        manifests.extend(autoscaler(cloud, &settings, cloud.pinned_image(Controller::Autoscaler)?));
    }
    addons::apply_all(client, manifests).await
}

fn controller_manager(spec: &ClusterSpec, cloud: &CloudSpec, settings: &Settings, image: &str) -> Vec<Value> {
    const WITH_NODES: &str = "cloud-node,cloud-node-lifecycle,service";
    let (command, controllers) = match cloud.provider {
        Cloud::Aws => (None, WITH_NODES),
        Cloud::Gcp => (Some("/cloud-controller-manager"), WITH_NODES),
        Cloud::Azure => (Some(CONTROLLER_MANAGER), "cloud-node-lifecycle,service"),
    };
    let mut container = json!({
        "image": image,
        "args": [
            provider_flag(cloud),
            settings.flag(),
            format!("--cluster-name={}", spec.name),
            format!("--controllers={controllers}"),
            // The registry allots pod ranges, and the mesh routes them.
            "--allocate-node-cidrs=false",
            "--configure-cloud-routes=false",
            // It would need the right to make a token for any account.
            "--use-service-account-credentials=false",
            "--leader-elect=true",
            LOOPBACK_ONLY,
            RARE_ADDRESS_UPDATES,
        ],
    });
    if let Some(command) = command {
        container["command"] = json!([command]);
    }
    [rights::controller_manager(), on_control_planes(CONTROLLER_MANAGER, container, settings)].concat()
}

/// It reads its own instance's metadata, so it runs on every node, and never gets the credential.
fn node_manager(image: &str) -> Vec<Value> {
    let pod = json!({
        "priorityClassName": "system-node-critical",
        "containers": [{
            "image": image,
            "command": [NODE_MANAGER],
            "args": ["--node-name=$(NODE_NAME)", "--wait-routes=false", LOOPBACK_ONLY, RARE_ADDRESS_UPDATES],
        }],
    });
    let name = json!({ "name": "NODE_NAME", "valueFrom": { "fieldRef": { "fieldPath": "spec.nodeName" } } });
    [rights::node_manager(), on_host_network(NODE_MANAGER, pod, vec![name])].concat()
}

fn autoscaler(cloud: &CloudSpec, settings: &Settings, image: &str) -> Vec<Value> {
    let mut arguments = vec![provider_flag(cloud), "--leader-elect=true".into(), "--address=127.0.0.1:8085".into()];
    // Elsewhere the environment says all, and GCP's `token-url = nil` would be taken for a URL.
    arguments.extend((cloud.provider == Cloud::Azure).then(|| settings.flag()));
    for NodeGroup { name, zone, min, max } in &cloud.node_groups {
        let path = cloud.project.as_ref().zip(zone.as_ref()).map(|(project, zone)| {
            format!("https://www.googleapis.com/compute/v1/projects/{project}/zones/{zone}/instanceGroups/")
        });
        arguments.push(format!("--nodes={min}:{max}:{}{name}", path.unwrap_or_default()));
    }
    let container = json!({
        "image": image,
        "command": ["/cluster-autoscaler"],
        "args": arguments,
    });
    [rights::autoscaler(), on_control_planes(AUTOSCALER, container, settings)].concat()
}

fn provider_flag(cloud: &CloudSpec) -> String {
    let name = match cloud.provider {
        Cloud::Aws => "aws",
        Cloud::Gcp => "gce",
        Cloud::Azure => "azure",
    };
    format!("--cloud-provider={name}")
}

/// A kubelet cannot give itself the role's label, so no worker can draw the credential to itself.
fn on_control_planes(name: &str, container: Value, settings: &Settings) -> Vec<Value> {
    let pod = json!({
        "nodeSelector": { CONTROL_PLANE_ROLE: "" },
        "priorityClassName": "system-cluster-critical",
        "containers": [container],
    });
    on_host_network(name, merged(pod, Settings::mounted()), settings.environment.clone())
}

/// Only there can a pod reach the metadata service. It needs neither kube-proxy nor CoreDNS.
fn on_host_network(name: &str, pod: Value, mut environment: Vec<Value>) -> Vec<Value> {
    environment.extend([
        json!({ "name": "KUBERNETES_SERVICE_HOST", "value": "127.0.0.1" }),
        json!({ "name": "KUBERNETES_SERVICE_PORT", "value": ports::API_BALANCER.to_string() }),
    ]);
    let common = json!({
        "hostNetwork": true,
        "dnsPolicy": "Default",
        "containers": [{
            "name": name,
            "env": environment,
            "resources": { "requests": { "cpu": "50m", "memory": "100Mi" } },
            "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
        }],
    });
    addons::daemon_set(name, name, &rights::role_name(name), merged(common, pod))
}
