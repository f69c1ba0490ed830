//! The state disk's label, header and integrity superblock, and etcd's database on it.

use std::io::Read;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use cairn_api as api;
use cairn_host::state_disk::header::{self, Found};
use cairn_host::state_disk::{Superblock, VOLUME_OFFSET, capacity};
use cairn_model::{Digest, NodeConfig, PublicKey, Secret};
use cairn_registry::etcd_file::EtcdFile;
use cairn_trust::Header;
use flate2::read::GzDecoder;
use prost::Message;

use super::disks::MemoryFile;
use super::{Parser, Target, fitted, laid_out, le32};

const CONFIGURATION: &[u8] = include_bytes!("../../../tests/samples/node-v1/node.toml");
const DISK_START: &[u8] = include_bytes!("../../../tests/samples/node-v1/disk-start.gz");
const TICKET: &[u8] = include_bytes!("../../../tests/samples/node-v1/state/ticket.pb");

/// The label's magic, version, slot and length. The header's digest follows them.
const LABEL_BYTES: usize = 20;
const SLOTS: [u64; 2] = [1 << 20, 3 << 19];
const DISK_BYTES: u64 = 16 << 30;

pub const TARGET: Target = Target {
    name: "state_disk",
    parsers: &[
        Parser { run: label, seeds: labels, captures: &[] },
        Parser { run: unlock, seeds: || vec![sample_header()], captures: &[] },
        Parser { run: superblock, seeds: superblocks, captures: &[] },
        Parser { run: database, seeds: || vec![etcd_database(512)], captures: &[] },
    ],
};

/// The label up to its digest, and then what both slots hold.
fn label(input: &[u8]) -> bool {
    let Some((label, content)) = input.split_at_checked(LABEL_BYTES) else { return false };
    let disk = MemoryFile::new(&[label, Digest::of(content).0.as_slice()].concat());
    for slot in SLOTS {
        disk.file.write_all_at(content, slot).unwrap();
    }
    disk.file.set_len(VOLUME_OFFSET).unwrap();
    let found = header::read(&disk.path).unwrap();
    assert_ne!(found, Found::Blank);
    let Found::Header(header) = found else { return false };
    assert_eq!(header, content);
    true
}

fn labels() -> Vec<Vec<u8>> {
    vec![[b"CAIRNDSK".to_vec(), [1, 0, 6].map(le32).concat(), b"header".to_vec()].concat()]
}

/// As the sample's node, on whichever machine the deed names.
fn unlock(input: &[u8]) -> bool {
    static OWNER: LazyLock<PublicKey> = LazyLock::new(|| NodeConfig::parse(CONFIGURATION).unwrap().owner_key);
    static KEY: LazyLock<Secret> =
        LazyLock::new(|| api::required("disk_key", api::Ticket::decode(TICKET).unwrap().disk_key).unwrap());
    let deed = api::DiskHeader::decode(input).ok().and_then(|header| header.deed);
    let Some(Ok(machine)) = deed.map(|deed| deed.machine.parse()) else { return false };
    Header::parse(input, *OWNER, machine).is_ok_and(|header| header.opens_with(&KEY))
}

fn sample_header() -> Vec<u8> {
    let mut start = Vec::new();
    GzDecoder::new(DISK_START).read_to_end(&mut start).unwrap();
    let Found::Header(header) = header::read(&MemoryFile::new(&start).path).unwrap() else { panic!("no header") };
    header
}

/// The disk's size, and then the superblock.
fn superblock(input: &[u8]) -> bool {
    let Some((size, superblock)) = input.split_first_chunk::<8>() else { return false };
    capacity(u64::from_le_bytes(*size)).and_then(|sectors| Superblock(fitted(superblock)).check(sectors)).is_ok()
}

fn superblocks() -> Vec<Vec<u8>> {
    let superblock = Superblock::of_size(capacity(DISK_BYTES).unwrap());
    vec![[DISK_BYTES.to_le_bytes().as_slice(), &superblock.0[..64]].concat()]
}

/// With the checksum of its first page mended.
pub fn database(input: &[u8]) -> bool {
    let mut bytes = input.to_vec();
    let Some(meta) = bytes.get_mut(16..80) else { return false };
    let fnv = |sum: u64, byte: &u8| (sum ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    let sum = meta[..56].iter().fold(0xcbf2_9ce4_8422_2325, fnv);
    meta[56..].copy_from_slice(&sum.to_le_bytes());
    let file = MemoryFile::new(&bytes);
    EtcdFile::open(&file.path).and_then(|mut it| it.next_entries(usize::MAX)).is_ok_and(|entries| entries.is_some())
}

/// A page of metadata, the root, and the key bucket's branch and leaf, 512 bytes apart.
pub fn etcd_database(page_size: usize) -> Vec<u8> {
    let page = |index: usize| [le32(index * 512 / page_size), [0; 4]].concat();
    let leaf = |key: &[u8], value: &[u8]| {
        let element = [0, 16, key.len(), value.len()].map(le32).concat();
        laid_out(512, &[(8, &[2, 0, 1]), (16, &element), (32, &[key, value].concat())])
    };
    [
        laid_out(512, &[(16, b"\xed\xda\x0c\xed\x02"), (24, &le32(page_size)), (32, &page(1))]),
        leaf(b"key", &[page(2), vec![0; 8]].concat()),
        laid_out(512, &[(8, &[1, 0, 1]), (24, &page(3))]),
        leaf(&laid_out(17, &[(7, b"\x01_")]), b"\x0a\x01k\x2a\x01v"),
    ]
    .concat()
}
