//! Folders that are slow to make and are kept between runs, outside any checkout.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

/// `$CAIRN_CACHE`, or else `cairn` in the user's cache folder. The Makefile has the same rule.
pub fn dir() -> PathBuf {
    let variable = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user_cache = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    let dir = variable("CAIRN_CACHE").unwrap_or_else(|| user_cache().unwrap_or_else(|| ".cache".into()).join("cairn"));
    std::path::absolute(&dir).unwrap_or(dir)
}

/// The folder that `fill` makes from `inputs`. It appears whole or not at all, and other processes wait for it.
pub fn folder(name: &str, inputs: impl AsRef<[u8]>, fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    folder_in(&dir(), name, inputs.as_ref(), fill)
}

/// Where [`folder`] is, once it is made.
pub(super) fn path(cache: &Path, name: &str, inputs: impl AsRef<[u8]>) -> PathBuf {
    cache.join(format!("{name}-{:.16}", hex::encode(Sha256::digest(inputs))))
}

/// Whether a folder of this name was made, from any inputs.
pub(super) fn has_any(name: &str) -> bool {
    let (prefix, entries) = (format!("{name}-"), fs::read_dir(dir()).into_iter().flatten().flatten());
    let mut names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    names.any(|found| found.starts_with(&prefix) && !found.ends_with(".partial"))
}

fn folder_in(cache: &Path, name: &str, inputs: &[u8], fill: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let folder = path(cache, name, inputs);
    if folder.exists() {
        return Ok(folder);
    }
    let unwritable = || format!("cannot write to the cache {}; set CAIRN_CACHE to another folder", cache.display());
    let _lock = lock(&cache.join(format!("{name}.lock"))).with_context(unwritable)?;
    if !folder.exists() {
        let partial = cache.join(format!("{name}.partial"));
        make_empty(&partial).with_context(unwritable)?;
        fill(&partial)?;
        fs::rename(&partial, &folder).with_context(unwritable)?;
    }
    Ok(folder)
}

/// Waits for an exclusive lock, which lasts until the file is dropped.
pub fn lock(path: &Path) -> std::io::Result<File> {
    path.parent().map(fs::create_dir_all).transpose()?;
    let file = File::create(path)?;
    file.lock()?;
    Ok(file)
}

/// Makes a folder, without what an interrupted run left in it.
pub fn make_empty(folder: &Path) -> std::io::Result<()> {
    if folder.exists() {
        fs::remove_dir_all(folder)?;
    }
    fs::create_dir_all(folder)
}

#[cfg(test)]
mod tests {
    use anyhow::bail;

    use super::*;

    #[test]
    fn a_folder_is_made_once_for_each_input() {
        let cache = tempfile::tempdir().unwrap();
        let first = folder_in(cache.path(), "x", b"1", |_| Ok(())).unwrap();
        assert_eq!(folder_in(cache.path(), "x", b"1", |_| bail!("made again")).unwrap(), first);
        assert_ne!(folder_in(cache.path(), "x", b"2", |_| Ok(())).unwrap(), first);
    }

    #[test]
    fn a_failed_attempt_leaves_nothing_for_the_next() {
        let cache = tempfile::tempdir().unwrap();
        let failed = folder_in(cache.path(), "x", b"1", |folder| {
            fs::write(folder.join("half"), "")?;
            bail!("interrupted")
        });
        assert!(failed.is_err());
        let folder = folder_in(cache.path(), "x", b"1", |folder| Ok(fs::write(folder.join("whole"), "")?)).unwrap();
        assert!(folder.join("whole").exists() && !folder.join("half").exists());
    }
}
