//! Puts Kubernetes, etcd, containerd, the CNI plugins and the add-ons in an image.

use std::path::PathBuf;

use anyhow::Result;
use cairn_model::{Components, ImagePrograms, Invalid, rollout};
use clap::Args;

use crate::go::{Compiled, Release};
use crate::overlay::Overlay;
use crate::own_kubernetes::OwnKubernetes;
use crate::pins::{Fetcher, Pin};
use crate::sbom::Sbom;

pub const KUBERNETES: [&str; 6] =
    ["kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubeadm", "kubelet"];
pub const COREDNS: &str = "coredns";
pub const ETCD: &str = "etcd";
const METRICS_SERVER: &str = "metrics-server";
const CNI_PLUGINS: [&str; 4] = ["host-local", "loopback", "portmap", "ptp"];
const SHIM: &str = "containerd-shim-runc-v2";

/// Which Kubernetes an image gets.
#[derive(Args, Default)]
pub struct Choice {
    /// The minor version of Kubernetes to compile, of the last three [default: the newest]
    #[arg(long, value_name = "1.N", value_parser = Release::parse)]
    pub kubernetes: Option<Release>,
    /// Take kubeadm, kubelet, the four kube-* servers and, if it is there, coredns from this folder
    #[arg(long, value_name = "DIR", conflicts_with = "kubernetes")]
    pub kubernetes_dir: Option<PathBuf>,
}

pub(super) struct Programs {
    release: Release,
    own: Option<OwnKubernetes>,
    /// What compiled those that were added.
    pub compiler: Vec<Pin>,
}

impl Programs {
    /// Checks the user's programs, and compiles nothing yet.
    pub fn choose(choice: &Choice) -> Result<Self, Invalid> {
        let own = choice.kubernetes_dir.as_deref().map(OwnKubernetes::read).transpose()?;
        let release = match &own {
            Some(own) => Release::nearest(rollout::minor(&own.components.version)?),
            None => choice.kubernetes.unwrap_or_default(),
        };
        Ok(Self { release, own, compiler: Vec::new() })
    }

    /// Returns what the image is to say of them.
    pub fn add_to(&mut self, overlay: &mut Overlay, sbom: &mut Sbom, fetcher: Fetcher) -> Result<ImagePrograms> {
        let mut compile = |part: &str| {
            let compiled = Compiled::ensure(part, self.release, fetcher)?;
            self.compiler = compiled.compiler()?;
            sbom.go(part, &compiled.modules()?, &self.compiler);
            anyhow::Ok(compiled)
        };

        let mut kubernetes = match &mut self.own {
            Some(own) => {
                own.add_to(overlay);
                own.components.clone()
            }
            None => {
                let compiled = compile("kubernetes")?;
                add_under_names(overlay, &compiled, "kubernetes", &KUBERNETES);
                let digest = compiled.digest("kubernetes")?;
                let components = KUBERNETES.map(|name| (name.to_owned(), digest)).into();
                Components { version: self.release.kubernetes.into(), components }
            }
        };

        let etcd = compile(ETCD)?;
        overlay.link("usr/bin/etcd", etcd.folder.join(ETCD));
        kubernetes.components.insert(ETCD.into(), etcd.digest(ETCD)?);

        let addons = compile("addons")?;
        add_under_names(overlay, &addons, "addons", &[METRICS_SERVER]);
        if !kubernetes.components.contains_key(COREDNS) {
            add_under_names(overlay, &addons, "addons", &[COREDNS]);
            kubernetes.components.insert(COREDNS.into(), addons.digest("addons")?);
        }

        let containerd = compile("containerd")?;
        add_under_names(overlay, &containerd, "containerd", &["containerd", "ctr"]);
        overlay.link(&format!("usr/bin/{SHIM}"), containerd.folder.join(SHIM));

        let cni = compile("cni")?;
        for name in CNI_PLUGINS {
            overlay.link(&format!("usr/lib/cni/{name}"), cni.folder.join(name));
        }

        sbom.kubernetes(&kubernetes);
        Ok(ImagePrograms { kubernetes, etcd_version: self.release.etcd.into() })
    }

    /// Comes after the extras, which may bring a library.
    pub fn check_libraries(&self, overlay: &Overlay) -> Result<(), Invalid> {
        self.own.iter().try_for_each(|own| own.check_libraries(overlay))
    }
}

/// Adds a file that acts as the program whose name it is run by.
fn add_under_names(overlay: &mut Overlay, compiled: &Compiled, file: &str, names: &[&str]) {
    overlay.link(&format!("usr/libexec/cairn/{file}"), compiled.folder.join(file));
    for name in names {
        overlay.symlink(&format!("usr/bin/{name}"), &format!("../libexec/cairn/{file}"));
    }
}
