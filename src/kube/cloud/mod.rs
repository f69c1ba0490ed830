//! The add-ons of a cluster with a `[cloud]` table: the cloud's controllers and the autoscaler.

mod settings;

use anyhow::Result;
use cairn_model::{Cloud, CloudCredential, CloudSpec, ClusterSpec, Controller, NodeGroup, ports};
use k8s_openapi::api::apps::v1::DaemonSet;
use kube::{Api, Client};
use serde_json::json;
use settings::Settings;

use super::addons::{NAMESPACE, apply_manifest, manifest};
use super::nodes;

/// A node has this taint until its cloud's controller has labelled it.
pub const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";

/// Does nothing without a `[cloud]` table.
pub async fn apply(client: &Client, spec: &ClusterSpec, credential: Option<&CloudCredential>) -> Result<()> {
    const WITH_NODES: &str = "cloud-node,cloud-node-lifecycle,service";
    let Some(cloud) = &spec.cloud else { return Ok(()) };
    let settings = Settings::new(&spec.name, cloud, credential);
    let is_azure = cloud.provider == Cloud::Azure;
    let (provider, command, controllers) = match cloud.provider {
        Cloud::Aws => ("aws", None, WITH_NODES),
        Cloud::Gcp => ("gce", Some(["/cloud-controller-manager"]), WITH_NODES),
        Cloud::Azure => ("azure", Some(["cloud-controller-manager"]), "cloud-node-lifecycle,service"),
    };
    let mut values = json!({
        "apiPort": ports::API_BALANCER.to_string(),
        "publicFiles": settings.public,
        "secretFiles": settings.secret,
        "environment": settings.environment,
        "providerFlag": format!("--cloud-provider={provider}"),
        "managerImage": cloud.pinned_image(Controller::Manager)?,
        "managerCommand": command,
        "managerFlags": [settings.flag(), format!("--cluster-name={}", spec.name), format!("--controllers={controllers}")],
    });

    let mut manifests = vec![
        manifest!("cloud-policies.yaml"),
        manifest!("cloud-settings.yaml"),
        manifest!("cloud-controller-manager.yaml"),
    ];
    if is_azure {
        values["nodeManagerImage"] = cloud.pinned_image(Controller::NodeManager)?.into();
        manifests.push(manifest!("cloud-node-manager.yaml"));
    }
    if cloud.node_groups.is_empty() {
        // A backup may have brought one.
        let sets = Api::<DaemonSet>::namespaced(client.clone(), NAMESPACE);
        nodes::found(sets.delete("cluster-autoscaler", &Default::default()).await)?;
    } else {
        // Elsewhere the environment says all, and GCP's `token-url = nil` would be taken for a URL.
        let file = is_azure.then(|| settings.flag());
        let groups = cloud.node_groups.iter().map(|group| group_flag(cloud, group));
        values["autoscalerFlags"] = file.into_iter().chain(groups).collect();
        values["autoscalerImage"] = cloud.pinned_image(Controller::Autoscaler)?.into();
        manifests.push(manifest!("cluster-autoscaler.yaml"));
    }
    for manifest in manifests {
        apply_manifest(client, manifest, &values).await?;
    }
    Ok(())
}

fn group_flag(cloud: &CloudSpec, NodeGroup { name, zone, min, max }: &NodeGroup) -> String {
    let path = cloud.project.as_ref().zip(zone.as_ref()).map(|(project, zone)| {
        format!("https://www.googleapis.com/compute/v1/projects/{project}/zones/{zone}/instanceGroups/")
    });
    format!("--nodes={min}:{max}:{}{name}", path.unwrap_or_default())
}
