//! Reads the newest value of each key from an etcd member's database, a bbolt file, while nothing writes to it.

use std::collections::{BTreeMap, btree_map};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use cairn_api as api;
use prost::Message;

const MAGIC_AND_VERSION: [u8; 8] = *b"\xed\xda\x0c\xed\x02\0\0\0";
const PAGE_HEADER: u64 = 16;
const ELEMENT: u64 = 16;
const BRANCH: u64 = 1;
const LEAF: u64 = 2;
/// The page number that begins a bucket's value, and a counter.
const BUCKET_HEADER: u64 = 16;
/// Its keys are revisions: 8 bytes, `_`, 8 more, and a `t` for a deletion.
const KEY_BUCKET: &[u8] = b"key";
const DELETION_LENGTH: usize = 18;
/// A walk may visit as many pages as the file has, so with tiny ones its time would grow with the square of the size.
const MIN_PAGE_BYTES: u64 = 512;
const MAX_DEPTH: usize = 32;
const MAX_READ: u64 = 16 << 20;

pub struct EtcdFile {
    pub revision: i64,
    file: File,
    meta: Meta,
    /// Only the keys are in memory.
    places: btree_map::IntoValues<Vec<u8>, Place>,
}

#[derive(Clone, Copy, PartialEq)]
struct Meta {
    transaction: u64,
    page_size: u64,
    root: u64,
}

#[derive(Clone, Copy)]
struct Place {
    offset: u64,
    length: u64,
}

/// The fields of etcd's stored value that a backup needs.
#[derive(Message)]
struct Version {
    #[prost(bytes, tag = 1)]
    key: Vec<u8>,
    #[prost(bytes, tag = 5)]
    value: Vec<u8>,
    #[prost(int64, tag = 6)]
    lease: i64,
}

impl EtcdFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let meta = Meta::read(&file)?;
        let mut tree = Tree { file: &file, meta, pages_left: file.metadata()?.len() / meta.page_size };
        let mut bucket = None;
        tree.walk(meta.offset(meta.root)?, 0, &mut |name, place| {
            bucket = bucket.or((name == KEY_BUCKET).then_some(place));
            Ok(())
        })?;
        let bucket = bucket.context("it has no keys")?;
        let top = match number(&read(&file, bucket.offset, 8)?) {
            // A small bucket has its one page in its value.
            0 => bucket.offset + BUCKET_HEADER,
            page => meta.offset(page)?,
        };
        let (mut newest, mut revision) = (BTreeMap::new(), 0);
        tree.walk(top, 0, &mut |stamp, place| {
            revision = i64::from_be_bytes(*stamp.first_chunk().context("a revision is too short")?);
            let Version { key, lease, .. } = Version::decode(read(&file, place.offset, place.length)?.as_slice())?;
            if stamp.len() == DELETION_LENGTH || lease != 0 {
                newest.remove(&key);
            } else {
                newest.insert(key, place);
            }
            Ok(())
        })?;
        Ok(Self { revision, file, meta, places: newest.into_values() })
    }

    /// About `bytes` of entries without a lease. Only the final `None` shows that all before it belong together.
    pub fn next_entries(&mut self, bytes: usize) -> Result<Option<Vec<api::StoredEntry>>> {
        let (mut entries, mut total) = (Vec::new(), 0);
        while total < bytes
            && let Some(Place { offset, length }) = self.places.next()
        {
            let Version { key, value, .. } = Version::decode(read(&self.file, offset, length)?.as_slice())?;
            total += key.len() + value.len();
            entries.push(api::StoredEntry { key, value });
        }
        // bbolt overwrites no page of its newest transaction.
        ensure!(Meta::read(&self.file)? == self.meta, "etcd wrote to it meanwhile; try again");
        Ok((!entries.is_empty()).then_some(entries))
    }
}

impl Meta {
    /// The newer of the two at the file's start.
    fn read(file: &File) -> Result<Self> {
        let at = |offset: u64| {
            let bytes = read(file, offset + PAGE_HEADER, 64)?;
            let sum = bytes[..56]
                .iter()
                .fold(0xcbf2_9ce4_8422_2325_u64, |sum, byte| (sum ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3));
            let page_size = number(&bytes[8..12]);
            ensure!(
                bytes[..8] == MAGIC_AND_VERSION && sum == number(&bytes[56..]) && page_size >= MIN_PAGE_BYTES,
                "it is not a database of a known version"
            );
            Ok(Self { transaction: number(&bytes[48..56]), page_size, root: number(&bytes[16..24]) })
        };
        // A power cut may have torn either. Without the first, the page size is that of x86-64.
        let Ok(first) = at(0) else { return at(4096) };
        Ok(at(first.page_size).ok().filter(|second| second.transaction > first.transaction).unwrap_or(first))
    }

    fn offset(&self, page: u64) -> Result<u64> {
        page.checked_mul(self.page_size).context("a page lies outside it")
    }
}

struct Tree<'a> {
    file: &'a File,
    meta: Meta,
    /// A tree that changes while it is read may lead in circles.
    pages_left: u64,
}

impl Tree<'_> {
    /// Visits each key under the page at `offset`, in order, with the place of its value.
    fn walk(&mut self, offset: u64, depth: usize, visit: &mut dyn FnMut(&[u8], Place) -> Result<()>) -> Result<()> {
        ensure!(depth < MAX_DEPTH && self.pages_left > 0, "its tree has no end");
        self.pages_left -= 1;
        let header = read(self.file, offset, PAGE_HEADER)?;
        for index in 0..number(&header[10..12]) {
            let at = offset + PAGE_HEADER + index * ELEMENT;
            let element = read(self.file, at, ELEMENT)?;
            match number(&header[8..10]) {
                BRANCH => self.walk(self.meta.offset(number(&element[8..]))?, depth + 1, visit)?,
                LEAF => {
                    let [skip, key, length] = [4, 8, 12].map(|field| number(&element[field..field + 4]));
                    visit(&read(self.file, at + skip, key)?, Place { offset: at + skip + key, length })?;
                }
                other => bail!("its tree has a page of kind {other}"),
            }
        }
        Ok(())
    }
}

fn read(file: &File, offset: u64, length: u64) -> Result<Vec<u8>> {
    ensure!(length <= MAX_READ, "a value has {length} bytes");
    let mut bytes = vec![0; length.try_into()?];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}

fn number(little_endian: &[u8]) -> u64 {
    little_endian.iter().rev().fold(0, |number, byte| number << 8 | u64::from(*byte))
}
