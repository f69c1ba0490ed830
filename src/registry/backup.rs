//! A copy of one etcd member's keys, as they were at one revision.

use std::path::PathBuf;

use cairn_api as api;
use cairn_model::Record;
use etcd_client::{GetOptions, KvClient};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::Status;

use super::Writes;
use super::etcd::Etcd;
use super::etcd_file::EtcdFile;
use super::pages::Cursor;
use super::view::{ATTEMPTS, HEAD, LEADER, NODES, OPERATORS, POLICY, RESTART, SPEC, TRIAL};

/// Only a part with a single entry is larger.
const PART_BYTES: usize = 512 << 10;
/// Where API servers note how far they have compacted. A restored etcd counts its revisions anew.
const COMPACTION_MARK: &str = "compact_rev_key";

pub struct Snapshot {
    pub revision: i64,
    pub quorum: bool,
    entries: BoxStream<'static, Result<api::StoredEntry, Status>>,
}

impl Snapshot {
    /// Reads through a quorum if there is one, else from this member alone, else from its `file`.
    pub async fn take(etcd: Etcd, file: PathBuf) -> Result<Self, Status> {
        let client = etcd.client(std::net::Ipv4Addr::LOCALHOST).await?.kv_client();
        let mut client = client.max_decoding_message_size(api::MAX_REPLY_BYTES);
        for (quorum, options) in [(true, None), (false, Some(GetOptions::new().with_serializable()))] {
            if let Ok(response) = etcd.call(client.get(HEAD, options)).await {
                let revision = response.header().map_or(0, |header| header.revision());
                return Ok(Self { revision, quorum, entries: pages(etcd, client, revision) });
            }
        }
        // etcd serves no client until it has had a quorum since its start.
        tracing::info!("etcd does not answer, so the backup reads its file");
        let file = on_file(move || EtcdFile::open(&file)).await?;
        let revision = file.revision;
        let batches = stream::try_unfold(file, async |mut file| {
            on_file(move || Ok(file.next_entries(PART_BYTES)?.map(|entries| (entries, file)))).await
        });
        Ok(Self { revision, quorum: false, entries: flatten(batches) })
    }

    /// All parts after the header.
    pub fn into_parts(self) -> BoxStream<'static, Result<api::BackupPart, Status>> {
        let start = Some((self.entries, Packer::default()));
        let parts = stream::try_unfold(start, async |state| {
            let Some((mut entries, mut packer)) = state else { return Ok(None) };
            while let Some(entry) = entries.try_next().await? {
                if let Some(full) = packer.add(entry)? {
                    return Ok(Some((full, Some((entries, packer)))));
                }
            }
            // Such as a learner that has not caught up, or a restore that is under way.
            if !packer.has_control_plane {
                return Err(Status::unavailable("this control plane's etcd holds no cluster yet"));
            }
            Ok(Some((api::BackupPart { last: true, ..packer.part }, None)))
        });
        parts.boxed()
    }
}

#[derive(Default)]
struct Packer {
    part: api::BackupPart,
    bytes: usize,
    has_control_plane: bool,
}

impl Packer {
    /// Returns the part so far, if the entry does not fit in it.
    fn add(&mut self, entry: api::StoredEntry) -> Result<Option<api::BackupPart>, Status> {
        // A restore takes its policy and specification from the workspace. The header has the one that held.
        let is_passing =
            [HEAD, LEADER, POLICY, SPEC, TRIAL, RESTART, COMPACTION_MARK].iter().any(|key| key.as_bytes() == entry.key);
        if is_passing || entry.key.starts_with(ATTEMPTS.as_bytes()) {
            return Ok(None);
        }
        // A restore ends every operator's credential, so it cannot undo a revocation.
        if entry.key == OPERATORS.as_bytes() {
            return Ok(None);
        }
        let (bytes, count) = (entry.key.len() + entry.value.len(), self.part.records.len() + self.part.entries.len());
        let full = (count == Writes::BATCH || (count > 0 && self.bytes + bytes > PART_BYTES)).then(|| {
            self.bytes = 0;
            std::mem::take(&mut self.part)
        });
        self.bytes += bytes;
        if entry.key.starts_with(NODES.as_bytes()) {
            let record: Record = serde_json::from_slice(&entry.value).map_err(|error| {
                let key = String::from_utf8_lossy(&entry.key);
                Status::failed_precondition(format!("cannot read {key} in etcd: {error}; repair or delete that key"))
            })?;
            self.has_control_plane |= record.is_control_plane();
            self.part.records.push((&record).into());
        } else {
            self.part.entries.push(entry);
        }
        Ok(full)
    }
}

/// Keys under a lease are left out, since they would never expire.
fn pages(etcd: Etcd, client: KvClient, revision: i64) -> BoxStream<'static, Result<api::StoredEntry, Status>> {
    flatten(stream::try_unfold(Some(Cursor::start()), move |cursor: Option<Cursor>| {
        let (etcd, mut client) = (etcd.clone(), client.clone());
        async move {
            let Some(cursor) = cursor else { return Ok(None) };
            let (from, options) = cursor.request();
            let page = etcd.call(client.get(from, Some(options.with_serializable().with_revision(revision)))).await?;
            let next = cursor.after(page.kvs().last().map(|last| last.key()), page.count());
            let lasting = page.kvs().iter().filter(|kv| kv.lease() == 0);
            let entries = lasting.map(|kv| api::StoredEntry { key: kv.key().into(), value: kv.value().into() });
            Ok(Some((entries.collect(), next)))
        }
    }))
}

fn flatten(
    batches: impl futures::Stream<Item = Result<Vec<api::StoredEntry>, Status>> + Send + 'static,
) -> BoxStream<'static, Result<api::StoredEntry, Status>> {
    batches.map_ok(|entries| stream::iter(entries).map(Ok::<_, Status>)).try_flatten().boxed()
}

async fn on_file<T: Send + 'static>(work: impl FnOnce() -> anyhow::Result<T> + Send + 'static) -> Result<T, Status> {
    let outcome = tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(error.into()));
    outcome.map_err(|error| Status::unavailable(format!("etcd does not answer, and its file was not read: {error:#}")))
}
