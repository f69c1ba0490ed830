//! Finds GPT partitions without udev.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_model::Digest;
use cairn_os::files::children;

const GPT_MAGIC: &[u8] = b"EFI PART";
/// The only table shape that we write, and all that is read of a hostile disk.
const ENTRY_BYTES: usize = 128;
const ENTRIES: usize = 128;

/// A partition's UUID, in the order in which it is printed.
pub type Uuid = [u8; 16];

/// The disk that a machine booted from, and the image that runs.
pub struct BootDisk {
    pub path: PathBuf,
    pub root_hash: Digest,
}

impl BootDisk {
    /// This machine's, or `None` if no disk has the running image.
    pub fn find() -> Result<Option<Self>> {
        let cmdline = std::fs::read_to_string("/proc/cmdline")?;
        let root_hash = cairn_slots::root_hash(&cmdline).context("the kernel's command line has no root hash")?;
        let mut disks = disks_with(std::array::from_fn(|index| root_hash.0[index]));
        Ok(disks.find_map(|(disk, _)| device(&disk)).map(|path| Self { path, root_hash }))
    }
}

/// The device of the partition with this UUID, once the kernel has made it. Unreadable disks are passed over.
pub fn find(uuid: Uuid) -> Option<PathBuf> {
    disks_with(uuid).find_map(|(disk, number)| {
        device(children(&disk).iter().find(|child| read_number(&child.join("partition")) == Some(number))?)
    })
}

/// The folder in sysfs of each disk that has a partition with this UUID, and the partition's number.
fn disks_with(uuid: Uuid) -> impl Iterator<Item = (PathBuf, u64)> {
    children(Path::new("/sys/block")).into_iter().filter_map(move |disk| {
        let block_bytes = read_number(&disk.join("queue/logical_block_size"))?;
        let number = number_in_table(&File::open(device(&disk)?).ok()?, block_bytes, uuid)?;
        Some((disk, number))
    })
}

fn read_number(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.trim().parse().ok()
}

fn device(in_sysfs: &Path) -> Option<PathBuf> {
    Some(Path::new("/dev").join(in_sysfs.file_name()?)).filter(|device| device.exists())
}

/// Checksums are left to the kernel, which makes no partition devices from a damaged table.
pub fn number_in_table(disk: &File, block_bytes: u64, mut uuid: Uuid) -> Option<u64> {
    let mut header = [0; 80];
    disk.read_exact_at(&mut header, block_bytes).ok()?;
    let first_block = u64::from_le_bytes(*header.strip_prefix(GPT_MAGIC)?.last_chunk()?);
    let mut table = [0; ENTRIES * ENTRY_BYTES];
    disk.read_exact_at(&mut table, first_block.checked_mul(block_bytes)?).ok()?;

    // On disk, the first three groups are little-endian.
    for group in [0..4, 4..6, 6..8] {
        uuid[group].reverse();
    }
    table.chunks(ENTRY_BYTES).zip(1..).find(|(entry, _)| entry[16..32] == uuid).map(|(_, number)| number)
}

#[cfg(test)]
mod tests {
    use super::*;

    const UUID: Uuid = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];

    fn disk(table_block: u64) -> File {
        let disk = tempfile::tempfile().unwrap();
        disk.set_len(1 << 16).unwrap();
        disk.write_all_at(GPT_MAGIC, 512).unwrap();
        disk.write_all_at(&table_block.to_le_bytes(), 512 + 72).unwrap();
        disk.write_all_at(&[3, 2, 1, 0, 5, 4, 7, 6, 8, 9, 10, 11, 12, 13, 14, 15], 1024 + 2 * 128 + 16).unwrap();
        disk
    }

    #[test]
    fn a_partition_is_found_by_its_printed_uuid() {
        assert_eq!(number_in_table(&disk(2), 512, UUID), Some(3));
        assert_eq!(number_in_table(&disk(2), 512, [7; 16]), None);
    }

    #[test]
    fn a_table_beyond_the_disk_is_no_table() {
        assert_eq!(number_in_table(&disk(u64::MAX), 512, UUID), None);
        assert_eq!(number_in_table(&disk(1000), 512, UUID), None);
    }
}
