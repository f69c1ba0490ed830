//! What an upgrade notes on Nodes. It is all that a later command needs to go on.

use anyhow::{Context, Result, ensure};
use cairn_model::{Digest, NodeName};
use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, ListParams, Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::joining_node::COMPONENTS_ANNOTATION;
use super::{containerd, nodes};

/// Its value says how the Node was before. NodeRestriction keeps kubelets from it.
const HELD: &str = "node-restriction.kubernetes.io/cairn-upgrade";
const WAS_SCHEDULABLE: &str = "schedulable";
const WAS_CORDONED: &str = "cordoned";

pub async fn held(client: &Client) -> Result<Vec<String>> {
    let list = api(client).list_metadata(&ListParams::default().labels(HELD)).await?;
    Ok(list.items.iter().map(ResourceExt::name_any).collect())
}

/// Comes before the drain, which cordons.
pub async fn hold(client: &Client, name: &NodeName) -> Result<()> {
    let node = api(client).get(name.as_str()).await?;
    if node.labels().contains_key(HELD) {
        return Ok(());
    }
    let before =
        if node.spec.and_then(|spec| spec.unschedulable) == Some(true) { WAS_CORDONED } else { WAS_SCHEDULABLE };
    patch(client, name, json!({ "metadata": { "labels": { HELD: before } } })).await
}

/// A Node that the owner had cordoned stays so.
pub async fn release(client: &Client, name: &NodeName, components: Digest) -> Result<()> {
    let node = api(client).get_metadata(name.as_str()).await?;
    let mut change =
        json!({ "metadata": { "labels": { HELD: null }, "annotations": { COMPONENTS_ANNOTATION: components } } });
    if node.labels().get(HELD).is_some_and(|before| before == WAS_SCHEDULABLE) {
        change["spec"] = json!({ "unschedulable": null });
    }
    patch(client, name, change).await
}

/// A Node stays Ready through a quick reboot, so the kernel's boot ID tells whose word that is.
pub async fn check_ready(client: &Client, name: &NodeName, boot: Option<&str>) -> Result<()> {
    let node = api(client).get(name.as_str()).await?;
    let reported =
        node.status.as_ref().context("the Node has no status")?.node_info.as_ref().map(|info| &*info.boot_id);
    ensure!(boot.is_none() || reported == boot, "the kubelet has not reported in this boot");
    ensure!(nodes::is_ready(&node), "the Node is not Ready");
    Ok(())
}

/// Before 1.34, `kubeadm upgrade` looks for this on its own Node, and only the first control plane has it.
pub async fn state_runtime(client: &Client, name: &NodeName) -> Result<()> {
    let annotations = json!({ "kubeadm.alpha.kubernetes.io/cri-socket": containerd::ENDPOINT });
    patch(client, name, json!({ "metadata": { "annotations": annotations } })).await
}

async fn patch(client: &Client, name: &NodeName, change: Value) -> Result<()> {
    api(client).patch(name.as_str(), &PatchParams::default(), &Patch::Merge(change)).await?;
    Ok(())
}

fn api(client: &Client) -> Api<Node> {
    Api::all(client.clone())
}
