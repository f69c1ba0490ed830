//! The epoch of the key for Kubernetes' Secrets, and a look at them as etcd has them.

use std::sync::Arc;

use cairn_api as api;
use etcd_client::GetOptions;
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::Store;

/// Absent until the first rotation.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct KmsState {
    pub epoch: u32,
    pub rotation: Option<Rotation>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Rotation {
    /// Some API server may still write with an earlier key.
    Switching,
    /// A pass over all Secrets has got as far as `after`, and has `rewritten` some or none.
    Rewriting { after: String, rewritten: bool },
}

impl Store {
    /// Waits for the first copy. That was read through a quorum, so no restart brings back an earlier epoch.
    pub async fn kms_epoch(self: Arc<Self>) -> u32 {
        self.until(|view| view.revision > 0).await;
        self.view().kms.epoch
    }

    /// The first names under a prefix of Kubernetes' that come after `after`.
    pub async fn stored_names(&self, prefix: &str, after: &str, limit: i64) -> Result<Vec<String>, Status> {
        let end = [prefix.as_bytes(), &[0xff]].concat();
        let options = GetOptions::new().with_range(end).with_keys_only().with_limit(limit);
        let response = self.etcd.call(self.client.kv_client().get(format!("{prefix}{after}\0"), Some(options))).await?;
        let names = response.kvs().iter().filter_map(|kv| kv.key_str().ok()?.strip_prefix(prefix));
        Ok(names.map(Into::into).collect())
    }

    /// A value of Kubernetes', now or at a revision.
    pub async fn stored_value(&self, key: &str, revision: Option<i64>) -> Result<Option<Vec<u8>>, Status> {
        let mut client = self.client.kv_client().max_decoding_message_size(api::MAX_REPLY_BYTES);
        let options = revision.map(|revision| GetOptions::new().with_revision(revision));
        let response = self.etcd.call(client.get(key, options)).await?;
        Ok(response.kvs().first().map(|kv| kv.value().into()))
    }
}
