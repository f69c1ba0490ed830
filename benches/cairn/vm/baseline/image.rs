//! Builds the systemd image, once for each recipe and each set of programs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use cairn_image::build::DISK_FILE;
use cairn_image::cache;
use cairn_model::Role;
use cairn_os::{files, program};
use gpt::partition_types::LINUX_ROOT_X64;
use tempfile::TempDir;

use super::containers::{self, Versions};
use crate::lab::{image, read_text};
use crate::report::Report;
use crate::vm::{busybox, partition_start, tools};

const RECIPES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/baseline");
/// What else decides the image's content.
const CODE: [&str; 2] = [include_str!("image.rs"), include_str!("containers.rs")];
const OUTPUT: &str = "node.raw";
/// Taken from Cairn's root, over Debian's own, so that both run the same bytes.
const PROGRAMS: [&str; 6] = ["containerd", "containerd-shim-runc-v2", "crun", "ctr", "kubeadm", "kubelet"];

pub fn build_only(_: &mut Report) {
    eprintln!("The baseline's image is {}", ensure().display());
}

pub fn ensure() -> PathBuf {
    let scratch = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let root = extract_root(scratch.path());
    // The agent is not among the inputs, and os-release has the digests of Kubernetes and etcd.
    let digests = "cd \"$0\" && sha256sum usr/lib/os-release usr/bin/containerd usr/bin/crun && \
                   cd \"$1\" && find . -type f -exec sha256sum {} + | sort";
    let digests = program::output(Command::new("sh").args(["-c", digests]).arg(&root).arg(RECIPES)).unwrap();
    let fill = |folder: &Path| {
        eprintln!("Building the baseline's image with mkosi");
        build(&root, folder)
    };
    cache::folder("baseline", digests + &CODE.concat(), fill).unwrap().join(OUTPUT)
}

fn extract_root(scratch: &Path) -> PathBuf {
    let (disk, root) = (image().join(DISK_FILE), scratch.join("root"));
    let mut fsck = tools().command("fsck.erofs", &[&image(), scratch]);
    fsck.arg(format!("--offset={}", partition_start(&disk, LINUX_ROOT_X64)));
    program::output(fsck.arg(format!("--extract={}", root.display())).arg(disk)).unwrap();
    root
}

fn build(root: &Path, output: &Path) -> Result<()> {
    // mkosi keeps Debian's part here between builds.
    let (tools, work) = (tools(), cache::dir().join("baseline-mkosi"));
    let recipe = work.join("recipe");
    cache::make_empty(&recipe)?;
    program::output(Command::new("cp").arg("--recursive").arg(format!("{RECIPES}/systemd/.")).arg(&recipe))?;
    add_programs(root, &recipe.join("mkosi.extra"))?;

    // This machine's mirrors, in place of mkosi's choice.
    let apt = recipe.join("mkosi.sandbox/etc/apt");
    files::write(&apt.join("sources.list"), read_text(&tools.path("etc/apt/sources.list")), files::PUBLIC)?;
    files::write(&apt.join("sources.list.d/mkosi.sources"), "", files::PUBLIC)?;
    // The folders' modes go into the image.
    program::output(Command::new("chmod").args(["--recursive", "u=rwX,go=rX"]).arg(&recipe))?;

    let mut mkosi = tools.command_with_mounts("mkosi", &[(work.clone(), "/scratch".into())]);
    for folder in ["cache", "package-cache", "workspace", "output"] {
        fs::create_dir_all(work.join(folder))?;
        mkosi.arg(format!("--{folder}-directory=/scratch/{folder}"));
    }
    program::output(mkosi.args(["--directory=/scratch/recipe", "--incremental=yes", "--force", "build"]))?;
    fs::rename(work.join("output").join(OUTPUT), output.join(OUTPUT))?;
    Ok(fs::remove_dir_all(recipe)?)
}

fn add_programs(root: &Path, extra: &Path) -> Result<()> {
    for name in PROGRAMS {
        files::write(&extra.join("usr/bin").join(name), fs::read(root.join("usr/bin").join(name))?, 0o755)?;
    }
    // For the benchmark's own pods, which so need no image to be imported.
    files::write(&extra.join("usr/share/baseline/busybox"), busybox(), 0o755)?;
    for role in [Role::ControlPlane, Role::Worker] {
        let archive = extra.join(format!("usr/share/baseline/{role}.tar"));
        files::write(&archive, containers::archive(root, role), files::PUBLIC)?;
    }
    let Versions { kubernetes, etcd } = Versions::of(root);
    files::write(&extra.join("etc/baseline/versions"), format!("kubernetes={kubernetes}\netcd={etcd}\n"), files::PUBLIC)
}
