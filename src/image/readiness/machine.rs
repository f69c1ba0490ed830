//! The processor, devices, memory and disks.

use std::env::consts;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;

use super::{Check, GIB, Status};
use crate::cache;

/// Two nodes of the default size, and that with the code that emulation translates for them.
const LEAST_MEMORY: u64 = 4 * GIB;
const AMPLE_MEMORY: u64 = 6 * GIB;
/// A container's limit, under cgroup v2 and v1.
const MEMORY_LIMITS: [&str; 2] = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

pub fn architecture() -> Check {
    let (name, found) = ("architecture", format!("{} {}", consts::ARCH, consts::OS));
    if (consts::ARCH, consts::OS) == ("x86_64", "linux") {
        Check::ok(name, found)
    } else {
        Check::lack(name, Status::Missing, found, "use an x86-64 machine or VM with Debian or Ubuntu")
    }
}

pub fn cache_folder() -> Check {
    let (name, cache) = ("cache", cache::dir());
    match tempfile::tempfile_in(nearest_existing(&cache)) {
        Ok(_) => Check::ok(name, cache.display().to_string()),
        Err(error) => {
            let found = format!("cannot write to {}: {}", cache.display(), error.kind());
            Check::lack(name, Status::Missing, found, "set CAIRN_CACHE to a folder of your own")
        }
    }
}

pub fn disk(name: &'static str, folder: &Path, needed: u64, move_it: &str) -> Check {
    let advice = format!("free {}, or {move_it} on another disk", gib(needed));
    match statvfs(&nearest_existing(folder)) {
        Ok(disk) => {
            let free = disk.blocks_available().saturating_mul(disk.fragment_size());
            let found = format!("{} free for {}", gib(free), folder.display());
            if free < needed { Check::lack(name, Status::Low, found, advice) } else { Check::ok(name, found) }
        }
        Err(error) => Check::lack(name, Status::Warning, format!("unknown for {}: {error}", folder.display()), advice),
    }
}

pub fn memory() -> Check {
    let limits = MEMORY_LIMITS.iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse::<u64>().ok());
    judge_memory(&fs::read_to_string("/proc/meminfo").unwrap_or_default(), limits.min())
}

fn judge_memory(meminfo: &str, limit: Option<u64>) -> Check {
    let name = "memory";
    let advice = format!("free {} for two nodes, or make one with `cairn local up --workers 0`", gib(AMPLE_MEMORY));
    let line = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    let Some(kib) = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok()) else {
        return Check::lack(name, Status::Warning, "/proc/meminfo does not say how much is available", advice);
    };
    let available = kib.saturating_mul(1024).min(limit.unwrap_or(u64::MAX));
    let found = format!("{} available", gib(available));
    match available {
        AMPLE_MEMORY.. => Check::ok(name, found),
        LEAST_MEMORY..AMPLE_MEMORY => Check::lack(name, Status::Warning, found, advice),
        _ => Check::lack(name, Status::Low, found, advice),
    }
}

pub fn tun() -> Check {
    let Err(error) = open("/dev/net/tun") else { return Check::ok("tun", "/dev/net/tun opens") };
    let advice = if error.kind() == ErrorKind::PermissionDenied {
        "run `chmod 666 /dev/net/tun` as root, or give a container `--device /dev/net/tun`"
    } else {
        "run `modprobe tun` as root, or give a container `--device /dev/net/tun`"
    };
    Check::lack("tun", Status::Missing, format!("cannot open /dev/net/tun: {error}"), advice)
}

pub fn kvm() -> Check {
    let Err(error) = open("/dev/kvm") else {
        return Check::ok("kvm", "/dev/kvm opens; `cairn local up` tries whether it boots a guest");
    };
    let advice = if error.kind() == ErrorKind::PermissionDenied {
        "run `sudo adduser $USER kvm` and log in again"
    } else {
        "turn on virtualization in the firmware, or nested virtualization for this VM"
    };
    Check::lack("kvm", Status::Warning, format!("nodes will be emulated, which is slow: /dev/kvm: {error}"), advice)
}

fn open(device: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(device)
}

/// Where a folder would be made.
fn nearest_existing(folder: &Path) -> PathBuf {
    let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.into());
    folder.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new(".")).into()
}

fn gib(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / GIB as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_the_lesser_of_what_is_available_and_the_containers_limit() {
        let meminfo = |gib: u64| format!("MemTotal: 99999999 kB\nMemAvailable:   {} kB\n", gib << 20);
        let statuses = [3, 4, 6].map(|gib| judge_memory(&meminfo(gib), None).status);
        assert_eq!(statuses, [Status::Low, Status::Warning, Status::Ok]);
        assert_eq!(judge_memory(&meminfo(64), Some(2 * GIB)).found, "2.0 GiB available");
        assert_eq!(judge_memory("", None).status, Status::Warning);
    }

    #[test]
    fn a_folder_that_is_not_there_yet_has_its_parents_disk() {
        let parent = tempfile::tempdir().unwrap();
        let statuses = [0, u64::MAX].map(|needed| disk("disk", &parent.path().join("a/b"), needed, "").status);
        assert_eq!(statuses, [Status::Ok, Status::Low]);
    }
}
