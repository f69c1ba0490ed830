//! Lists what is under a folder.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

/// A hundred times as many as an image has.
const MAX_ENTRIES: usize = 200_000;

/// Paths relative to `top`, sorted, so that a folder comes before its content. Symbolic links are not followed.
pub fn list(top: &Path) -> Result<Vec<(PathBuf, Metadata)>> {
    let (mut found, mut folders) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        let unreadable = || format!("cannot read the folder {}", top.join(&folder).display());
        for entry in fs::read_dir(top.join(&folder)).with_context(unreadable)? {
            let entry = entry.with_context(unreadable)?;
            let (path, metadata) = (folder.join(entry.file_name()), entry.metadata().with_context(unreadable)?);
            if metadata.is_dir() {
                folders.push(path.clone());
            }
            found.push((path, metadata));
            ensure!(found.len() <= MAX_ENTRIES, "{} holds over {MAX_ENTRIES} files", top.display());
        }
    }
    found.sort_by(|a, b| a.0.cmp(&b.0));
    Ok(found)
}
