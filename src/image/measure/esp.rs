//! Finds the programs that a disk boots, in its EFI system partition.

use std::fs::File;
use std::io::{self, ErrorKind, Read};

use anyhow::{Context, Result, bail, ensure};
use cairn_slots::Window;
use cairn_slots::table::Table;
use fatfs::{Dir, FileSystem, FsOptions};

use super::MAX_PROGRAM_BYTES;

/// What firmware starts on a disk for which it has no boot entry.
const DEFAULT_PROGRAM: &str = "EFI/BOOT/BOOTX64.EFI";
const UKI_FOLDER: &str = "EFI/Linux";

/// The loader, which is absent if firmware starts the UKI itself, and the UKI.
pub fn boot_files(disk: &File, table: &Table) -> Result<(Option<Vec<u8>>, Vec<u8>)> {
    let system = table.partitions.values().filter(|entry| entry.part_type_guid == gpt::partition_types::EFI);
    let [esp] = Vec::from_iter(system)[..] else { bail!("the disk must have exactly one EFI system partition") };
    let range = table.bytes(esp)?;
    let unreadable = "cannot read the EFI system partition";
    // The table may claim more than the file has.
    let size = range.end.min(disk.metadata().context(unreadable)?.len()).saturating_sub(range.start);
    let file_system = FileSystem::new(Window::new(disk, range, size), FsOptions::new()).context(unreadable)?;
    let root = file_system.root_dir();
    let first = read(&root, DEFAULT_PROGRAM, size)?;
    match &uki_names(&root).context(unreadable)?[..] {
        [] => Ok((None, first)),
        [name] => Ok((Some(first), read(&root, &format!("{UKI_FOLDER}/{name}"), size)?)),
        _ => bail!("{UKI_FOLDER} holds more than one UKI; measure the image as it was built"),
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

fn read(root: &Dir<Window>, path: &str, partition_bytes: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    root.open_file(path)
        .and_then(|file| file.take(partition_bytes.min(MAX_PROGRAM_BYTES as u64) + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {path:?} in the EFI system partition"))?;
    let fits = bytes.len() as u64 <= partition_bytes;
    ensure!(fits, "{path:?} is longer than its partition; build or copy the image again");
    ensure!(bytes.len() <= MAX_PROGRAM_BYTES, "{path:?} is over the limit of {MAX_PROGRAM_BYTES} bytes");
    Ok(bytes)
}
