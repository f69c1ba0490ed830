//! Finds the programs that a disk boots, in its EFI system partition.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use cairn_model::Invalid;
use cairn_slots::table::Table;
use fatfs::{Dir, FileSystem, FsOptions};

use super::MAX_PROGRAM_BYTES;

/// What firmware starts on a disk for which it has no boot entry.
const DEFAULT_PROGRAM: &str = "EFI/BOOT/BOOTX64.EFI";
const UKI_FOLDER: &str = "EFI/Linux";
/// Enough for the largest program in the smallest clusters. It ends a chain of clusters that loops.
const MAX_READS: u64 = 3 << 20;
/// Ends it sooner in a small partition. An entry of 32 bytes takes a dozen reads, and a folder is passed three times.
const READS_PER_BYTE: u64 = 2;

pub struct BootFiles {
    /// Absent if firmware starts the UKI itself.
    pub loader: Option<Vec<u8>>,
    pub uki: Vec<u8>,
}

pub fn boot_files(disk: File, table: &Table) -> Result<BootFiles, Invalid> {
    let range = locate(table)?;
    let unreadable = |error| Invalid(format!("cannot read the EFI system partition: {error}"));
    // The table may claim more than the file has.
    let size = range.end.min(disk.metadata().map_err(unreadable)?.len()).saturating_sub(range.start);
    let reads_left = MAX_READS.min(size.saturating_add(1).saturating_mul(READS_PER_BYTE));
    let partition = Partition { disk, range, position: 0, reads_left };
    let file_system = FileSystem::new(partition, FsOptions::new()).map_err(unreadable)?;
    let root = file_system.root_dir();
    let first = read(&root, DEFAULT_PROGRAM, size)?;
    match &uki_names(&root).map_err(unreadable)?[..] {
        [] => Ok(BootFiles { loader: None, uki: first }),
        [name] => Ok(BootFiles { loader: Some(first), uki: read(&root, &format!("{UKI_FOLDER}/{name}"), size)? }),
        _ => Err(Invalid(format!("{UKI_FOLDER} holds more than one UKI; measure the image as it was built"))),
    }
}

fn locate(table: &Table) -> Result<Range<u64>, Invalid> {
    let mut system = table.partitions.values().filter(|entry| entry.part_type_guid == gpt::partition_types::EFI);
    match (system.next(), system.next()) {
        (Some(esp), None) => table.bytes(esp),
        _ => Err(Invalid("the disk must have exactly one EFI system partition".into())),
    }
}

/// The first two, which is enough to tell none, one and many apart.
fn uki_names(root: &Dir<Partition>) -> io::Result<Vec<String>> {
    let folder = match root.open_dir(UKI_FOLDER) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        folder => folder?,
    };
    let is_uki = |name: &String| name.to_ascii_lowercase().ends_with(".efi");
    let names = folder.iter().map(|entry| entry.map(|entry| entry.file_name()));
    names.filter(|name| name.as_ref().map_or(true, is_uki)).take(2).collect()
}

fn read(root: &Dir<Partition>, path: &str, partition_bytes: u64) -> Result<Vec<u8>, Invalid> {
    let mut bytes = Vec::new();
    root.open_file(path)
        .and_then(|file| file.take(partition_bytes.min(MAX_PROGRAM_BYTES as u64) + 1).read_to_end(&mut bytes))
        .map_err(|error| Invalid(format!("cannot read {path:?} in the EFI system partition: {error}")))?;
    if bytes.len() as u64 > partition_bytes {
        return Err(Invalid(format!("{path:?} is longer than its partition; build or copy the image again")));
    }
    if bytes.len() > MAX_PROGRAM_BYTES {
        return Err(Invalid(format!("{path:?} is over the limit of {MAX_PROGRAM_BYTES} bytes")));
    }
    Ok(bytes)
}

/// A read-only window on a disk.
struct Partition {
    disk: File,
    range: Range<u64>,
    position: u64,
    reads_left: u64,
}

impl Read for Partition {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.reads_left = self.reads_left.checked_sub(1).ok_or_else(|| io::Error::other("its clusters form a loop"))?;
        let start = self.range.start.saturating_add(self.position);
        if start.saturating_add(buffer.len() as u64) > self.range.end {
            return Err(io::Error::other("it points outside itself"));
        }
        self.disk.read_exact_at(buffer, start).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => io::Error::other("the image is cut short"),
            _ => error,
        })?;
        self.position += buffer.len() as u64;
        Ok(buffer.len())
    }
}

impl Seek for Partition {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
            SeekFrom::End(step) => self.range.end.saturating_sub(self.range.start).checked_add_signed(step),
        };
        self.position = position.ok_or(ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// fatfs wants a writer even to read.
impl Write for Partition {
    fn write(&mut self, _: &[u8]) -> io::Result<usize> {
        Err(ErrorKind::ReadOnlyFilesystem.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
