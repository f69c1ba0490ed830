//! `JoiningNode`: a node that was admitted and has not registered with Kubernetes yet.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_model::{Digest, NodeName};
use futures::StreamExt;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::core::PartialObjectMeta;
use kube::runtime::controller::{Action, Controller};
use kube::runtime::reflector::ObjectRef;
use kube::runtime::watcher;
use kube::{Client, ResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::json;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::{Fence, nodes};

/// On a Node: the reference of its Kubernetes components.
pub const COMPONENTS_ANNOTATION: &str = "cairn.io/kubernetes-components";

const KIND: &str = "JoiningNode";
/// Node events wake the controller; this is in case one is missed.
const RECHECK: Duration = Duration::from_secs(30);
/// After a conflict or any other error.
const RETRY: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Spec {
    name: String,
    components_reference: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    deadline: Option<String>,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Failed(anyhow::Error);

/// Creates or replaces the resource for a node. The deadline is in Unix seconds.
pub async fn create(client: &Client, name: &NodeName, components: Digest, deadline: Option<i64>) -> Result<()> {
    let format = |seconds| anyhow::Ok(OffsetDateTime::from_unix_timestamp(seconds)?.format(&Rfc3339)?);
    let spec = Spec {
        name: name.to_string(),
        components_reference: components.to_string(),
        deadline: deadline.map(format).transpose()?,
    };
    let object = DynamicObject::new(name.as_str(), &resource()).data(json!({ "spec": spec }));
    api(client)
        .patch(name.as_str(), &PatchParams::apply("cairn").force(), &Patch::Apply(&object))
        .await
        .with_context(|| format!("cannot create the {KIND} {name}"))?;
    Ok(())
}

/// Runs the controller until it is dropped.
pub async fn control(client: Client, fence: Fence) {
    let controller = Controller::new_with(api(&client), watcher::Config::default(), resource());
    let store = controller.store();
    let waiting_for = move |node: PartialObjectMeta<Node>| {
        let mut waiting = store.state();
        waiting.retain(|joining| joining.data["spec"]["name"].as_str() == node.metadata.name.as_deref());
        waiting.into_iter().map(|joining| ObjectRef::from_obj_with(&*joining, resource()))
    };
    controller
        .watches(Api::all(client.clone()), watcher::Config::default(), waiting_for)
        .run(
            |joining, context| async move { reconcile(&joining, &context.0, &context.1).await.map_err(Failed) },
            |joining, error, _| {
                tracing::warn!("{KIND} {}: {error}", joining.name_any());
                Action::requeue(RETRY)
            },
            Arc::new((client, fence)),
        )
        .for_each(|_| async {})
        .await;
}

async fn reconcile(joining: &DynamicObject, client: &Client, fence: &Fence) -> Result<Action> {
    let spec = Spec::deserialize(&joining.data["spec"])?;
    let nodes = Api::<Node>::all(client.clone());
    if let Some(node) = nodes.get_metadata_opt(&spec.name).await? {
        let patch = json!({ "metadata": {
            "resourceVersion": node.resource_version(),
            "annotations": { COMPONENTS_ANNOTATION: spec.components_reference },
        } });
        fence().await?;
        nodes.patch_metadata(&spec.name, &PatchParams::default(), &Patch::Merge(patch)).await?;
    } else {
        let deadline = spec.deadline.map(|text| OffsetDateTime::parse(&text, &Rfc3339)).transpose()?;
        let left = deadline.map_or(Ok(RECHECK), |deadline| Duration::try_from(deadline - OffsetDateTime::now_utc()));
        if let Ok(left) = left {
            return Ok(Action::requeue(left.min(RECHECK)));
        }
    }
    fence().await?;
    nodes::delete_exactly(&api(client), joining).await?;
    Ok(Action::await_change())
}

fn api(client: &Client) -> Api<DynamicObject> {
    Api::all_with(client.clone(), &resource())
}

fn resource() -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("cairn.io", "v1", KIND))
}
