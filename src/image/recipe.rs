//! The files of `mkosi/` and `initramfs/`, built in so that `cairn image build` needs no checkout.

use std::path::Path;

use anyhow::Result;

use crate::host::files;

pub struct Recipe(&'static [(&'static str, &'static str)]);

macro_rules! embed {
    ($($folder:literal / $name:literal),* $(,)?) => {
        Recipe(&[$(($name, include_str!(concat!("../../", $folder, "/", $name)))),*])
    };
}

/// What mkosi is given.
pub const BASE: Recipe = embed![
    "mkosi" / "make-base",
    "mkosi" / "packages/image",
    "mkosi" / "mkosi.conf",
    "mkosi" / "mkosi.finalize",
    "mkosi" / "keep",
    "mkosi" / "etc/group",
    "mkosi" / "etc/hosts",
    "mkosi" / "etc/nsswitch.conf",
    "mkosi" / "etc/passwd",
    "initramfs" / "boot-modules",
    "initramfs" / "root-modules",
];

/// What turns mkosi's output and an agent into a disk.
pub const DISK: Recipe = embed![
    "mkosi" / "assemble",
    "mkosi" / "cmdline",
    "mkosi" / "loader.conf",
    "mkosi" / "repart/10-esp.conf",
    "mkosi" / "repart/20-root-a.conf",
    "mkosi" / "repart/21-verity-a.conf",
    "mkosi" / "repart/30-root-b.conf",
    "mkosi" / "repart/31-verity-b.conf",
];

pub const EXECUTABLE: u32 = 0o755;

impl Recipe {
    pub fn write_to(&self, folder: &Path) -> Result<()> {
        self.0.iter().try_for_each(|(name, text)| {
            files::write(&folder.join(name), text, if text.starts_with("#!") { EXECUTABLE } else { files::PUBLIC })
        })
    }

    /// Differs whenever a file does.
    pub fn fingerprint(&self) -> String {
        format!("{:?}", self.0)
    }
}
