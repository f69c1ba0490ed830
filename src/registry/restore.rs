//! Fills a new etcd from a backup, before anything else uses it.

use std::net::Ipv4Addr;

use cairn_api as api;
use cairn_model::{AttestationStatus, Digest, Phase, Record, Secret};
use etcd_client::{DeleteOptions, KvClient, Txn, TxnOp};
use tonic::Status;

use super::Writes;
use super::etcd::Etcd;
use super::view::HEAD;

pub struct Import {
    etcd: Etcd,
    client: KvClient,
}

impl Import {
    pub async fn new(etcd: Etcd) -> Result<Self, Status> {
        Ok(Self { client: etcd.client(Ipv4Addr::LOCALHOST).await?.kv_client(), etcd })
    }

    pub async fn check_ready(&self) -> Result<(), Status> {
        self.etcd.call(self.client.clone().get(HEAD, None)).await.map(drop)
    }

    /// Deletes what an earlier try has left.
    pub async fn clear(&mut self) -> Result<(), Status> {
        self.etcd.call(self.client.delete("", Some(DeleteOptions::new().with_all_keys()))).await.map(drop)
    }

    /// After the backup's data, which is from before any later revocation.
    pub async fn revoke_owner_kubeconfigs(&mut self) -> Result<(), Status> {
        let mut writes = Writes::default();
        writes.put_owner_series(Digest::of(Secret::random().expose()));
        let operations: Vec<_> = writes.into_operations().collect();
        self.etcd.call(self.client.txn(Txn::new().and_then(operations))).await.map(drop)
    }

    pub async fn write(&mut self, records: &[Record], entries: Vec<api::StoredEntry>) -> Result<(), Status> {
        if records.len() + entries.len() > Writes::BATCH {
            return Err(Status::invalid_argument(format!("a part has at most {} records and entries", Writes::BATCH)));
        }
        let mut writes = Writes::default();
        records.iter().for_each(|record| writes.put(record));
        let entries = entries.into_iter().map(|entry| TxnOp::put(entry.key, entry.value, None));
        let operations: Vec<_> = writes.into_operations().chain(entries).collect();
        self.etcd.call(self.client.txn(Txn::new().and_then(operations))).await.map(drop)
    }
}

/// A backup's record as the restored registry has it, beside the new control plane's own.
pub fn returning(mut record: Record, founder: &Record) -> Result<Record, Status> {
    if !record.outlives_restore() || record.name == founder.name || record.addresses.mesh == founder.addresses.mesh {
        return Err(Status::invalid_argument(format!("{} cannot return beside {}", record.name, founder.name)));
    }
    if let Some(node) = &mut record.node {
        (record.phase, record.healthy, node.boot) = (Phase::Restored, false, None);
        // Its evidence has not met the workspace's policy yet.
        if node.standing == AttestationStatus::Good {
            node.standing = AttestationStatus::Overdue;
        }
    }
    Ok(record)
}
