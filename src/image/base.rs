//! The part of an image that does not depend on the agent: Debian's files and Kubernetes. It is cached.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{kubernetes, recipe};
use crate::host::tools::Tools;
use crate::host::{cache, files, program};
use crate::model::{Components, Digest};

const FROM_CONDA: [&str; 7] =
    ["coredns", "kube-apiserver", "kube-controller-manager", "kube-proxy", "kube-scheduler", "kubeadm", "kubelet"];

/// A folder with `root/`, `vmlinuz`, the initramfs' `modules/`, `catatonit` and the list of Debian's `packages`.
pub fn ensure(tools: &Tools, progress: &dyn Fn(&str)) -> Result<PathBuf> {
    let programs = kubernetes::fetch(progress)?;
    let inputs = format!("{tools:?} {programs:?} {FROM_CONDA:?} {}", recipe::BASE.fingerprint());
    cache::folder("base", inputs, |base| {
        progress("Fetching Debian 13's kernel, containerd and etcd (about 200 MB) and making the root with mkosi");
        run_mkosi(tools, base).context("cannot make the root file system")?;
        for name in FROM_CONDA {
            let target = base.join("root/usr/bin").join(name);
            fs::copy(programs.join(name), &target).with_context(|| format!("cannot add {name} to the root"))?;
            fs::set_permissions(target, Permissions::from_mode(recipe::EXECUTABLE))?;
        }
        state_components(base)
    })
}

fn run_mkosi(tools: &Tools, base: &Path) -> Result<()> {
    let scratch = base.join("scratch");
    let folder = scratch.join("recipe");
    recipe::BASE.write_to(&folder)?;
    fs::create_dir(scratch.join("workspace"))?;
    // mkosi would otherwise pick mirrors itself. It leaves a file of this name alone.
    let sources = fs::read_to_string(tools.path("etc/apt/sources.list"))?;
    let apt = folder.join("mkosi.sandbox/etc/apt");
    files::write(&apt.join("sources.list"), sources, files::PUBLIC)?;
    files::write(&apt.join("sources.list.d/mkosi.sources"), "", files::PUBLIC)?;

    // mkosi passes its workspace through a shell unquoted, so it gets a path with no surprises.
    let mut mkosi = tools.command_with_mounts("mkosi", &[(scratch.clone(), "/scratch".into())]);
    program::output(mkosi.args(["--directory=/scratch/recipe", "build"]))?;
    for entry in fs::read_dir(folder.join("output"))? {
        let entry = entry?;
        fs::rename(entry.path(), base.join(entry.file_name()))?;
    }
    Ok(fs::remove_dir_all(scratch)?)
}

/// Adds the versions and digests of the Kubernetes programs to `os-release`.
fn state_components(base: &Path) -> Result<()> {
    let mut components = Components { version: kubernetes::VERSION.into(), components: Default::default() };
    for name in FROM_CONDA.into_iter().chain(["etcd"]) {
        components.components.insert(name.into(), Digest::of(fs::read(base.join("root/usr/bin").join(name))?));
    }
    let packages = fs::read_to_string(base.join("packages"))?;
    let etcd = packages.lines().find_map(|line| line.strip_prefix("etcd-server\t")?.split(['-', '+']).next());
    let etcd = etcd.context("mkosi installed no etcd-server")?;

    let path = base.join("root/usr/lib/os-release");
    let debian = fs::read_to_string(&path)?;
    files::write(&path, format!("{debian}{}CAIRN_ETCD_VERSION={etcd}\n", components.to_os_release()), files::PUBLIC)
}
