//! Loads kernel modules.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};

/// The build numbers these files so that each follows those it needs.
const INITRAMFS_FOLDER: &str = "/modules";
const ROOT_MODULES: &str = include_str!("../../initramfs/root-modules");
/// What `cairn image build --module` adds, a name on each line.
const EXTRA_MODULES: &str = "/usr/share/cairn/modules";

pub fn load_from_initramfs() -> Result<()> {
    let entries = fs::read_dir(INITRAMFS_FOLDER).context("cannot list the modules of the initramfs")?;
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        match finit_module(File::open(&path)?, c"", ModuleInitFlags::empty()) {
            // A driver for hardware that this machine lacks.
            Err(Errno::ENODEV) => {}
            other => other.with_context(|| format!("cannot load {}", path.display()))?,
        }
    }
    Ok(())
}

pub fn load_from_root() -> Result<()> {
    let names = ROOT_MODULES.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    // The status is ignored: some drivers fail without their hardware, and the build has checked the names.
    let mut modprobe = Command::new("/usr/sbin/modprobe");
    modprobe.args(["--quiet", "--all"]).args(names).stdin(Stdio::null()).status().context("cannot run modprobe")?;
    if let Ok(extras) = fs::read_to_string(EXTRA_MODULES) {
        // Not quietly: the owner asked for these, so the console says why one did not load.
        let mut modprobe = Command::new("/usr/sbin/modprobe");
        modprobe.arg("--all").args(extras.lines()).stdin(Stdio::null()).status().context("cannot run modprobe")?;
    }
    Ok(())
}
