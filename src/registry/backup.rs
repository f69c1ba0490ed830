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
use super::view::{ATTEMPTS, HEAD, LEADER, NODES, OPERATORS, POLICY, RESTART, SPEC, TRIAL};

/// Only a part with a single entry is larger.
const PART_BYTES: usize = 512 << 10;
/// Where API servers note how far they have compacted. A restored etcd counts its revisions anew.
const COMPACTION_MARK: &str = "compact_rev_key";
/// The most that one reply holds.
const PAGE_BYTES: i64 = 12 << 20;
/// etcd takes no larger request, and so has no larger value.
const MAX_VALUE_BYTES: i64 = 1536 << 10;
const PAGE_KEYS: i64 = PAGE_BYTES / MAX_VALUE_BYTES;
/// Counting so many costs etcd about as much as the request itself.
const RANGE_KEYS: i64 = 1000;
/// As the end of a range, etcd reads this as "no end".
const NO_END: [u8; 1] = [0];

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
        // A restore ends every operator's credential, so it cannot undo a revocation.
        if is_passing || entry.key.starts_with(ATTEMPTS.as_bytes()) || entry.key == OPERATORS.as_bytes() {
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
            let range = GetOptions::new().with_range(cursor.end().unwrap_or(NO_END.into())).with_limit(PAGE_KEYS);
            let options = range.with_serializable().with_revision(revision);
            let page = etcd.call(client.get(cursor.from.clone(), Some(options))).await?;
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

/// A walk over all of etcd's keys, in requests that are each small for etcd.
///
/// etcd limits a reply by its keys and never by its bytes. For each reply it also counts every key in the range that
/// was asked for. So a page has few keys, and the range is narrowed by a prefix while it has many.
struct Cursor {
    /// All keys before this one have been read.
    from: Vec<u8>,
    /// The range holds the keys that share so many bytes with `from`.
    prefix_length: usize,
}

impl Cursor {
    fn start() -> Self {
        Self { from: vec![0], prefix_length: 0 }
    }

    /// Moves past a page that ends with the key `last`, of the `count` that its range had. `None` ends the walk.
    fn after(self, last: Option<&[u8]>, count: i64) -> Option<Self> {
        match last {
            Some(last) if count > PAGE_KEYS => {
                let prefix_length = self.prefix_length + usize::from(count > RANGE_KEYS);
                Some(Self { from: [last, &[0]].concat(), prefix_length: prefix_length.min(last.len()) })
            }
            _ => {
                let from = self.end()?;
                Some(Self { prefix_length: from.len() - 1, from })
            }
        }
    }

    /// The first key after all that have the prefix, if there can be one.
    fn end(&self) -> Option<Vec<u8>> {
        let mut end: Vec<u8> = self.from.iter().copied().take(self.prefix_length).collect();
        loop {
            if let Some(next) = end.pop()?.checked_add(1) {
                end.push(next);
                return Some(end);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use cairn_model::Digest;

    use super::*;

    /// The keys in the order in which they were read, and how many etcd counted on the way.
    fn walk(keys: &[Vec<u8>]) -> (Vec<Vec<u8>>, usize) {
        let place = |bound: &[u8]| keys.partition_point(|key| key.as_slice() < bound);
        let (mut read, mut counted, mut next) = (Vec::new(), 0, Some(Cursor::start()));
        while let Some(cursor) = next {
            let range = &keys[place(&cursor.from)..cursor.end().map_or(keys.len(), |end| place(&end))];
            let page = &range[..range.len().min(PAGE_KEYS as usize)];
            read.extend_from_slice(page);
            counted += range.len();
            next = cursor.after(page.last().map(Vec::as_slice), range.len() as i64);
        }
        (read, counted)
    }

    #[test]
    fn every_key_is_read_once_whatever_its_bytes() {
        let mut keys = BTreeSet::from([Vec::new()]);
        for _ in 0..7 {
            let longer = |key: &Vec<u8>| [0, 1, 0xfe, 0xff].map(|byte| [key.as_slice(), &[byte]].concat());
            keys.extend(keys.iter().flat_map(longer).collect::<Vec<_>>());
        }
        let keys: Vec<_> = keys.into_iter().skip(1).collect();
        assert!(walk(&keys).0 == keys);
    }

    /// With no end to its ranges, etcd would count 6,250 keys for each of these.
    #[test]
    fn etcds_work_does_not_grow_with_the_square_of_the_keys() {
        let name = |number: u32| Digest::of(number.to_be_bytes());
        let key = |number| format!("/registry/secrets/team-{}/release-{:.10}", number % 3, name(number)).into_bytes();
        let keys = Vec::from_iter((0..100_000).map(key).collect::<BTreeSet<_>>());
        let (read, counted) = walk(&keys);
        assert!(read == keys && counted < 200 * keys.len(), "{counted}");
    }
}
