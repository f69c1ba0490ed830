//! Keeps a full state disk from holding a node down.
//!
//! The kubelet frees room by evicting pods, but the agent, containerd, etcd and the kubelet need some to start.
//! ext4's reserved blocks do not give it: a pod that runs as root may use them, and no inodes are reserved.

use std::cmp::Reverse;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::sys::statvfs::statvfs;

/// What the services need to start.
const NEEDED: Amount = Amount { bytes: 256 << 20, inodes: 1024 };
/// Holds that much for a disk that is full of what may not be deleted, such as images.
const RESERVE: &str = "reserve";
const RESERVED_BLOCKS: &str = "blocks";

/// Unfinished pulls, and the files of containers that have ended. Nothing uses them again after a reboot.
const LEFTOVERS: [&str; 4] = [
    "lib/containerd/io.containerd.content.v1.content/ingest",
    "lib/containerd/io.containerd.grpc.v1.cri/containers/*/volumes",
    "lib/containerd/io.containerd.grpc.v1.cri/sandboxes/*",
    "lib/kubelet/pods/*/etc-hosts",
];
const SNAPSHOTS: &str = "lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots/*";
/// What an eviction deletes too: emptyDirs, termination messages and logs.
const POD_DATA: [&str; 3] =
    ["lib/kubelet/pods/*/volumes/kubernetes.io~empty-dir/*", "lib/kubelet/pods/*/containers/*", "log/pods/*/*"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pods {
    /// None has run in this boot.
    NotStarted,
    MayRun,
}

/// Frees what the services need to start, if the disk lacks it, and says whether it did lack it.
pub fn make_room(volume: &Path, pods: Pods) -> Result<bool> {
    if !Room::of(volume)?.is_short() {
        return Ok(false);
    }
    let mut candidates = find(volume, RESERVE);
    if pods == Pods::NotStarted {
        clear(volume, &leftovers(volume))?;
        candidates.extend(POD_DATA.iter().flat_map(|pattern| find(volume, pattern)));
    }
    let mut room = Room::of(volume)?;
    if !room.is_short() {
        return Ok(true);
    }
    let measured = |path: PathBuf| Some((measure(&path).ok()?, path));
    let mut candidates: Vec<_> = candidates.into_iter().filter_map(measured).collect();
    // What has evidently filled the disk goes first. Other pods' data goes only if the reserve is not enough.
    while room.is_short() && !candidates.is_empty() {
        let lacking = |amount: &Amount| if room.lacks_blocks() { amount.bytes } else { amount.inodes };
        candidates.sort_by_key(|(size, path)| {
            Reverse((lacking(size) > lacking(&room.total) / 2, *path == volume.join(RESERVE), lacking(size)))
        });
        let (size, path) = candidates.remove(0);
        tracing::warn!("deleting {} MiB in {} files from {}", size.bytes >> 20, size.inodes, path.display());
        clear(volume, &[path])?;
        room = Room::of(volume)?;
    }
    Ok(true)
}

/// Sets the reserve aside, unless it is there or the disk has too little to spare.
pub fn keep_reserve(volume: &Path) -> Result<()> {
    let (folder, room) = (volume.join(RESERVE), Room::of(volume)?);
    let needed = room.needed();
    let is_whole = fs::metadata(folder.join(RESERVED_BLOCKS)).is_ok_and(|file| file.len() >= needed.bytes);
    if is_whole || !room.can_spare(needed) {
        return Ok(());
    }
    fs::create_dir_all(&folder)?;
    for number in 0..needed.inodes {
        File::create(folder.join(number.to_string()))?;
    }
    let blocks = File::create(folder.join(RESERVED_BLOCKS))?;
    fallocate(&blocks, FallocateFlags::empty(), 0, needed.bytes.try_into()?)?;
    Ok(blocks.sync_all()?)
}

fn leftovers(volume: &Path) -> Vec<PathBuf> {
    // overlayfs makes `work/work` when it mounts a snapshot for writing, so only a container's own layer has it.
    // containerd unpacks an image's layers without such a mount.
    let layers = find(volume, SNAPSHOTS).into_iter().filter(|snapshot| snapshot.join("work/work").is_dir());
    let others = LEFTOVERS.iter().flat_map(|pattern| find(volume, pattern));
    layers.map(|snapshot| snapshot.join("fs")).chain(others).collect()
}

fn clear(volume: &Path, paths: &[PathBuf]) -> Result<()> {
    for path in paths {
        if let Err(error) = empty(path) {
            tracing::warn!("cannot empty {}: {error}", path.display());
        }
    }
    // ext4 hands freed blocks out again only once its journal has the deletion.
    Ok(nix::unistd::syncfs(File::open(volume)?)?)
}

/// An amount of room on a file system.
#[derive(Clone, Copy, Default)]
struct Amount {
    bytes: u64,
    inodes: u64,
}

struct Room {
    total: Amount,
    free: Amount,
}

impl Room {
    fn of(volume: &Path) -> Result<Self> {
        let found = statvfs(volume).context("cannot measure the state disk")?;
        Ok(Self {
            total: Amount { bytes: found.blocks() * found.fragment_size(), inodes: found.files() },
            free: Amount { bytes: found.blocks_free() * found.fragment_size(), inodes: found.files_free() },
        })
    }

    /// At most half of what the kubelet keeps free, so nothing is deleted from a disk that it would have left alone.
    fn needed(&self) -> Amount {
        Amount { bytes: NEEDED.bytes.min(self.total.bytes / 20), inodes: NEEDED.inodes.min(self.total.inodes / 40) }
    }

    fn lacks_blocks(&self) -> bool {
        self.free.bytes < self.needed().bytes
    }

    fn is_short(&self) -> bool {
        self.lacks_blocks() || self.free.inodes < self.needed().inodes
    }

    /// The kubelet evicts pods when under 15% is free, and the reserve must not be what makes it.
    fn can_spare(&self, amount: Amount) -> bool {
        self.free.bytes >= amount.bytes + self.total.bytes / 6
            && self.free.inodes >= amount.inodes + self.total.inodes / 6
    }
}

/// What exists of a path in which `*` stands for any one name.
fn find(root: &Path, pattern: &str) -> Vec<PathBuf> {
    let mut found = vec![root.to_owned()];
    for part in pattern.split('/') {
        found = match part {
            "*" => found.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path()).collect(),
            name => found.iter().map(|folder| folder.join(name)).collect(),
        };
        found.retain(|path| fs::symlink_metadata(path).is_ok_and(|found| !found.is_symlink()));
    }
    found
}

/// What [`empty`] would free.
fn measure(path: &Path) -> io::Result<Amount> {
    let mut amount = Amount::default();
    walk(path, |path| {
        amount.bytes += fs::symlink_metadata(path)?.blocks() * 512;
        amount.inodes += 1;
        Ok(())
    })?;
    Ok(amount)
}

/// Deletes a file, or all that is in a folder. The folder stays, with its owner and mode. No pod may be running.
fn empty(path: &Path) -> io::Result<()> {
    walk(path, |path| if fs::symlink_metadata(path)?.is_dir() { fs::remove_dir(path) } else { fs::remove_file(path) })
}

/// Visits a file, or all that is in a folder, each folder after its content. It follows no link.
///
/// A pod can nest folders deeper than any path, stack or table of open files reaches, so `fs::remove_dir_all` would
/// fail. This keeps one folder open, and climbs back by `..`.
fn walk(top: &Path, mut visit: impl FnMut(&Path) -> io::Result<()>) -> io::Result<()> {
    if !top.is_dir() {
        return visit(top);
    }
    let mut folder = File::open(top)?;
    // For each level down to `folder`, the folders there that are not yet visited.
    let mut levels = vec![visit_files(&folder, &mut visit)?];
    loop {
        if let Some(name) = levels.last().and_then(|names| names.last()) {
            folder = File::open(short_path(&folder).join(name))?;
            levels.push(visit_files(&folder, &mut visit)?);
            continue;
        }
        levels.pop();
        let Some(name) = levels.last_mut().and_then(Vec::pop) else { return Ok(()) };
        folder = File::open(short_path(&folder).join(".."))?;
        visit(&short_path(&folder).join(name))?;
    }
}

/// Returns the names of the folders, which it leaves out.
fn visit_files(folder: &File, visit: &mut impl FnMut(&Path) -> io::Result<()>) -> io::Result<Vec<OsString>> {
    let mut folders = Vec::new();
    for entry in fs::read_dir(short_path(folder))? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            folders.push(entry.file_name());
        } else {
            visit(&entry.path())?;
        }
    }
    Ok(folders)
}

fn short_path(folder: &File) -> PathBuf {
    format!("/proc/self/fd/{}", folder.as_raw_fd()).into()
}
