//! The images that the scenario needs beside that of `make image`. They are kept in the cache.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::Command;

use cairn_image::cache;
use cairn_image::go::Release;
use cairn_os::{files, program};

use crate::vm::boot_image::build;
use crate::vm::cluster::UP_TIME;
use crate::vm::lab::Running;

/// The minor version before the default.
pub fn old_release() -> Release {
    Release::all()[1]
}

pub fn old() -> PathBuf {
    of(old_release())
}

pub fn of(release: Release) -> PathBuf {
    built(release.series(), release, &[])
}

/// Another image with the old Kubernetes, which a worker may boot both before and after the upgrade.
pub fn spare() -> PathBuf {
    files::write(&folder().join("files/opt/spare"), "", files::PUBLIC).unwrap();
    built("spare", old_release(), &["--files=files"])
}

/// The spare one, with a root that fails dm-verity.
pub fn unbootable() -> PathBuf {
    let (whole, path) = (spare().join("cairn.raw"), folder().join("unbootable.raw"));
    program::output(Command::new("cp").arg("--sparse=always").arg(whole).arg(&path)).unwrap();
    let table = gpt::GptConfig::new().writable(false).open(&path).unwrap();
    let root = table.partitions().values().find(|partition| partition.name == "cairn-root-a").unwrap();
    File::options().write(true).open(&path).unwrap().write_all_at(b"changed", root.first_lba * 512).unwrap();
    path
}

/// It is assembled again only if the agent or the recipe has changed.
fn built(name: &str, release: Release, flags: &[&str]) -> PathBuf {
    Running::start(build(&folder(), name).args(flags).args(["--kubernetes", release.series()])).finish(UP_TIME).text();
    folder().join(name)
}

fn folder() -> PathBuf {
    let folder = cache::dir().join("upgrade-images");
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

#[test]
#[ignore = "needs `make image`, and compiles another Kubernetes"]
fn they_have_the_old_kubernetes_and_roots_of_their_own() {
    let [old, spare] = [old(), unbootable()].map(|path| cairn_image::measure::measure(&path).unwrap());
    assert_ne!(old.measurements.cmdline, spare.measurements.cmdline);
    assert_eq!([old, spare].map(|image| image.kubernetes.unwrap().version), [old_release().kubernetes; 2]);
}
