//! Faults that need an input too large or too exact for a fuzzer to find, and a refusal to show their mending.

use std::os::unix::fs::FileExt;

use cairn_image::measure::measure;
use cairn_model::Invalid;
use cairn_slots::Slots;

use super::targets::disks::{ESP_START, MemoryFile, SECTOR, disks, fat32_start, root_hash, table};
use super::targets::laid_out;
use super::targets::state_disk::{database, etcd_database};

const FILE: u8 = 0;
const FOLDER: u8 = 0x10;

fn entry(name: &[u8; 11], attributes: u8, cluster: u32) -> Vec<u8> {
    let bytes = cluster.to_le_bytes();
    laid_out(32, &[(0, name), (11, &[attributes]), (20, &bytes[2..]), (26, &bytes[..2])])
}

#[test]
fn an_esp_whose_fat_reaches_the_reserved_clusters_is_refused() {
    let fat_sectors = (1 << 30) / SECTOR;
    let disk = MemoryFile::new(&[table(fat_sectors + 70_000), fat32_start(fat_sectors)].concat());
    let ukis = [entry(b"CAIRN-A EFI", FILE, 0), entry(b"CAIRN-B EFI", FILE, 0x0fff_fff7)].concat();
    let folders = [entry(b"EFI        ", FOLDER, 3), entry(b"LINUX      ", FOLDER, 4), ukis];
    for (sector, folder) in (ESP_START + 2 + fat_sectors..).zip(folders) {
        disk.file.write_all_at(&laid_out(SECTOR, &[(0, &folder)]), (sector * SECTOR) as u64).unwrap();
    }
    let error = Slots::open(&disk.file, root_hash()).and_then(|slots| slots.discard()).unwrap_err();
    assert!(error.is::<Invalid>() && error.to_string().contains("lacks the two slots"), "{error:#}");
}

#[test]
fn a_file_that_loops_is_read_no_further_than_its_partition_is_long() {
    let mut disk = disks().pop().unwrap();
    let loader = disk.chunks_mut(32).find(|entry| entry.starts_with(b"BOOTX64 EFI")).unwrap();
    loader[28..].fill(0xff);
    let cluster = loader[26];
    disk[(ESP_START + 2) * SECTOR + 4 * usize::from(cluster)..][..4].copy_from_slice(&[cluster, 0, 0, 0]);
    let error = measure(&MemoryFile::new(&disk).path).unwrap_err();
    assert!(error.is::<Invalid>() && format!("{error:#}").contains("longer than its partition"), "{error:#}");
}

#[test]
fn an_etcd_database_with_tiny_pages_is_refused() {
    assert!(database(&etcd_database(512)));
    assert!(!database(&etcd_database(1)));
}
