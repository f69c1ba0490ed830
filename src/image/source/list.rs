//! Which files `cairn` carries. It is part of `build.rs`, not of the library.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io};

/// The files at and under `paths`, sorted and relative to `root`. In a checkout, only those that git tracks:
/// a key that was left in it must not end up in a program.
pub fn list(root: &Path, paths: &[&str]) -> io::Result<Vec<PathBuf>> {
    // Cargo marks the checkouts of `cargo install --git`. Nobody works in those, and the machine may have no git.
    let is_working_copy = root.join(".git").exists() && !root.join(".cargo-ok").exists();
    let mut files = Vec::new();
    if is_working_copy {
        files = tracked(root, paths)?;
    } else {
        paths.iter().try_for_each(|path| walk(root, Path::new(path), &mut files))?;
    }
    files.retain(|path| root.join(path).is_file());
    files.sort();
    // git lists a file with a merge conflict once for each side.
    files.dedup();
    Ok(files)
}

fn tracked(root: &Path, paths: &[&str]) -> io::Result<Vec<PathBuf>> {
    let failed = |cause: &dyn std::fmt::Display| io::Error::other(format!("git cannot list the source: {cause}"));
    let mut git = Command::new("git");
    // With the folder named, git also serves a user who does not own it, as under sudo.
    git.current_dir(root).args(["--git-dir=.git", "ls-files", "-z", "--"]).args(paths);
    let listed = git.output().map_err(|error| failed(&error))?;
    if !listed.status.success() {
        return Err(failed(&String::from_utf8_lossy(&listed.stderr).trim()));
    }
    Ok(listed.stdout.split(|byte| *byte == 0).map(|name| OsStr::from_bytes(name).into()).collect())
}

fn walk(root: &Path, path: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    if !root.join(path).is_dir() {
        files.push(path.to_owned());
        return Ok(());
    }
    fs::read_dir(root.join(path))?.try_for_each(|entry| walk(root, &path.join(entry?.file_name()), files))
}
