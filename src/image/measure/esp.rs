//! Finds the programs that a disk boots, in its EFI system partition.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::ops::Range;

use cairn_model::Invalid;
use cairn_slots::Window;
use cairn_slots::table::Table;
use fatfs::{Dir, FileSystem, FsOptions};

use super::MAX_PROGRAM_BYTES;

/// What firmware starts on a disk for which it has no boot entry.
const DEFAULT_PROGRAM: &str = "EFI/BOOT/BOOTX64.EFI";
const UKI_FOLDER: &str = "EFI/Linux";

pub struct BootFiles {
    /// Absent if firmware starts the UKI itself.
    pub loader: Option<Vec<u8>>,
    pub uki: Vec<u8>,
}

pub fn boot_files(disk: &File, table: &Table) -> Result<BootFiles, Invalid> {
    let range = locate(table)?;
    let unreadable = |error| Invalid(format!("cannot read the EFI system partition: {error}"));
    // The table may claim more than the file has.
    let size = range.end.min(disk.metadata().map_err(unreadable)?.len()).saturating_sub(range.start);
    let file_system = FileSystem::new(Window::new(disk, range, size), FsOptions::new()).map_err(unreadable)?;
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
fn uki_names(root: &Dir<Window>) -> io::Result<Vec<String>> {
    let folder = match root.open_dir(UKI_FOLDER) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        folder => folder?,
    };
    let is_uki = |name: &String| name.to_ascii_lowercase().ends_with(".efi");
    let names = folder.iter().map(|entry| entry.map(|entry| entry.file_name()));
    names.filter(|name| name.as_ref().map_or(true, is_uki)).take(2).collect()
}

fn read(root: &Dir<Window>, path: &str, partition_bytes: u64) -> Result<Vec<u8>, Invalid> {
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
