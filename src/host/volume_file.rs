//! A file that holds an ext4 of its own. Unlike a project quota, its size is a limit that no file's owner can lift.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use cairn_os::{files, program};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::statvfs;

use super::tpm::Measured;

/// A discard, or zeroing in the background, would punch holes in the file and so give its room away.
const FORMAT_OPTIONS: [&str; 8] = ["-q", "-F", "-b", "4096", "-m", "0", "-E", "nodiscard,assume_storage_prezeroed=1"];
/// With `loop`, the kernel frees the device at the last unmount, so that the state disk can be closed.
const MOUNT_OPTIONS: &str = "loop,nosuid,nodev,noatime,errors=remount-ro";

/// A file system's room, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total: u64,
    pub available: u64,
}

pub fn space(folder: &Path) -> Result<Space> {
    let found = statvfs(folder).with_context(|| format!("cannot measure {}", folder.display()))?;
    let unit = found.fragment_size();
    Ok(Space { total: found.blocks().saturating_mul(unit), available: found.blocks_available().saturating_mul(unit) })
}

/// Makes a new file with all its blocks allotted. Those not yet written read as zeros, without touching the disk.
pub fn format(path: &Path, bytes: u64) -> Result<()> {
    let file = File::options().write(true).create_new(true).mode(files::SECRET).open(path)?;
    file.set_len(bytes)?;
    program::output(Command::new("/usr/sbin/mkfs.ext4").args(FORMAT_OPTIONS).arg(path))?;
    fallocate(&file, FallocateFlags::empty(), 0, bytes.try_into()?).context("cannot allot its blocks")?;
    Ok(file.sync_all()?)
}

pub fn mount(_: &Measured, file: &Path, place: &Path) -> Result<()> {
    fs::create_dir_all(place)?;
    if !is_mounted(place)? {
        // Without udev there is no /dev/loop-control by which to ask for it.
        program::output(Command::new("/usr/sbin/modprobe").arg("loop"))?;
        program::output(Command::new("/usr/bin/mount").args(["-t", "ext4", "-o", MOUNT_OPTIONS]).arg(file).arg(place))?;
    }
    Ok(())
}

/// Removes the mount point too.
pub fn unmount(place: &Path) -> Result<()> {
    if !place.try_exists()? {
        return Ok(());
    }
    if is_mounted(place)? {
        nix::mount::umount(place).with_context(|| format!("cannot unmount {}", place.display()))?;
    }
    Ok(fs::remove_dir(place)?)
}

fn is_mounted(place: &Path) -> Result<bool> {
    Ok(fs::metadata(place)?.dev() != fs::metadata(place.join(".."))?.dev())
}
