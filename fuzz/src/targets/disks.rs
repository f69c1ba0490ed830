//! The smallest EFI programs, file systems and disks that are accepted, and files in memory to hold them.

use std::fs::File;
use std::io::{Cursor, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use cairn_model::Digest;
use fatfs::{FileSystem, FormatVolumeOptions, FsOptions};
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::{fitted, laid_out, le32};

pub const SECTOR: usize = 512;
/// In sectors.
pub const ESP_START: usize = 8;
const ESP_SECTORS: usize = 40;
const ESP_TYPE: &[u8] = b"\x28\x73\x2a\xc1\x1f\xf8\xd2\x11\xba\x4b\x00\xa0\xc9\x3e\xc9\x3b";
const ENTRIES: usize = 8;
const ENTRY_BYTES: usize = 128;

pub struct MemoryFile {
    pub file: File,
    pub path: PathBuf,
}

impl MemoryFile {
    pub fn new(content: &[u8]) -> Self {
        let file = File::from(memfd_create("input", MFdFlags::MFD_CLOEXEC).unwrap());
        file.write_all_at(content, 0).unwrap();
        Self { path: format!("/proc/self/fd/{}", file.as_raw_fd()).into(), file }
    }
}

pub fn uki() -> Vec<u8> {
    // The setup header lies at 0x200, and this section at 0x170.
    let kernel = program(&[(".text", &laid_out(0xc0, &[(0x92, b"HdrS"), (0x9e, b"\x10\x006.16.0")]))]);
    program(&[
        (".sdmagic", b"#### LoaderInfo: systemd-stub 257 ####"),
        (".osrel", b"ID=test\nCAIRN_KUBERNETES_VERSION=v1.34.3\n"),
        (".initrd", b"initrd"),
        (".ucode", b"microcode"),
        (".pcrsig", b"{}"),
        (".linux", &kernel),
        (".profile", b"ID=first"),
        (".cmdline", b"quiet ro"),
    ])
}

fn program(sections: &[(&str, &[u8])]) -> Vec<u8> {
    const TABLE: usize = 328;
    let header_bytes = (TABLE + 40 * sections.len()).next_multiple_of(16);
    let mut file = laid_out(
        header_bytes,
        &[
            (0, b"MZ"),
            (60, &[64]),
            (64, b"PE\0\0\x64\x86"),
            (70, &le32(sections.len())),
            // The optional header's size and kind, the size of all headers, and the count of directories.
            (84, &[240]),
            (88, &[0x0b, 2]),
            (148, &le32(header_bytes)),
            (196, &[16]),
        ],
    );
    for (number, (name, content)) in sections.iter().enumerate() {
        let (start, padded) = (file.len(), content.len().next_multiple_of(16));
        let extent = [content.len(), start, padded, start].map(le32).concat();
        file[TABLE + 40 * number..][..40].copy_from_slice(&laid_out(40, &[(0, name.as_bytes()), (8, &extent)]));
        file.extend(laid_out(padded, &[(0, *content)]));
    }
    file
}

/// With FAT12 and with FAT32, which claims more sectors than it has.
pub fn disks() -> Vec<Vec<u8>> {
    let mut fat12 = vec![0_u8; ESP_SECTORS * SECTOR];
    fatfs::format_volume(Cursor::new(&mut fat12[..]), FormatVolumeOptions::new().max_root_dir_entries(16)).unwrap();
    // The first two entries of the FAT are reserved, and the third ends the root folder.
    let fat32 = laid_out(fat12.len(), &[(0, &fat32_start(1)), (2 * SECTOR, &[0xff; 12])]);
    [fat12, fat32].map(|esp| [table(ESP_SECTORS), with_programs(esp), vec![0; 8 * SECTOR]].concat()).into()
}

/// The two sectors before the only FAT. A cluster is one sector, and the root folder is in the first.
pub fn fat32_start(fat_sectors: usize) -> Vec<u8> {
    let counts = [fat_sectors + 70_000, fat_sectors, 0, 2, 1].map(le32).concat();
    let boot = laid_out(SECTOR, &[(0, &[0xeb]), (11, &[0, 2, 1, 2, 0, 1]), (32, &counts), (510, &[0x55, 0xaa])]);
    [boot, laid_out(SECTOR, &[(0, b"RRaA"), (484, b"rrAa"), (488, &[0xff; 8]), (510, &[0x55, 0xaa])])].concat()
}

fn with_programs(mut esp: Vec<u8>) -> Vec<u8> {
    {
        let loader = program(&[(".sdmagic", b"#### LoaderInfo: systemd-boot 257 ####")]);
        let file_system = FileSystem::new(Cursor::new(&mut esp[..]), FsOptions::new()).unwrap();
        let efi = file_system.root_dir().create_dir("EFI").unwrap();
        efi.create_dir("BOOT").unwrap().create_file("BOOTX64.EFI").unwrap().write_all(&loader).unwrap();
        efi.create_dir("Linux").unwrap().create_file("cairn-a.efi").unwrap().write_all(&uki()).unwrap();
    }
    esp
}

/// All before the ESP. Four partitions of one sector follow that, and each one's UUID repeats its number.
pub fn table(esp_sectors: usize) -> Vec<u8> {
    let esp_end = ESP_START + esp_sectors;
    let entries = [2, 0, ENTRIES, ENTRY_BYTES].map(le32).concat();
    let header = laid_out(92, &[(0, b"EFI PART"), (12, &[92]), (24, &[1]), (32, &le32(esp_end + 7)), (72, &entries)]);
    let mut start = laid_out(ESP_START * SECTOR, &[(SECTOR, &header)]);
    for (index, number) in (1_u8..=5).enumerate() {
        let (kind, first) =
            if index == 0 { (ESP_TYPE, ESP_START) } else { ([1_u8; 16].as_slice(), esp_end + index - 1) };
        let entry =
            laid_out(48, &[(0, kind), (16, &[number; 16]), (32, &le32(first)), (40, &le32(esp_end + index - 1))]);
        start[2 * SECTOR + index * ENTRY_BYTES..][..entry.len()].copy_from_slice(&entry);
    }
    mend_checksums(&mut start);
    start
}

/// What the first slot of [`table`] spells.
pub fn root_hash() -> Digest {
    Digest(std::array::from_fn(|index| if index < 16 { 2 } else { 3 }))
}

/// Those of the first partition table, as far as the disk holds it.
pub fn mend_checksums(disk: &mut [u8]) {
    let checksum = |bytes: &[u8]| {
        let mut crc = flate2::Crc::new();
        crc.update(bytes);
        crc.sum().to_le_bytes()
    };
    let Some(mut header) = disk.get(SECTOR..SECTOR + 92).map(<[u8]>::to_vec) else { return };
    let [block, count] = [72, 80].map(|at: usize| u32::from_le_bytes(fitted(&header[at..])) as usize);
    if let Some(entries) = disk.get(block * SECTOR..block * SECTOR + count * ENTRY_BYTES) {
        header[88..].copy_from_slice(&checksum(entries));
    }
    header[16..20].fill(0);
    let sum = checksum(&header);
    header[16..20].copy_from_slice(&sum);
    disk[SECTOR..][..header.len()].copy_from_slice(&header);
}
