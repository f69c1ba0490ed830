//! Lists what is under a folder, and finds there what no image may have.

use std::fs::{self, Metadata};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use cairn_os::files;

/// A hundred times as many as an image has.
const MAX_ENTRIES: usize = 200_000;
/// With interpreters.
const SHELLS: &[&str] = &["ash", "bash", "busybox", "dash", "ksh", "perl", "python3", "sh", "zsh"];
const LOGINS: &[&str] = &["agetty", "getty", "login", "ssh", "sshd", "su", "sudo", "sulogin"];
const MANAGERS: &[&str] = &["apt", "apt-get", "dpkg", "init", "rpm", "systemctl", "systemd"];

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

/// Fails if the tree has a program through which a person could act on the node, or a script that expects one.
pub fn no_way_in(folder: &Path) -> Result<()> {
    for (path, metadata) in list(folder)?.into_iter().filter(|(_, metadata)| !metadata.is_dir()) {
        let path = folder.join(path);
        let is_script = || files::starts_with(&path, b"#!").with_context(|| format!("cannot read {}", path.display()));
        if SHELLS.iter().chain(LOGINS).chain(MANAGERS).any(|name| path.ends_with(name))
            || (metadata.is_file() && metadata.permissions().mode() & 0o111 != 0 && is_script()?)
        {
            bail!("the image may have no shell, script, login or manager; leave out {}", path.display());
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_or_a_script_anywhere_is_refused() {
        for (path, content) in [("usr/bin/dash", "\x7fELF"), ("opt/deep/tool", "#!/bin/sh")] {
            let root = tempfile::tempdir().unwrap();
            files::write(&root.path().join("usr/bin/mount"), "\x7fELF", 0o755).unwrap();
            no_way_in(root.path()).unwrap();
            files::write(&root.path().join(path), content, 0o755).unwrap();
            assert!(no_way_in(root.path()).unwrap_err().to_string().contains(path));
        }
    }
}
