//! containerd's settings.

use super::{BASE_IMAGE, PAUSE_IMAGE};

pub const SOCKET: &str = "/run/containerd/containerd.sock";
pub(super) const ENDPOINT: &str = "unix:///run/containerd/containerd.sock";
/// The pause and base images.
pub const SYSTEM_IMAGES: &str = "/usr/share/cairn/images.tar";

pub fn configuration() -> String {
    toml::toml! {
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
    }
    .to_string()
}

/// The arguments of `ctr` that import an archive, where `-` is standard input.
pub fn import_arguments(archive: &str) -> [&str; 5] {
    ["--namespace", "k8s.io", "images", "import", archive]
}

/// The runs of `ctr` that keep the kubelet from collecting the system's images, which no registry has.
pub fn pin_arguments() -> [[&'static str; 6]; 2] {
    [PAUSE_IMAGE, BASE_IMAGE]
        .map(|image| ["--namespace", "k8s.io", "images", "label", image, "io.cri-containerd.pinned=pinned"])
}
