//! A disk image's partition table, read with bounds.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use cairn_model::Invalid;
use gpt::disk::LogicalBlockSize::{Lb512, Lb4096};
use gpt::header::Header;
use gpt::partition::Partition;

/// Partitioning tools write 128 entries of 128 bytes. The gpt crate panics on any other size.
pub(super) const ENTRY_BYTES: usize = 128;
const MAX_ENTRIES: u32 = 1024;
const HEADER_BYTES: usize = 92;
/// An entry begins with its type, which is zero if it is unused.
const UNUSED: [u8; 16] = [0; 16];

pub struct Table {
    pub partitions: BTreeMap<u32, Partition>,
    pub header: Header,
    pub block_bytes: u64,
}

impl Table {
    pub fn read(disk: &mut File) -> Result<Self, Invalid> {
        let with_header = |size| Some((size, gpt::header::read_header_from_arbitrary_device(disk, size).ok()?));
        let found = [Lb512, Lb4096].into_iter().find_map(with_header);
        let (block, header) =
            found.ok_or_else(|| Invalid("this is neither a raw disk image with a GPT nor a UKI".into()))?;
        if header.part_size as usize != ENTRY_BYTES || header.num_parts > MAX_ENTRIES {
            return Err(damaged(format!("it claims {} entries of {} bytes", header.num_parts, header.part_size)));
        }
        let partitions = gpt::partition::file_read_partitions(disk, &header, block).map_err(damaged)?;
        Ok(Self { partitions, header, block_bytes: block.into() })
    }

    /// Where a partition claims to lie on the disk.
    pub fn bytes(&self, partition: &Partition) -> Result<Range<u64>, Invalid> {
        let offset = |blocks: u64| blocks.checked_mul(self.block_bytes);
        let range = offset(partition.first_lba).zip(partition.last_lba.checked_add(1).and_then(offset));
        range.map(|(start, end)| start..end).ok_or_else(|| damaged("a partition lies outside the disk"))
    }

    /// What firmware measures of the table: its first header, and the count and the bytes of the entries in use.
    pub fn event(&self, disk: &File) -> Result<Vec<u8>, Invalid> {
        let (header, entries) = self.raw(disk).map_err(damaged)?;
        let used: Vec<&[u8]> = entries.chunks(ENTRY_BYTES).filter(|entry| !entry.starts_with(&UNUSED)).collect();
        Ok([header, (used.len() as u64).to_le_bytes().into(), used.concat()].concat())
    }

    /// The first header and its entries, as they are on the disk.
    pub(super) fn raw(&self, disk: &File) -> io::Result<(Vec<u8>, Vec<u8>)> {
        let read = |block: u64, length: usize| {
            let mut bytes = vec![0; length];
            disk.read_exact_at(&mut bytes, block.saturating_mul(self.block_bytes)).map(|()| bytes)
        };
        Ok((read(1, HEADER_BYTES)?, read(self.header.part_start, self.header.num_parts as usize * ENTRY_BYTES)?))
    }
}

fn damaged(cause: impl std::fmt::Display) -> Invalid {
    Invalid(format!("the partition table is damaged: {cause}"))
}
