//! Small disks with the layout of a node image, and what systemd-boot and PID 1 would make of them.

use std::fs::{self, File};
use std::io::{Cursor, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use cairn_model::Digest;
use fatfs::{FileSystem, FormatVolumeOptions, FsOptions};
use gpt::partition_types::{EFI, LINUX_ROOT_X64};

const MIB: usize = 1 << 20;
const SECTOR: usize = 512;
const ESP: Range<usize> = MIB..3 * MIB;
/// The root and the verity tree of each slot.
const SLOTS: [Range<usize>; 4] = [3 * MIB..6 * MIB, 6 * MIB..7 * MIB, 7 * MIB..10 * MIB, 10 * MIB..11 * MIB];
const DISK_BYTES: usize = 12 * MIB;

/// What the loader starts.
pub struct Started {
    pub loader: Vec<u8>,
    pub uki: Vec<u8>,
    /// Whether it counted a try off.
    pub counted: bool,
}

pub fn root_hash(name: &str) -> Digest {
    Digest::of(name)
}

/// The root and the verity tree. A longer name makes longer ones; it may have 15 characters.
fn contents(name: &str) -> [Vec<u8>; 2] {
    [name.repeat(200_000).into_bytes(), name.to_uppercase().repeat(100).into_bytes()]
}

/// The image `name` in the first slot, and nothing in the second.
pub fn make(path: &Path, name: &str, loader: &[u8], uki: &[u8]) {
    File::create(path).unwrap().set_len(DISK_BYTES as u64).unwrap();
    let mut table = gpt::GptConfig::new().writable(true).create(path).unwrap();
    for (number, range) in (1_u32..).zip([ESP].into_iter().chain(SLOTS)) {
        let kind = if number == 1 { EFI } else { LINUX_ROOT_X64 };
        table
            .add_partition_at("", number, (range.start / SECTOR) as u64, (range.len() / SECTOR) as u64, kind, 0)
            .unwrap();
    }
    let mut partitions = table.partitions().clone();
    for (number, half) in (2_u32..).zip(root_hash(name).0.chunks(16)) {
        partitions.get_mut(&number).unwrap().part_guid = hex::encode(half).parse().unwrap();
    }
    table.update_partitions(partitions).unwrap();
    let disk = table.write().unwrap();

    let mut esp = vec![0_u8; ESP.len()];
    fatfs::format_volume(Cursor::new(&mut esp[..]), FormatVolumeOptions::new()).unwrap();
    {
        let file_system = FileSystem::new(Cursor::new(&mut esp[..]), FsOptions::new()).unwrap();
        let efi = file_system.root_dir().create_dir("EFI").unwrap();
        efi.create_dir("BOOT").unwrap().create_file("BOOTX64.EFI").unwrap().write_all(loader).unwrap();
        efi.create_dir("Linux").unwrap().create_file("cairn-a.efi").unwrap().write_all(uki).unwrap();
    }
    disk.write_all_at(&esp, ESP.start as u64).unwrap();
    for (range, content) in SLOTS.iter().zip(contents(name)) {
        disk.write_all_at(&content, range.start as u64).unwrap();
    }
}

/// Takes the highest name that has tries left, and counts one off.
pub fn start(path: &Path) -> Started {
    let (disk, mut esp) = (File::options().read(true).write(true).open(path).unwrap(), vec![0_u8; ESP.len()]);
    disk.read_exact_at(&mut esp, ESP.start as u64).unwrap();
    let started = {
        let file_system = FileSystem::new(Cursor::new(&mut esp[..]), FsOptions::new()).unwrap();
        let (root, mut loader, mut uki) = (file_system.root_dir(), Vec::new(), Vec::new());
        let folder = root.open_dir("EFI/Linux").unwrap();
        let names = folder.iter().map(|entry| entry.unwrap().file_name()).filter(|name| name.ends_with(".efi"));
        let name = names.max_by_key(|name| rank(name)).expect("there is no UKI");
        root.open_file("EFI/BOOT/BOOTX64.EFI").unwrap().read_to_end(&mut loader).unwrap();
        folder.open_file(&name).unwrap().read_to_end(&mut uki).unwrap();
        let counted = name.contains("+1-0");
        if counted {
            folder.rename(&name, &folder, &name.replace("+1-0", "+0-1")).unwrap();
        }
        Started { loader, uki, counted }
    };
    disk.write_all_at(&esp, ESP.start as u64).unwrap();
    started
}

/// Names compare as versions do: letters as text, and digits as a number.
fn rank(name: &str) -> (bool, String, u32) {
    let (letters, rest) = name.split_at(name.find(|c: char| c.is_ascii_digit()).unwrap_or(name.len()));
    let digits: String = rest.chars().take_while(char::is_ascii_digit).collect();
    (!name.contains("+0"), letters.into(), digits.parse().unwrap_or(0))
}

/// The first table, which alone Linux reads, must lead from the root hash to exactly the image's partitions.
#[track_caller]
pub fn assert_holds(path: &Path, name: &str) {
    let (mut file, block) = (File::open(path).unwrap(), gpt::disk::LogicalBlockSize::Lb512);
    let header = gpt::header::read_header_from_arbitrary_device(&mut file, block).unwrap();
    let partitions = gpt::partition::file_read_partitions(&mut file, &header, block).unwrap();
    let disk = fs::read(path).unwrap();
    for (half, mut content) in root_hash(name).0.chunks(16).zip(contents(name)) {
        let found = partitions.values().find(|partition| partition.part_guid.as_bytes()[..] == *half);
        let found = found.unwrap_or_else(|| panic!("no partition is named after the root hash of {name}"));
        let held = &disk[found.first_lba as usize * SECTOR..(found.last_lba as usize + 1) * SECTOR];
        content.extend_from_slice(&vec![0; held.len() - content.len()]);
        assert!(*held == content[..], "a partition of {name} holds something else");
    }
}
