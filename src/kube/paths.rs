//! Where Kubernetes' files are.

use std::path::{Path, PathBuf};

/// `/etc/kubernetes` is in memory, so each boot makes it anew.
#[derive(Clone)]
pub struct Paths {
    folder: PathBuf,
    audit: PathBuf,
}

impl Paths {
    pub fn under(root: &Path) -> Self {
        Self { folder: root.join("etc/kubernetes"), audit: root.join("var/lib/cairn/kube-audit") }
    }

    /// A file in the layout that kubeadm expects, such as `etcd/ca.crt`.
    pub fn pki(&self, name: &str) -> PathBuf {
        self.folder.join("pki").join(name)
    }

    pub fn manifests(&self) -> PathBuf {
        self.folder.join("manifests")
    }

    pub fn kubelet_config(&self) -> PathBuf {
        self.folder.join("kubelet.json")
    }

    /// Such as `scheduler`.
    pub fn kubeconfig(&self, name: &str) -> PathBuf {
        self.folder.join(format!("{name}.conf"))
    }

    pub fn kubelet_kubeconfig(&self) -> PathBuf {
        self.kubeconfig("kubelet")
    }

    /// The files that the control plane's pods read beside their keys.
    pub fn control_plane(&self) -> PathBuf {
        self.folder.join("cairn")
    }

    /// The folder of the KMS provider's socket. Whoever mounts it can have any Secret's key unwrapped.
    pub fn kms(&self) -> PathBuf {
        self.folder.join("kms")
    }

    /// The folder in which CoreDNS finds where to forward.
    pub fn upstream_dns(&self) -> PathBuf {
        self.folder.join("upstream-dns")
    }

    /// The API server's audit logs, which alone are on the state disk.
    pub fn audit(&self) -> &Path {
        &self.audit
    }

    pub fn kubeadm_config(&self) -> PathBuf {
        self.folder.join("kubeadm.yaml")
    }

    pub fn patches(&self) -> PathBuf {
        self.folder.join("patches")
    }
}
