//! Keeps tenants' pods off the control planes, where the master secret is, and their Services off others' addresses.
//!
//! The control planes' taint does not: any pod may tolerate it, or name its node.

use std::time::Duration;

use anyhow::{Context, Result};
use cairn_model::{Namespace, NodeName};
use k8s_openapi::api::core::v1::{Pod, Service};
use kube::api::{Api, DeleteParams, ListParams, Patch, PatchParams, PostParams, Preconditions};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::addons::{NAMESPACE, apply_manifest, manifest};
use super::objects::{found, list};

pub const REFUSAL: &str =
    "only kube-system and the control_plane_namespaces of cluster.toml may run pods on a control plane";
/// On a Service: what its `externalIPs` were.
const REMOVED_ADDRESSES: &str = "cairn.io/removed-external-ips";
/// An API server compiles its policies once a second.
const POLICY_LIMIT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(200);

/// The namespaces whose pods may run on a control plane.
pub fn allowed(listed: &[Namespace]) -> Vec<&str> {
    [NAMESPACE].into_iter().chain(listed.iter().map(Namespace::as_str)).collect()
}

/// Refuses new pods on `control_planes` outside the [`allowed`] namespaces.
///
/// It goes by the registry's names and not by Nodes' labels, since a pod can name a node that has yet to register.
pub async fn refuse_pods(client: &Client, control_planes: &[NodeName], listed: &[Namespace]) -> Result<()> {
    // The scheduler places a pod with a Binding, by either of two resources.
    let node = "(request.kind.kind == 'Binding' ? object.?target.?name : object.?spec.?nodeName).orValue('')";
    let values = json!({
        "isTenant": format!("!(request.namespace in {})", json!(allowed(listed))),
        "isElsewhere": format!("!({node} in {})", json!(control_planes)),
        "refusal": REFUSAL,
    });
    apply_manifest(client, manifest!("tenancy.yaml"), &values).await
}

/// Deletes the pods that are on this control plane already, once [`refuse_pods`] keeps new ones out.
pub async fn clear(client: &Client, node: &NodeName, listed: &[Namespace]) -> Result<()> {
    timeout(POLICY_LIMIT, until_refused(client, node)).await.context("the API server ignores the policy")?;
    let elsewhere: String = allowed(listed).iter().map(|name| format!(",metadata.namespace!={name}")).collect();
    let strays = ListParams::default().fields(&format!("spec.nodeName={node}{elsewhere}"));
    for pod in Api::<Pod>::all(client.clone()).list_metadata(&strays).await? {
        let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
        // Not by its version, which its tenant could keep changing.
        let same = Preconditions { uid: pod.uid(), resource_version: None };
        let at_once = DeleteParams::default().grace_period(0).preconditions(same);
        let deleted = Api::<Pod>::namespaced(client.clone(), &namespace).delete_opt(&name, &at_once).await;
        deleted.with_context(|| format!("cannot take the pod {namespace}/{name} off {node}"))?;
        tracing::warn!("took the pod {namespace}/{name} off the control plane {node}");
    }
    Ok(())
}

/// Asks with a dry run, so that no pod can slip in between the sweep and the policy's start.
async fn until_refused(client: &Client, node: &NodeName) {
    let binding = json!({ "metadata": { "name": "probe" }, "target": { "name": node } });
    let dry_run = PostParams { dry_run: true, ..Default::default() };
    let pods = Api::<Pod>::namespaced(client.clone(), Namespace::NODE_LEASES);
    loop {
        match pods.create_subresource::<_, Value>("binding", "probe", &dry_run, &binding).await {
            Err(kube::Error::Api(refusal)) if refusal.message.contains(REFUSAL) => return,
            _ => sleep(POLL).await,
        }
    }
}

/// The API server refuses only new `externalIPs`. Those from a backup or an earlier release move to an annotation.
pub async fn remove_external_addresses(client: &Client) -> Result<()> {
    let with_addresses = |service: Service| {
        let addresses = service.spec?.external_ips?.join(",");
        Some((service.metadata.namespace?, service.metadata.name?, addresses))
    };
    let services: Vec<_> = list(client, with_addresses).await?;
    for (namespace, name, addresses) in services {
        let api = Api::<Service>::namespaced(client.clone(), &namespace);
        let bare = json!({ "spec": { "externalIPs": null } });
        let mut noted = bare.clone();
        noted["metadata"] = json!({ "annotations": { REMOVED_ADDRESSES: addresses } });
        if found(api.patch(&name, &PatchParams::default(), &Patch::Merge(noted)).await).is_err() {
            // A tenant can leave no room for the annotation.
            api.patch(&name, &PatchParams::default(), &Patch::Merge(bare)).await?;
        }
        tracing::warn!("took the externalIPs {addresses} from the Service {namespace}/{name}");
    }
    Ok(())
}
