//! Bounded reads and atomic writes.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_model::Invalid;
use tempfile::NamedTempFile;

pub const PUBLIC: u32 = 0o644;
pub const SECRET: u32 = 0o600;

/// Reads a whole file, unless it is longer than `limit` bytes.
pub fn read(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    if bytes.len() > limit {
        let path = path.display();
        return Err(Invalid(format!("{path} is over the limit of {limit} bytes")).into());
    }
    Ok(bytes)
}

/// Like [`read`], but a file that does not exist is `None`. An unreadable one is still an error.
pub fn read_optional(path: &Path, limit: usize) -> Result<Option<Vec<u8>>> {
    match fs::metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        _ => read(path, limit).map(Some),
    }
}

pub fn starts_with(path: &Path, magic: &[u8]) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(magic.len() as u64).read_to_end(&mut start)?;
    Ok(start == magic)
}

/// Replaces a file so that a crash leaves the old content or the new. Makes its folder if need be.
pub fn write(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    write_with(path, content.as_ref(), mode, |_| Ok(()))
}

/// Like [`write`], but the file passes through `prepare` before it takes its name.
pub fn write_with(path: &Path, content: &[u8], mode: u32, prepare: impl FnOnce(&File) -> io::Result<()>) -> Result<()> {
    place(path, content, mode, |file| {
        prepare(file.as_file())?;
        Ok(file.persist(path)?)
    })
}

/// Like [`write`], but fails if the file exists.
pub fn create(path: &Path, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
    place(path, content.as_ref(), mode, |file| Ok(file.persist_noclobber(path)?))
}

/// A file that does not exist is no error.
pub fn remove(path: &Path) -> Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other.with_context(|| format!("cannot delete {}", path.display())),
    }
}

/// What a folder holds, in order. One that cannot be read holds nothing.
pub fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Parses an `--output` that names a folder.
pub fn output_folder(named: &str) -> Result<PathBuf, Invalid> {
    if named == "-" {
        return Err(Invalid("a folder cannot go to standard output; for one named -, write ./-".into()));
    }
    Ok(named.into())
}

fn place(path: &Path, content: &[u8], mode: u32, rename: impl FnOnce(NamedTempFile) -> io::Result<File>) -> Result<()> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
    let folder = folder.unwrap_or(Path::new("."));
    let attempt = || {
        fs::create_dir_all(folder)?;
        let mut file = NamedTempFile::new_in(folder)?;
        file.write_all(content)?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        rename(file)?;
        File::open(folder)?.sync_all()
    };
    tracing::trace!("writing {}", path.display());
    attempt().with_context(|| format!("cannot write {}", path.display()))?;
    tracing::trace!("wrote {}", path.display());
    Ok(())
}
