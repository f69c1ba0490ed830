//! Secrets are encrypted in etcd. An API server does that with a seed of its own, which the agent wraps for it.

mod provider;
pub mod secrets;
pub mod wrap;

use std::path::PathBuf;

use prost::Message;
use serde_json::{Value, json};

use super::Paths;
pub use provider::{listen, serve};

/// The messages of `proto/kubernetes/kms.proto`.
pub mod api {
    tonic::include_proto!("v2");
}
cairn_api::opaque_debug!(api::EncryptRequest, api::DecryptResponse);

/// Part of every stored Secret, so it can never change.
const PROVIDER: &str = "cairn";
const KEY_ID_PREFIX: &str = "epoch-";

/// In a folder that the API server's pod alone mounts, so it finds the new socket of a restarted agent.
pub fn socket(paths: &Paths) -> PathBuf {
    paths.kms().join("socket")
}

/// With no `identity` provider, a Secret that was put into etcd as plaintext is not read.
pub(super) fn configuration(paths: &Paths) -> Value {
    let endpoint = format!("unix://{}", socket(paths).display());
    json!({
        "apiVersion": "apiserver.config.k8s.io/v1",
        "kind": "EncryptionConfiguration",
        "resources": [{
            "resources": ["secrets"],
            "providers": [{ "kms": { "apiVersion": "v2", "name": PROVIDER, "endpoint": endpoint, "timeout": "15s" } }],
        }],
    })
}

/// The epoch of the key that a value in etcd is under, if it is one of ours.
pub fn stored_epoch(value: &[u8]) -> Option<u32> {
    let object = value.strip_prefix(format!("k8s:enc:kms:v2:{PROVIDER}:").as_bytes())?;
    epoch_of(&api::StoredObject::decode(object).ok()?.key_id)
}

fn key_id(epoch: u32) -> String {
    format!("{KEY_ID_PREFIX}{epoch}")
}

fn epoch_of(id: &str) -> Option<u32> {
    id.strip_prefix(KEY_ID_PREFIX)?.parse().ok().filter(|epoch| key_id(*epoch) == id)
}
