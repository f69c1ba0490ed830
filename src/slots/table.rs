//! A disk image's partition table, read with bounds: where the slots lie, and the UUIDs by which a UKI finds its own.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use cairn_model::{Digest, Invalid};
use gpt::disk::LogicalBlockSize::{Lb512, Lb4096};
use gpt::header::Header;
use gpt::partition::Partition;

use super::{Disk, Slot};

/// Partitioning tools write 128 entries of 128 bytes. The gpt crate panics on any other size.
const ENTRY_BYTES: usize = 128;
const MAX_ENTRIES: u32 = 1024;
const HEADER_BYTES: usize = 92;
/// An entry begins with its type, which is zero if it is unused.
const UNUSED: [u8; 16] = [0; 16];
const FOREIGN: &str = "the disk lacks the two slots that `cairn image build` lays out";
/// Where tools expect the first copy of the entries.
const USUAL_BLOCK: u64 = 2;
/// From this size a FAT has room for the reserved cluster numbers, and fatfs panics when it frees one. Ours has 260 MiB.
const OVERSIZED_ESP_BYTES: u64 = 1 << 30;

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
    fn raw(&self, disk: &File) -> io::Result<(Vec<u8>, Vec<u8>)> {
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

/// The ESP and the slots.
pub(super) fn layout(table: &Table) -> Result<(Range<u64>, [Slot; 2])> {
    let partitions: Vec<_> = table.partitions.values().collect();
    let extents = partitions.iter().map(|partition| table.bytes(partition)).collect::<Result<Vec<_>, _>>()?;
    let is_ours = partitions.len() == 5
        && partitions[0].part_type_guid == gpt::partition_types::EFI
        && extents.iter().flat_map(|extent| [extent.start, extent.end]).is_sorted()
        && extents[0].end - extents[0].start < OVERSIZED_ESP_BYTES;
    ensure!(is_ours, Invalid(FOREIGN.into()));
    let slot = |first: usize| Slot {
        root_hash: Digest(std::array::from_fn(|index| partitions[first + index / 16].part_guid.as_bytes()[index % 16])),
        extents: [extents[first].clone(), extents[first + 1].clone()],
    };
    Ok((extents[0].clone(), [slot(1), slot(3)]))
}

/// The first table is valid after every write, since Linux does not fall back on the second.
///
/// Its header is one sector and says where the entries are, so they are written aside and then named.
pub(super) fn set_uuids(disk: &dyn Disk, table: &Table, slot: &Slot, root_hash: Digest) -> Result<()> {
    let (block, header) = (table.block_bytes, &table.header);
    let (first, mut entries) = table.raw(disk.file())?;
    for (extent, half) in slot.extents.iter().zip(root_hash.0.chunks(16)) {
        let first_block = (extent.start / block).to_le_bytes();
        let entry = entries.chunks_mut(ENTRY_BYTES).find(|entry| entry[32..40] == first_block).context(FOREIGN)?;
        entry[16..32].copy_from_slice(half);
        // On disk, the first three groups are little-endian.
        for group in [16..20, 20..22, 22..24] {
            entry[group].reverse();
        }
    }

    let blocks = (entries.len() as u64).div_ceil(block);
    let aside = USUAL_BLOCK + blocks;
    let first_used = table.partitions.values().map(|partition| partition.first_lba).min().context(FOREIGN)?;
    let last_used = table.partitions.values().map(|partition| partition.last_lba).max().context(FOREIGN)?;
    let has_room = aside + blocks <= first_used && header.backup_lba.saturating_sub(blocks) > last_used;
    ensure!(has_room && [USUAL_BLOCK, aside].contains(&header.part_start), FOREIGN);

    let install = |own: u64, twin: u64, place: u64| {
        let mut bytes = first.clone();
        for (offset, number) in [(24, own), (32, twin), (72, place)] {
            bytes[offset..offset + 8].copy_from_slice(&number.to_le_bytes());
        }
        bytes[88..92].copy_from_slice(&checksum(&entries));
        bytes[16..20].fill(0);
        let sum = checksum(&bytes);
        bytes[16..20].copy_from_slice(&sum);
        for (content, at) in [(&entries, place), (&bytes, own)] {
            disk.put(content, at.saturating_mul(block))?;
            disk.file().sync_data()?;
        }
        anyhow::Ok(())
    };
    if header.part_start == USUAL_BLOCK {
        install(1, header.backup_lba, aside)?;
    }
    install(1, header.backup_lba, USUAL_BLOCK)?;
    install(header.backup_lba, 1, header.backup_lba - blocks)
}

fn checksum(bytes: &[u8]) -> [u8; 4] {
    let mut crc = flate2::Crc::new();
    crc.update(bytes);
    crc.sum().to_le_bytes()
}
