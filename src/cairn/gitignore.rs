//! Keeps private keys out of git, by adding to `.gitignore` and never taking from it.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use cairn_model::Invalid;
use cairn_os::files;

use super::input::MAX_FILE_BYTES;
use super::workspace::CLUSTER_FILE;

pub const FILE: &str = ".gitignore";
/// The last is a file that was being written during a crash.
const IN_A_WORKSPACE: [&str; 8] =
    ["/secrets", "/operators", "/operator.toml", "/kubeconfig", "/cairn.conf", "/backups", "/logs", "/.tmp*"];

/// All that Cairn keeps in a workspace and that is not public.
pub fn cover_workspace(folder: &Path) -> Result<()> {
    add(folder, &IN_A_WORKSPACE.map(str::as_bytes))
}

/// One file, if it is in a repository, or in a workspace, which may become one.
pub fn cover_file(file: &Path) -> Result<()> {
    let (Some(folder), Some(name)) = (file.parent(), file.file_name()) else { return Ok(()) };
    if !is_in_repository(folder) && !folder.ancestors().any(|above| above.join(CLUSTER_FILE).exists()) {
        return Ok(());
    }
    let mut pattern = vec![b'/'];
    for &byte in name.as_bytes() {
        match byte {
            // A pattern is one line, so only a wildcard can match these.
            b'\n' | b'\r' => pattern.push(b'?'),
            b'\\' | b'*' | b'?' | b'[' | b' ' => pattern.extend([b'\\', byte]),
            _ => pattern.push(byte),
        }
    }
    add(folder, &[&pattern])
}

pub fn is_in_repository(folder: &Path) -> bool {
    folder.ancestors().any(|above| above.join(".git").exists())
}

fn add(folder: &Path, patterns: &[&[u8]]) -> Result<()> {
    let path = folder.join(FILE);
    let unread = format!("git does not read {}, since it is not a regular file; make it one", path.display());
    ensure!(fs::symlink_metadata(&path).map_or(true, |found| found.is_file()), Invalid(unread));
    let text = if path.exists() { files::read(&path, MAX_FILE_BYTES)? } else { Vec::new() };

    // The last line that matches decides, so a line counts only if no `!` follows it.
    let lines = text.rsplit(|byte| *byte == b'\n').map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    let in_force: Vec<&[u8]> = lines.take_while(|line| !line.starts_with(b"!")).collect();
    let missing: Vec<&[u8]> = patterns.iter().copied().filter(|pattern| !in_force.contains(pattern)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let start: &[u8] = if text.is_empty() || text.ends_with(b"\n") { b"" } else { b"\n" };
    let added = [start, &missing.join(&b'\n'), b"\n"].concat();
    let appended = File::options().create(true).append(true).open(&path).and_then(|mut file| file.write_all(&added));
    appended.with_context(|| format!("cannot keep the keys out of git, since {} cannot be written", path.display()))
}
