//! The files of `mkosi/` and `initramfs/`, built in so that `cairn image build` needs no checkout.

use std::path::Path;

use anyhow::Result;
use cairn_os::files;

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
    "initramfs" / "platform-boot-modules",
    "initramfs" / "platform-root-modules",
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

/// What makes a systemd image a node, without the programs.
pub const INCLUDE: Recipe = embed![
    "mkosi/include" / "mkosi.conf",
    "mkosi/include" / "mkosi.extra/usr/lib/systemd/journald.conf.d/50-cairn.conf",
    "mkosi/include" / "mkosi.extra/usr/lib/systemd/network/00-cairn.link",
    "mkosi/include" / "mkosi.extra/usr/lib/systemd/network/00-cairn.network",
    "mkosi/include" / "mkosi.extra/usr/lib/systemd/networkd.conf.d/50-cairn.conf",
    "mkosi/include" / "mkosi.extra/usr/lib/systemd/system-preset/10-cairn.preset",
    "mkosi/include" / "mkosi.extra/usr/lib/systemd/system/cairn-containerd.service",
    "mkosi/include" / "mkosi.extra/usr/lib/systemd/system/cairn-firewall.service",
    "mkosi/include" / "mkosi.extra/usr/lib/systemd/system/cairn-kubelet.service",
    "mkosi/include" / "mkosi.extra/usr/lib/systemd/system/cairn-pods.service",
    "mkosi/include" / "mkosi.extra/usr/lib/systemd/system/cairnd.service",
    "mkosi/include" / "mkosi.extra/usr/lib/systemd/system/cri-containerd-.scope.d/50-cairn.conf",
    "mkosi/include" / "mkosi.extra/usr/lib/systemd/system/etc-cni.mount",
    "mkosi/include" / "mkosi.extra/usr/lib/systemd/system/etc-kubernetes.mount",
    "mkosi/include" / "mkosi.extra/usr/lib/udev/rules.d/56-cairn.rules",
    "mkosi/include" / "mkosi.postinst",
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
