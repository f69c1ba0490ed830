//! Files of the repository, built in so that `cairn` needs no checkout.

use std::path::Path;

use anyhow::Result;
use cairn_os::files;

/// Paths and contents.
type Recipe = &'static [(&'static str, &'static str)];

macro_rules! embed {
    ($($folder:literal / $name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!("../../", $folder, "/", $name)))),*]
    };
}

/// All that `scripts/dist` reads, from `source/build.rs`. Empty in the programs of `make dist`, which come as a pair.
pub static SOURCE: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/source.rs"));

/// What fetches the pinned packages, and compiles the Go programs.
pub const SCRIPTS: Recipe = embed![
    "." / "image.lock",
    "." / "mkosi/go/addons/main.go",
    "." / "mkosi/go/containerd/main.go",
    "." / "mkosi/go/etcd-1.35.mod",
    "." / "mkosi/go/etcd-1.35.sum",
    "." / "mkosi/go/etcd-1.36.mod",
    "." / "mkosi/go/etcd-1.36.sum",
    "." / "mkosi/go/go.mod",
    "." / "mkosi/go/go.sum",
    "." / "mkosi/go/kubernetes-1.35.mod",
    "." / "mkosi/go/kubernetes-1.35.sum",
    "." / "mkosi/go/kubernetes-1.36.mod",
    "." / "mkosi/go/kubernetes-1.36.sum",
    "." / "mkosi/go/kubernetes/main.go",
    "." / "mkosi/packages/backports",
    "." / "mkosi/packages/go",
    "." / "mkosi/packages/image",
    "." / "mkosi/packages/tools",
    "." / "scripts/compile",
    "." / "scripts/debian-fetch",
    "." / "scripts/debian-resolve",
    "." / "scripts/debian-root",
    "." / "scripts/debian-sources",
    "." / "scripts/go",
    "." / "scripts/go-build",
    "." / "scripts/go-compile",
    "." / "scripts/go-root",
];

/// The module files that pin Kubernetes and etcd, for each minor version from the newest.
pub const RELEASES: [(&str, &str); 3] = [
    (include_str!("../../mkosi/go/go.mod"), include_str!("../../mkosi/go/go.mod")),
    (include_str!("../../mkosi/go/kubernetes-1.36.mod"), include_str!("../../mkosi/go/etcd-1.36.mod")),
    (include_str!("../../mkosi/go/kubernetes-1.35.mod"), include_str!("../../mkosi/go/etcd-1.35.mod")),
];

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
    "initramfs" / "on-demand-modules",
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

/// Scripts are made executable.
pub fn write(recipe: &[(&str, impl AsRef<[u8]>)], folder: &Path) -> Result<()> {
    recipe.iter().try_for_each(|(path, content)| {
        let mode = if content.as_ref().starts_with(b"#!/") { EXECUTABLE } else { files::PUBLIC };
        files::write(&folder.join(path), content, mode)
    })
}
