//! What a build refuses to put in an image.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail};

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

/// 64 bits, little-endian.
const ELF_MAGIC: &[u8] = b"\x7fELF\x02\x01";
const MACHINE_X86_64: u16 = 62;
const SEGMENT_HEADER_BYTES: usize = 56;
const SEGMENT_INTERPRETER: u32 = 3;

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
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(2).read_to_end(&mut start));
    read.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(start == b"#!")
}

/// The agent runs in the initramfs, which has no libraries. An error completes the sentence "the agent ...".
pub fn static_program(file: &[u8]) -> Result<(), &'static str> {
    match segment_types(file) {
        None => Err("is not an x86-64 Linux program"),
        Some(types) if types.contains(&SEGMENT_INTERPRETER) => Err("is not statically linked"),
        Some(_) => Ok(()),
    }
}

fn segment_types(file: &[u8]) -> Option<Vec<u32>> {
    fn field<const N: usize>(bytes: &[u8], offset: usize) -> Option<[u8; N]> {
        bytes.get(offset..)?.first_chunk().copied()
    }
    if !file.starts_with(ELF_MAGIC) || u16::from_le_bytes(field(file, 18)?) != MACHINE_X86_64 {
        return None;
    }
    let start = usize::try_from(u64::from_le_bytes(field(file, 32)?)).ok()?;
    let count = usize::from(u16::from_le_bytes(field(file, 56)?));
    let headers = file.get(start..)?.get(..count * SEGMENT_HEADER_BYTES).filter(|headers| !headers.is_empty())?;
    headers.chunks(SEGMENT_HEADER_BYTES).map(|header| field(header, 0).map(u32::from_le_bytes)).collect()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use cairn_os::files;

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

    #[test]
    fn only_a_whole_static_program_is_an_agent() {
        let dynamic = fs::read("/bin/sh").unwrap();
        assert_eq!(static_program(&dynamic), Err("is not statically linked"));
        for length in 0..200 {
            assert_eq!(static_program(&dynamic[..length]), Err("is not an x86-64 Linux program"));
        }
    }
}
