//! Leaves the initramfs for the root, and mounts the kernel's file systems.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};

const NEW_ROOT: &str = "/root";
const NONE: Option<&str> = None;

const NO_DEVICES: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);
const DATA_ONLY: MsFlags = NO_DEVICES.union(MsFlags::MS_NOEXEC);

/// Type, place, flags and options.
type Mount = (&'static str, &'static str, MsFlags, &'static str);

const EARLY: [Mount; 3] = [
    ("devtmpfs", "/dev", MsFlags::MS_NOSUID, "mode=755"),
    ("proc", "/proc", DATA_ONLY, ""),
    ("sysfs", "/sys", DATA_ONLY, ""),
];

const LATE: [Mount; 9] = [
    ("devpts", "/dev/pts", MsFlags::MS_NOSUID.union(MsFlags::MS_NOEXEC), "mode=620,ptmxmode=666"),
    ("tmpfs", "/dev/shm", NO_DEVICES, "mode=1777"),
    ("tmpfs", "/run", NO_DEVICES, "mode=755"),
    ("tmpfs", "/tmp", NO_DEVICES, "mode=1777"),
    ("tmpfs", "/etc/kubernetes", DATA_ONLY, "mode=755"),
    ("tmpfs", "/etc/cni", DATA_ONLY, "mode=755"),
    ("cgroup2", "/sys/fs/cgroup", DATA_ONLY, "nsdelegate"),
    ("securityfs", "/sys/kernel/security", DATA_ONLY, ""),
    ("bpf", "/sys/fs/bpf", DATA_ONLY, "mode=700"),
];

pub fn mount_early() -> Result<()> {
    EARLY.into_iter().try_for_each(mount_virtual)
}

pub fn switch_root(device: &Path) -> Result<()> {
    mount(Some(device), NEW_ROOT, Some("erofs"), MsFlags::MS_RDONLY | MsFlags::MS_NODEV, NONE)
        .context("cannot mount the root file system")?;
    let switch = || -> Result<()> {
        for (_, place, ..) in EARLY {
            mount(Some(place), format!("{NEW_ROOT}{place}").as_str(), NONE, MsFlags::MS_MOVE, NONE)?;
        }
        // The initramfs cannot be unmounted. Only this gives its memory back.
        fs::remove_file("/init")?;
        std::env::set_current_dir(NEW_ROOT)?;
        mount(Some("."), "/", NONE, MsFlags::MS_MOVE, NONE)?;
        std::os::unix::fs::chroot(".")?;
        Ok(std::env::set_current_dir("/")?)
    };
    switch().context("cannot switch to the root file system")
}

pub fn mount_late() -> Result<()> {
    LATE.into_iter().try_for_each(mount_virtual)?;
    // Volumes that kubelet mounts must reach containers.
    mount(NONE, "/", NONE, MsFlags::MS_SHARED | MsFlags::MS_REC, NONE).context("cannot share the mounts")?;
    // Container runtimes name descriptors by these.
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        std::os::unix::fs::symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))
            .with_context(|| format!("cannot make /dev/{name}"))?;
    }
    enable_cgroup_controllers().context("cannot enable the cgroup controllers")
}

/// For hardware evidence. It is a module, and its place exists only once that is loaded.
pub fn mount_configfs() -> Result<()> {
    mount_virtual(("configfs", "/sys/kernel/config", DATA_ONLY, ""))
}

fn mount_virtual((kind, place, flags, options): Mount) -> Result<()> {
    fs::create_dir_all(place)
        .and_then(|()| Ok(mount(Some(kind), place, Some(kind), flags, Some(options))?))
        .with_context(|| format!("cannot mount {kind} on {place}"))
}

fn enable_cgroup_controllers() -> std::io::Result<()> {
    let available = fs::read_to_string("/sys/fs/cgroup/cgroup.controllers")?;
    let enable: Vec<_> = available.split_whitespace().map(|name| format!("+{name}")).collect();
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", enable.join(" "))
}
