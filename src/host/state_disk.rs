//! The disk under `/var`. It is a plain ext4 file system, made in the boot that uses it.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail};
use nix::mount::{MsFlags, mount};

use super::program;
use super::tpm::Measured;

const SERIAL: &str = "cairn-state";
const MOUNT_POINT: &str = "/var";
/// Every file system and partition table leaves a mark this near the start.
const PROBE_BYTES: usize = 1 << 20;

/// Whether nothing was ever stored on the disk. One that is missing or unreadable is an error, and never blank.
pub fn is_blank() -> Result<bool> {
    starts_with_zeros(&find()?)
}

/// Formats and mounts the disk, unless an earlier agent of this boot did. The caller has seen it blank in this boot.
pub fn prepare(_: &Measured) -> Result<()> {
    let var = Path::new(MOUNT_POINT);
    if fs::metadata(var)?.dev() == fs::metadata("/")?.dev() {
        let device = find()?;
        let options = ["-q", "-F", "-b", "4096", "-E", "nodiscard,lazy_journal_init=1"];
        program::output(Command::new("mkfs.ext4").args(options).arg(&device))?;
        mount(Some(&device), var, Some("ext4"), MsFlags::MS_NOATIME, Some("noinit_itable"))
            .with_context(|| format!("cannot mount {}", device.display()))?;
    }
    for folder in ["lib", "log", "tmp"] {
        fs::create_dir_all(var.join(folder))?;
    }
    if !var.join("run").exists() {
        symlink("/run", var.join("run"))?;
    }
    Ok(())
}

fn find() -> Result<PathBuf> {
    for disk in fs::read_dir("/sys/block")? {
        let disk = disk?;
        let serials = ["serial", "device/serial"].map(|name| fs::read_to_string(disk.path().join(name)));
        if serials.iter().flatten().any(|serial| serial.trim() == SERIAL) {
            return Ok(Path::new("/dev").join(disk.file_name()));
        }
    }
    bail!("there is no state disk; attach a blank disk with the serial number {SERIAL}")
}

fn starts_with_zeros(device: &Path) -> Result<bool> {
    let mut start = vec![0; PROBE_BYTES];
    File::open(device)
        .and_then(|mut disk| disk.read_exact(&mut start))
        .with_context(|| format!("cannot read the state disk {}", device.display()))?;
    Ok(start.iter().all(|byte| *byte == 0))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn only_a_readable_disk_of_zeros_is_blank() {
        let disk = tempfile::NamedTempFile::new().unwrap();
        assert!(starts_with_zeros(disk.path()).is_err());
        disk.as_file().set_len(2 << 20).unwrap();
        assert!(starts_with_zeros(disk.path()).unwrap());
        disk.as_file().write_all_at(&[0x53, 0xef], 1080).unwrap();
        assert!(!starts_with_zeros(disk.path()).unwrap());
    }
}
