//! What every cluster starts with, and how the YAML files in this folder are applied.
//!
//! A whole value `$name` in a file stands for one that the agent gives. It is set on the parsed object, so no text of a
//! user's is ever read as YAML. A list given for an item of a list is spliced in, and a key that is given null goes.

use std::path::Path;

use anyhow::{Context, Result};
use cairn_model::{ClusterSpec, ports};
use kube::Client;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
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

pub async fn apply(client: &Client, spec: &ClusterSpec) -> Result<()> {
    let values = json!({
        "apiPort": ports::API_BALANCER.to_string(),
        "podRangeFlag": format!("--cluster-cidr={}", spec.ranges.pods),
        "dnsAddress": spec.ranges.dns(),
        "upstreamFolder": Paths::under(Path::new("/")).upstream_dns(),
    });
    for manifest in [
        manifest!("access.yaml"),
        manifest!("storage-class.yaml"),
        manifest!("kubelet-policies.yaml"),
        manifest!("kube-proxy.yaml"),
        manifest!("coredns.yaml"),
        // Last, since no node gets a join bundle before this resource exists.
        manifest!("joining-node.yaml"),
    ] {
        apply_manifest(client, manifest, &values).await?;
    }
    Ok(())
}

pub(super) async fn apply_manifest(client: &Client, manifest: &str, values: &Value) -> Result<()> {
    let objects: Vec<DynamicObject> = serde_json::from_value(filled(serde_json::from_str(manifest)?, values)?)?;
    for object in objects {
        let kind = GroupVersionKind::try_from(object.types.as_ref().context("a manifest has no kind")?)?;
        let resource = ApiResource::from_gvk(&kind);
        let api = match &object.metadata.namespace {
            Some(namespace) => Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource),
            None => Api::all_with(client.clone(), &resource),
        };
        let name = object.metadata.name.as_deref().unwrap_or_default();
        api.patch(name, &PatchParams::apply("cairn").force().validation_strict(), &Patch::Apply(&object))
            .await
            .with_context(|| format!("cannot apply the {} {name}", kind.kind))?;
    }
    Ok(())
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
