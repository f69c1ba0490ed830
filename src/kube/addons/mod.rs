//! What every cluster starts with, and how the YAML files in this folder are applied.
//!
//! A whole value `$name` in a file stands for one that the agent gives. It is set on the parsed object, so no text of a
//! user's is ever read as YAML. A list given for an item of a list is spliced in, and a key that is given null goes.

use std::path::Path;

use anyhow::{Context, Result};
use cairn_model::{ClusterSpec, ports};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Client, ResourceExt};
use serde_json::{Value, json};

use super::Paths;

pub(super) const NAMESPACE: &str = "kube-system";

/// The objects in a file of this folder, as the JSON that `build.rs` made of them.
macro_rules! manifest {
    ($file:literal) => {
        include_str!(concat!(env!("OUT_DIR"), "/", $file, ".json"))
    };
}
pub(super) use manifest;

/// The owner's from the start. An upgrade leaves them alone, lest it grant a role again or move the default class.
const INITIAL: [&str; 2] = [manifest!("access.yaml"), manifest!("storage-class.yaml")];
/// What goes with the image's programs, and what the owner may still change or delete.
const ADJUSTABLE: [&str; 2] = [manifest!("kube-proxy.yaml"), manifest!("coredns.yaml")];
/// What the cluster's safety rests on. No node gets a join bundle before the last one's resource exists.
const REQUIRED: [&str; 2] = [manifest!("kubelet-policies.yaml"), manifest!("joining-node.yaml")];

pub async fn apply(client: &Client, spec: &ClusterSpec) -> Result<()> {
    for manifest in [INITIAL, ADJUSTABLE, REQUIRED].concat() {
        apply_manifest(client, manifest, &values(spec)).await?;
    }
    Ok(())
}

/// Brings the add-ons to this agent's form. Returns the objects that it left alone, to keep what the owner did.
pub async fn renew(client: &Client, spec: &ClusterSpec) -> Result<Vec<String>> {
    let mut kept = Vec::new();
    for manifest in ADJUSTABLE {
        for object in Object::all(client, manifest, &values(spec))? {
            if !object.renew().await.with_context(|| format!("cannot apply {}", object.title))? {
                kept.push(object.title);
            }
        }
    }
    for manifest in REQUIRED {
        apply_manifest(client, manifest, &values(spec)).await?;
    }
    Ok(kept)
}

/// Each control plane applies this as it starts: its certificate may be newer than the cluster, as after a restore.
pub async fn open_kubelets(client: &Client) -> Result<()> {
    apply_manifest(client, manifest!("kubelet-access.yaml"), &Value::Null).await
}

fn values(spec: &ClusterSpec) -> Value {
    json!({
        "apiPort": ports::API_BALANCER.to_string(),
        "podRangeFlag": format!("--cluster-cidr={}", spec.ranges.pods),
        "dnsAddress": spec.ranges.dns(),
        "upstreamFolder": Paths::under(Path::new("/")).upstream_dns(),
    })
}

pub(super) async fn apply_manifest(client: &Client, manifest: &str, values: &Value) -> Result<()> {
    for object in Object::all(client, manifest, values)? {
        object.apply(true).await.with_context(|| format!("cannot apply {}", object.title))?;
    }
    Ok(())
}

struct Object {
    api: Api<DynamicObject>,
    content: DynamicObject,
    /// Such as "the ConfigMap coredns".
    title: String,
}

impl Object {
    fn all(client: &Client, manifest: &str, values: &Value) -> Result<Vec<Self>> {
        let objects: Vec<DynamicObject> = serde_json::from_value(filled(serde_json::from_str(manifest)?, values)?)?;
        objects.into_iter().map(|content| Self::new(client.clone(), content)).collect()
    }

    fn new(client: Client, content: DynamicObject) -> Result<Self> {
        let kind = GroupVersionKind::try_from(content.types.as_ref().context("a manifest has no kind")?)?;
        let resource = ApiResource::from_gvk(&kind);
        let api = match &content.metadata.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        };
        Ok(Self { api, title: format!("the {} {}", kind.kind, content.name_any()), content })
    }

    /// Without `force`, the API server answers Conflict where that would undo someone else's change.
    async fn apply(&self, force: bool) -> kube::Result<()> {
        let parameters = PatchParams { force, ..PatchParams::apply("cairn").validation_strict() };
        self.api.patch(&self.content.name_any(), &parameters, &Patch::Apply(&self.content)).await.map(drop)
    }

    /// False if someone else has deleted it, or changed a field that it sets.
    async fn renew(&self) -> kube::Result<bool> {
        if self.api.get_metadata_opt(&self.content.name_any()).await?.is_none() {
            return Ok(false);
        }
        match self.apply(false).await {
            Err(kube::Error::Api(status)) if status.is_conflict() => Ok(false),
            applied => applied.map(|()| true),
        }
    }
}

fn filled(mut node: Value, values: &Value) -> Result<Value> {
    if let Some(name) = node.as_str().and_then(|text| text.strip_prefix('$')) {
        return values.get(name).cloned().with_context(|| format!("a manifest gets no value for ${name}"));
    }
    if let Value::Array(items) = &mut node {
        for item in std::mem::take(items) {
            match filled(item, values)? {
                Value::Array(several) => items.extend(several),
                one => items.push(one),
            }
        }
    }
    if let Value::Object(fields) = &mut node {
        for value in fields.values_mut() {
            *value = filled(value.take(), values)?;
        }
        fields.retain(|_, value| !value.is_null());
    }
    Ok(node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_given_value_stays_as_it_is() {
        let values = json!({ "text": "$list", "list": ["no", "a: b"], "absent": null });
        let object = json!({ "a": "$text", "b": ["--x=$text", "$list"], "c": "$absent" });
        assert_eq!(filled(object, &values).unwrap(), json!({ "a": "$list", "b": ["--x=$text", "no", "a: b"] }));
        assert!(filled(json!(["$misspelt"]), &values).is_err());
    }
}
