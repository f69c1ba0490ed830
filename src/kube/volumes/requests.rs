//! What the provisioner asks of the API server.

use anyhow::{Result, ensure};
use cairn_model::{Digest, Record};
use http::Method;
use kube::Client;
use serde_json::{Value, json};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::{
    Claim, DATA, FINALIZER, HOSTNAME, Job, MIB, MOUNTS, NODE_ID, PROVISIONED_BY, PROVISIONER, SELECTED_NODE, UNMADE,
    Volume,
};
use crate::objects::{Fence, change, get};

const VOLUMES: &str = "/api/v1/persistentvolumes";

pub struct Requests<'a> {
    pub client: &'a Client,
    pub fence: &'a Fence,
}

impl Requests<'_> {
    pub async fn has_volume(&self, claim: &Claim) -> Result<bool> {
        Ok(!get(self.client, &format!("{VOLUMES}/{}", claim.volume_name())).await?.is_null())
    }

    /// It comes before the data, so that no crash leaves data that nothing names. Returns what is then to be made.
    pub async fn create_volume(&self, claim: &Claim, node: &Record, bytes: u64) -> Result<Option<Volume>> {
        let (name, class_name) = (claim.volume_name(), claim.spec["storageClassName"].as_str().unwrap_or_default());
        let class = get(self.client, &format!("/apis/storage.k8s.io/v1/storageclasses/{class_name}")).await?;
        ensure!(class["provisioner"] == PROVISIONER, "{PROVISIONER} has no StorageClass {class_name:?}");
        let on_node = json!({ "key": HOSTNAME, "operator": "In", "values": [node.name] });
        let volume = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {
                "name": name,
                "annotations": { PROVISIONED_BY: PROVISIONER, NODE_ID: node.id.to_string(), UNMADE: "true" },
                "finalizers": [FINALIZER],
            },
            "spec": {
                "accessModes": claim.spec["accessModes"],
                "capacity": { "storage": format!("{}Mi", bytes / MIB) },
                "claimRef": reference(claim),
                "local": { "path": format!("/{MOUNTS}/{name}/{DATA}") },
                "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [on_node] }] } },
                "persistentVolumeReclaimPolicy": class["reclaimPolicy"],
                "storageClassName": class_name,
            },
        });
        let created = change(self.client, self.fence, Method::POST, VOLUMES, volume).await?;
        Ok(match created.as_ref().and_then(Job::of_volume) {
            Some(Job::Make(volume)) => Some(volume),
            _ => None,
        })
    }

    pub async fn mark_made(&self, volume: &Volume) -> Result<()> {
        let patch = json!({ "metadata": { "uid": volume.uid, "annotations": { UNMADE: null } } });
        self.write(Method::PATCH, format!("{VOLUMES}/{}", volume.name), patch).await
    }

    pub async fn delete(&self, volume: &Volume) -> Result<()> {
        let options = json!({ "preconditions": { "uid": volume.uid, "resourceVersion": volume.version } });
        self.write(Method::DELETE, format!("{VOLUMES}/{}", volume.name), options).await
    }

    pub async fn let_go(&self, volume: &Volume) -> Result<()> {
        let patch = json!({ "metadata": { "resourceVersion": volume.version, "finalizers": volume.other_finalizers } });
        self.write(Method::PATCH, format!("{VOLUMES}/{}", volume.name), patch).await
    }

    pub async fn reschedule(&self, claim: &Claim) -> Result<()> {
        let patch = json!({ "metadata": { "resourceVersion": claim.version, "annotations": { SELECTED_NODE: null } } });
        let path = format!("/api/v1/namespaces/{}/persistentvolumeclaims/{}", claim.namespace, claim.name);
        self.write(Method::PATCH, path, patch).await
    }

    /// The event is named for its text, so a repeat stores nothing.
    pub async fn warn(&self, claim: &Claim, message: &str) -> Result<()> {
        let now = OffsetDateTime::now_utc().format(&Rfc3339)?;
        let event = json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": { "name": format!("{}.{:.16}", claim.uid, Digest::of(message).to_string()) },
            "involvedObject": reference(claim),
            "type": "Warning",
            "reason": "ProvisioningFailed",
            "message": message,
            "source": { "component": PROVISIONER },
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
        });
        self.write(Method::POST, format!("/api/v1/namespaces/{}/events", claim.namespace), event).await
    }

    async fn write(&self, method: Method, path: String, body: Value) -> Result<()> {
        change(self.client, self.fence, method, &path, body).await.map(drop)
    }
}

fn reference(Claim { namespace, name, uid, .. }: &Claim) -> Value {
    json!({ "apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": namespace, "name": name, "uid": uid })
}
