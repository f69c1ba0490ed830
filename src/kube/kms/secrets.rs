//! The writes to Secrets that a rotation takes. The agent asks for no Secret's data.

use anyhow::{Context, Result};
use cairn_model::NodeId;
use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, DeleteParams, ObjectMeta, Patch, PatchParams, PostParams};
use kube::{Client, ResourceExt};
use serde_json::json;

use crate::addons::NAMESPACE;
use crate::objects::found;

/// Where API servers keep Secrets in etcd, by namespace and name.
pub const PREFIX: &str = "/registry/secrets/";

/// Writes an empty Secret and deletes it again. Returns the key and the revision at which etcd still has it.
pub async fn probe(client: &Client, node: NodeId) -> Result<(String, i64)> {
    let (secrets, name) = (Api::<Secret>::namespaced(client.clone(), NAMESPACE), format!("cairn-probe-{node}"));
    // A probe that was cut short leaves one behind.
    secrets.delete_opt(&name, &DeleteParams::default()).await?;
    let empty =
        Secret { metadata: ObjectMeta { name: Some(name.clone()), ..Default::default() }, ..Default::default() };
    let created = secrets.create(&PostParams::default(), &empty).await?;
    secrets.delete_opt(&name, &DeleteParams::default()).await?;
    let revision = created.resource_version().context("the API server gave no version")?.parse()?;
    Ok((format!("{PREFIX}{NAMESPACE}/{name}"), revision))
}

/// Changes nothing, which an API server takes as the occasion to store a Secret under its current key.
pub async fn rewrite(client: &Client, namespace_and_name: &str) -> Result<()> {
    let (namespace, name) = namespace_and_name.split_once('/').context("it is in no namespace")?;
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    found(secrets.patch_metadata(name, &PatchParams::default(), &Patch::Merge(json!({}))).await)?;
    Ok(())
}
