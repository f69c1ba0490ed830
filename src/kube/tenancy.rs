//! Keeps tenants' pods off the control planes, where the master secret is.
//!
//! The control planes' taint does not: any pod may tolerate it, or name its node.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{Api, ListParams, PostParams};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::addons::{NAMESPACE, admission_policy, apply_all};
use super::nodes::delete_exactly;
use crate::model::{Namespace, NodeName};

const REFUSAL: &str =
    "only kube-system and the control_plane_namespaces of cluster.toml may run pods on a control plane";
/// An API server compiles its policies once a second.
const POLICY_LIMIT: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(200);

/// Refuses new pods on `control_planes` outside `kube-system` and the `listed` namespaces, and deletes those that are there.
///
/// It goes by the registry's names and not by Nodes' labels, since a pod can name a node that has yet to register.
pub async fn enforce(client: &Client, control_planes: &[NodeName], listed: &[Namespace]) -> Result<()> {
    let allowed: Vec<_> = [NAMESPACE].into_iter().chain(listed.iter().map(Namespace::as_str)).collect();
    // The scheduler places a pod with a Binding, by either of two resources.
    let node = "(request.kind.kind == 'Binding' ? object.?target.?name : object.?spec.?nodeName).orValue('')";
    let policy = admission_policy(
        "cairn-control-planes",
        json!({ "operations": ["CREATE"], "resources": ["pods", "pods/binding", "bindings"] }),
        &format!("!(request.namespace in {})", json!(allowed)),
        &format!("!({node} in {})", json!(control_planes)),
        REFUSAL,
    );
    apply_all(client, policy).await?;
    for name in control_planes {
        timeout(POLICY_LIMIT, until_refused(client, name)).await.context("the API server ignores the policy")?;
    }

    let elsewhere: String = allowed.iter().map(|namespace| format!(",metadata.namespace!={namespace}")).collect();
    for name in control_planes {
        let strays = ListParams::default().fields(&format!("spec.nodeName={name}{elsewhere}"));
        for pod in Api::<Pod>::all(client.clone()).list(&strays).await? {
            let (namespace, pod_name) = (pod.namespace().unwrap_or_default(), pod.name_any());
            let deleted = delete_exactly(&Api::namespaced(client.clone(), &namespace), &pod).await;
            deleted.with_context(|| format!("cannot take the pod {namespace}/{pod_name} off {name}"))?;
            tracing::warn!("took the pod {namespace}/{pod_name} off the control plane {name}");
        }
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
