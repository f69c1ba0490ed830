//! Finds, measures and empties the folders that pods have written to. No pod may be running.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// An amount of room on a file system.
#[derive(Clone, Copy, Default)]
pub struct Amount {
    pub bytes: u64,
    pub inodes: u64,
}

/// What exists of a path in which `*` stands for any one name.
pub fn find(root: &Path, pattern: &str) -> Vec<PathBuf> {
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

/// What [`clear`] would free.
pub fn measure(path: &Path) -> io::Result<Amount> {
    let mut amount = Amount::default();
    walk(path, |path| {
        amount.bytes += fs::symlink_metadata(path)?.blocks() * 512;
        amount.inodes += 1;
        Ok(())
    })?;
    Ok(amount)
}

/// Deletes a file, or all that is in a folder. The folder stays, with its owner and mode.
pub fn clear(path: &Path) -> io::Result<()> {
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
