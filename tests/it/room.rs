//! A state disk with no blocks or no inodes left: a real ext4, in a mount namespace of the test's own.
//!
//! The paths are those of Kubernetes 1.37's kubelet and of containerd 2.4.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use cairn_host::state_disk::room::{Pods, keep_reserve, make_room};
use cairn_os::{files, program};
use nix::fcntl::{FallocateFlags, fallocate};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use nix::sched::{CloneFlags, unshare};
use tempfile::TempDir;

const EMPTY_DIR: &str = "lib/kubelet/pods/hog/volumes/kubernetes.io~empty-dir/data";
const SNAPSHOTS: &str = "lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots";
/// Another pod's emptyDir and log, an image's layer, a volume and etcd's data.
const KEPT: [&str; 5] = [
    "lib/kubelet/pods/other/volumes/kubernetes.io~empty-dir/data/file",
    "log/pods/shop_other_uid/main/0.log",
    "lib/containerd/io.containerd.snapshotter.v1.overlayfs/snapshots/1/fs/program",
    "lib/cairn/volumes/claim.ext4",
    "lib/etcd/member/snap/db",
];

struct Disk(TempDir);

impl Disk {
    /// It has no reserve, like one that a release before the reserve has filled.
    fn new() -> Self {
        let (disk, none) = (Self(TempDir::new().unwrap()), None::<&str>);
        unshare(CloneFlags::CLONE_NEWNS).unwrap();
        mount(none, "/", none, MsFlags::MS_PRIVATE | MsFlags::MS_REC, none).unwrap();
        let image = disk.0.path().join("image");
        File::create(&image).unwrap().set_len(128 << 20).unwrap();
        let layout = ["-q", "-b", "4096", "-I", "4096", "-i", "32768", "-m", "1"];
        program::output(Command::new("/usr/sbin/mkfs.ext4").args(layout).arg(&image)).unwrap();
        fs::create_dir(disk.var()).unwrap();
        program::output(Command::new("mount").args(["-o", "loop,noinit_itable"]).arg(image).arg(disk.var())).unwrap();
        for path in KEPT {
            files::write(&disk.var().join(path), "kept", files::PUBLIC).unwrap();
        }
        disk.folder(&format!("{SNAPSHOTS}/1/work"));
        disk
    }

    fn var(&self) -> PathBuf {
        self.0.path().join("var")
    }

    fn folder(&self, path: &str) -> PathBuf {
        fs::create_dir_all(self.var().join(path)).unwrap();
        self.var().join(path)
    }

    /// As the services do when they start.
    fn write_some(&self) -> io::Result<()> {
        let folder = TempDir::new_in(self.var())?;
        (0..64).try_for_each(|number| {
            let mut file = File::create(folder.path().join(number.to_string()))?;
            file.write_all(&[1; 32 << 10]).and_then(|()| file.sync_all())
        })
    }

    #[track_caller]
    fn assert_recovers(&self, pods: Pods) {
        assert_eq!(self.write_some().unwrap_err().kind(), io::ErrorKind::StorageFull);
        assert!(make_room(&self.var(), pods).unwrap());
        self.write_some().unwrap();
        for path in KEPT {
            assert_eq!(fs::read_to_string(self.var().join(path)).unwrap(), "kept");
        }
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = umount2(&self.var(), MntFlags::MNT_DETACH);
    }
}

fn take_blocks(file: &Path) {
    let file = File::create(file).unwrap();
    for size in (12..28).rev().map(|bits| 1 << bits) {
        while fallocate(&file, FallocateFlags::empty(), file.metadata().unwrap().len().cast_signed(), size).is_ok() {}
    }
}

/// With folders, each inside the last, far deeper than a path may be long.
fn take_inodes(top: &Path) {
    let mut folder = File::open(top).unwrap();
    loop {
        let next = format!("/proc/self/fd/{}/deeper", folder.as_raw_fd());
        if fs::create_dir(&next).is_err() {
            return;
        }
        folder = File::open(next).unwrap();
    }
}

#[test]
fn whatever_a_pod_fills_is_freed_each_time_and_nothing_else_is() {
    let disk = Disk::new();
    disk.folder(&format!("{SNAPSHOTS}/2/work/work"));
    symlink(disk.var().join("lib/etcd"), disk.folder(EMPTY_DIR).join("link")).unwrap();
    for place in [
        EMPTY_DIR,
        &format!("{SNAPSHOTS}/2/fs"),
        "log/pods/shop_hog_uid/main",
        "lib/kubelet/pods/hog/containers/main",
        "lib/containerd/io.containerd.grpc.v1.cri/containers/id/volumes",
        "lib/containerd/io.containerd.grpc.v1.cri/sandboxes/id",
        "lib/containerd/io.containerd.content.v1.content/ingest",
    ] {
        take_blocks(&disk.folder(place).join("large"));
        disk.assert_recovers(Pods::NotStarted);
        assert!(disk.var().join(place).is_dir());
    }
    take_blocks(&disk.var().join("lib/kubelet/pods/hog/etc-hosts"));
    disk.assert_recovers(Pods::NotStarted);
}

#[test]
fn a_disk_without_inodes_is_freed_each_time() {
    let disk = Disk::new();
    for _ in 0..2 {
        take_inodes(&disk.folder(EMPTY_DIR));
        disk.assert_recovers(Pods::NotStarted);
        keep_reserve(&disk.var()).unwrap();
    }
}

#[test]
fn the_reserve_gives_room_where_nothing_may_be_deleted_and_comes_back() {
    let disk = Disk::new();
    // Running pods keep their files, as when only the agent starts again.
    for (place, pods) in [("lib/host-path", Pods::NotStarted), (EMPTY_DIR, Pods::MayRun)] {
        keep_reserve(&disk.var()).unwrap();
        let large = disk.folder(place).join("large");
        take_blocks(&large);
        disk.assert_recovers(pods);
        keep_reserve(&disk.var()).unwrap();
        disk.write_some().unwrap();
        fs::remove_file(large).unwrap();
        nix::unistd::syncfs(File::open(disk.var()).unwrap()).unwrap();
    }
    keep_reserve(&disk.var()).unwrap();
    take_inodes(&disk.folder("lib/host-path"));
    disk.assert_recovers(Pods::NotStarted);
}

#[test]
fn the_reserve_goes_before_the_data_of_a_pod_that_did_not_fill_the_disk() {
    let disk = Disk::new();
    keep_reserve(&disk.var()).unwrap();
    let kept = disk.folder(EMPTY_DIR).join("kept");
    let total = cairn_host::volume_file::space(&disk.var()).unwrap().total;
    fallocate(File::create(&kept).unwrap(), FallocateFlags::empty(), 0, (total / 5).cast_signed()).unwrap();
    take_blocks(&disk.folder("lib/host-path").join("large"));
    disk.assert_recovers(Pods::NotStarted);
    assert!(kept.exists());
}

#[test]
fn a_disk_with_room_is_left_alone() {
    let disk = Disk::new();
    let large = disk.folder(EMPTY_DIR).join("large");
    let free = cairn_host::volume_file::space(&disk.var()).unwrap().available;
    fallocate(File::create(&large).unwrap(), FallocateFlags::empty(), 0, (free / 10 * 9).cast_signed()).unwrap();
    assert!(!make_room(&disk.var(), Pods::NotStarted).unwrap());
    assert!(large.exists());
}
