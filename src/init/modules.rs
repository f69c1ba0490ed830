//! Loads kernel modules.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};

/// The build numbers these files so that each follows those it needs.
const INITRAMFS_FOLDER: &str = "/modules";
/// Likewise, but a failure here only means that the machine is of another kind.
const PLATFORM_FOLDER: &str = "/platform-modules";
const ROOT_MODULES: &str =
    concat!(include_str!("../../initramfs/root-modules"), include_str!("../../initramfs/platform-root-modules"));
/// Those of the root's modules that load while the agent starts. Only a member needs them, and the kernel asks for
/// each by itself if it is needed sooner. That rules out drivers and ciphers.
const UNHURRIED: [&str; 12] = [
    "dm-crypt",
    "dm-integrity",
    "overlay",
    "inet_diag",
    "tcp_diag",
    "veth",
    "wireguard",
    "nf_conntrack_netlink",
    "nft_compat",
    "nft_nat",
    "xt_comment",
    "xt_conntrack",
];
/// What `cairn image build --module` adds, a name on each line.
const EXTRA_MODULES: &str = "/usr/share/cairn/modules";

pub fn load_from_initramfs() -> Result<()> {
    load_folder(INITRAMFS_FOLDER, &[Errno::ENODEV])?;
    // ENOENT: it needs the symbols of a module that found no hardware.
    load_folder(PLATFORM_FOLDER, &[Errno::ENODEV, Errno::ENOENT])
}

/// `absent` are the errors of a driver for hardware that this machine lacks.
fn load_folder(folder: &str, absent: &[Errno]) -> Result<()> {
    let entries = fs::read_dir(folder).context("cannot list the modules of the initramfs")?;
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    for path in paths {
        match finit_module(File::open(&path)?, c"", ModuleInitFlags::empty()) {
            Err(error) if absent.contains(&error) => {}
            other => other.with_context(|| format!("cannot load {}", path.display()))?,
        }
    }
    // The initramfs cannot be unmounted. Only this gives its memory back.
    Ok(fs::remove_dir_all(folder)?)
}

pub fn load_from_root() -> Result<()> {
    let names = ROOT_MODULES.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let (later, first): (Vec<&str>, Vec<&str>) = names.partition(|name| UNHURRIED.contains(name));
    // The status is ignored: some drivers fail without their hardware, and the build has checked the names.
    modprobe().arg("--quiet").args(first).status().context("cannot run modprobe")?;
    if let Ok(extras) = fs::read_to_string(EXTRA_MODULES) {
        // Not quietly: the owner asked for these, so the console says why one did not load.
        modprobe().args(extras.lines()).status().context("cannot run modprobe")?;
    }
    // It is reaped like any orphan.
    modprobe().arg("--quiet").args(later).spawn().map(drop).context("cannot run modprobe")
}

fn modprobe() -> Command {
    let mut command = Command::new("/usr/sbin/modprobe");
    command.arg("--all").stdin(Stdio::null());
    command
}
