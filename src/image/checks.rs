//! What no image may have.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use cairn_os::files;

use crate::tree::list;

/// With interpreters.
const SHELLS: &[&str] = &["ash", "bash", "busybox", "dash", "ksh", "perl", "python3", "sh", "zsh"];
const LOGINS: &[&str] = &["agetty", "getty", "login", "ssh", "sshd", "su", "sudo", "sulogin"];
const MANAGERS: &[&str] = &["apt", "apt-get", "dpkg", "init", "rpm", "systemctl", "systemd"];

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
