//! Kubernetes' Node objects: which are ready, and how one is drained and deleted.

use std::collections::HashSet;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use cairn_model::{NodeName, Record};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{Api, DeleteParams, EvictParams, ListParams, Patch, PatchParams, Preconditions};
use kube::{Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::objects::{Fence, found, list};
use super::volumes::inventory;

const DRAIN_POLL: Duration = Duration::from_secs(1);
const MIRROR_POD: &str = "kubernetes.io/config.mirror";

/// The names of the nodes that are Ready.
pub async fn ready(client: &Client) -> Result<Vec<String>> {
    list(client, |node| is_ready(&node).then(|| node.name_any())).await
}

pub(super) fn is_ready(node: &Node) -> bool {
    let mut conditions = node.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

/// The names of the Nodes that nobody has deleted, and of those of `records` that have volumes.
///
/// A kubelet's finalizer does not keep its own among them. A deleted Node does not prove that its disk is gone.
pub async fn present_or_with_volumes(client: &Client, records: &[Arc<Record>]) -> Result<HashSet<String>> {
    let present = |node: Node| node.metadata.deletion_timestamp.is_none().then(|| node.name_any());
    let mut names: HashSet<_> = list(client, present).await?;
    names.extend(inventory::holders(&inventory::read(client).await?, records));
    Ok(names)
}

pub async fn check_registered(client: &Client, name: &NodeName) -> Result<()> {
    let node = Api::<Node>::all(client.clone()).get_metadata_opt(name.as_str()).await?;
    node.map(drop).context("the kubelet has not registered")
}

/// Cordons a node and evicts its pods, within their disruption budgets.
///
/// Only a node that is `alive` can confirm that a pod has ended, so only then is that awaited.
pub async fn drain(client: &Client, name: &NodeName, alive: bool, limit: Duration) -> Result<()> {
    let deadline = Instant::now() + limit;
    if found(Api::<Node>::all(client.clone()).cordon(name.as_str()).await).context("cannot cordon it")?.is_none() {
        return Ok(());
    }
    let on_node = pods_on(name);
    loop {
        let mut obstacle = None;
        for pod in Api::<Pod>::all(client.clone()).list_metadata(&on_node).await? {
            let stays = pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet");
            if stays || pod.annotations().contains_key(MIRROR_POD) {
                continue;
            }
            let (namespace, pod_name) = (pod.namespace().unwrap_or_default(), pod.name_any());
            if pod.metadata.deletion_timestamp.is_none() {
                let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
                match found(pods.evict(&pod_name, &EvictParams::default()).await) {
                    Ok(_) => {}
                    Err(kube::Error::Api(refusal)) => {
                        // Only the cause names the disruption budget.
                        let cause = refusal.details.as_ref().and_then(|details| details.causes.first());
                        let reason = cause.map_or(&refusal.message, |cause| &cause.message);
                        obstacle = Some(format!("pod {namespace}/{pod_name} cannot be evicted: {reason}"));
                    }
                    Err(error) => return Err(error.into()),
                }
            }
            if alive {
                obstacle.get_or_insert_with(|| format!("pod {namespace}/{pod_name} has not ended"));
            }
        }
        match obstacle {
            None => return Ok(()),
            Some(obstacle) if Instant::now() >= deadline => bail!(obstacle),
            Some(_) => sleep(DRAIN_POLL).await,
        }
    }
}

/// Deletes a Node with its pods, whose tokens would otherwise go on working.
pub async fn delete(client: &Client, name: &NodeName, fence: &Fence) -> Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    if let Some(node) = nodes.get_opt(name.as_str()).await? {
        fence().await?;
        delete_exactly(&nodes, &node).await?;
    }
    for pod in Api::<Pod>::all(client.clone()).list(&pods_on(name)).await? {
        fence().await?;
        delete_exactly(&Api::namespaced(client.clone(), &pod.namespace().unwrap_or_default()), &pod).await?;
    }
    // A kubelet can put a finalizer on its own Node.
    if let Some(node) = nodes.get_opt(name.as_str()).await?.filter(|node| node.metadata.deletion_timestamp.is_some()) {
        let patch = json!({ "metadata": { "resourceVersion": node.resource_version(), "finalizers": null } });
        fence().await?;
        found(nodes.patch(name.as_str(), &PatchParams::default(), &Patch::Merge(patch)).await)?;
    }
    Ok(())
}

/// Deletes this object at once, and not a later one of the same name, however late the request arrives.
pub(super) async fn delete_exactly<K>(api: &Api<K>, object: &K) -> Result<()>
where
    K: Resource + Clone + DeserializeOwned + Debug,
{
    let seen = Preconditions { uid: object.uid(), resource_version: object.resource_version() };
    api.delete_opt(&object.name_any(), &DeleteParams::default().grace_period(0).preconditions(seen)).await?;
    Ok(())
}

fn pods_on(name: &NodeName) -> ListParams {
    ListParams::default().fields(&format!("spec.nodeName={name}"))
}
