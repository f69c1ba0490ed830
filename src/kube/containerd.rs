//! containerd's settings.

use anyhow::Result;

use super::{BASE_IMAGE, PAUSE_IMAGE};
use crate::host::files;

pub const SOCKET: &str = "/run/containerd/containerd.sock";
pub(super) const ENDPOINT: &str = "unix:///run/containerd/containerd.sock";
/// The pause and base images.
const SYSTEM_IMAGES: &str = "/usr/share/cairn/images.tar";
/// What `cairn image build --oci` adds. A line has an archive's path, and the names of its images.
const EXTRA_IMAGES: &str = "/usr/share/cairn/images.list";
const MAX_LIST_BYTES: usize = 1 << 20;

const SYSTEMD_RUNTIME: &str = r#"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { BinaryName = "/usr/bin/crun", SystemdCgroup = true }
"#;

/// With `systemd`, that makes the containers' cgroups.
pub fn configuration(systemd: bool) -> String {
    let common = toml::toml! {
        version = 2
        oom_score = (-999)
        disabled_plugins = [
            "io.containerd.internal.v1.opt",
            "io.containerd.snapshotter.v1.aufs",
            "io.containerd.snapshotter.v1.blockfile",
            "io.containerd.snapshotter.v1.btrfs",
            "io.containerd.snapshotter.v1.devmapper",
            "io.containerd.snapshotter.v1.zfs",
        ]

        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = PAUSE_IMAGE
        disable_apparmor = true

        [plugins."io.containerd.grpc.v1.cri".cni]
        bin_dir = "/usr/lib/cni"
    };
    format!("{common}{}", if systemd { SYSTEMD_RUNTIME } else { "" })
}

/// The arguments of `ctr` that import an archive, where `-` is standard input.
pub fn import_arguments(archive: &str) -> [&str; 5] {
    ["--namespace", "k8s.io", "images", "import", archive]
}

/// The runs of `ctr` that import the node's own images, and keep the kubelet from collecting them.
pub fn load_arguments() -> Result<Vec<Vec<String>>> {
    let extras = files::read_optional(EXTRA_IMAGES.as_ref(), MAX_LIST_BYTES)?.unwrap_or_default();
    let list = format!("{SYSTEM_IMAGES} {PAUSE_IMAGE} {BASE_IMAGE}\n{}", String::from_utf8(extras)?);
    let pin = |image| ["--namespace", "k8s.io", "images", "label", image, "io.cri-containerd.pinned=pinned"];
    let mut runs = Vec::new();
    for (archive, images) in list.lines().filter_map(|line| line.split_once(' ')) {
        runs.push(import_arguments(archive).map(String::from).into());
        runs.extend(images.split(' ').map(|image| pin(image).map(String::from).into()));
    }
    Ok(runs)
}
