//! What a build refuses to put in an image.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use cairn_os::files;

/// Shells, interpreters, logins, service managers and package managers.
const FORBIDDEN: &[&str] = &[
    "agetty",
    "apt",
    "apt-get",
    "ash",
    "bash",
    "busybox",
    "dash",
    "dpkg",
    "getty",
    "init",
    "ksh",
    "login",
    "perl",
    "python3",
    "rpm",
    "sh",
    "ssh",
    "sshd",
    "su",
    "sudo",
    "sulogin",
    "systemctl",
    "systemd",
    "zsh",
];

/// Fails if the tree has a program through which a person could act on the node, or a script that expects one.
pub fn no_way_in(folder: &Path) -> Result<()> {
    for (path, metadata) in super::tree::list(folder)?.into_iter().filter(|(_, metadata)| !metadata.is_dir()) {
        let path = folder.join(path);
        if FORBIDDEN.iter().any(|name| path.ends_with(name))
            || (metadata.is_file() && metadata.permissions().mode() & 0o111 != 0 && is_script(&path)?)
        {
            bail!("the image may have no shell, script, login or manager; leave out {}", path.display());
        }
    }
    Ok(())
}

fn is_script(path: &Path) -> Result<bool> {
    files::starts_with(path, b"#!").with_context(|| format!("cannot read {}", path.display()))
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
