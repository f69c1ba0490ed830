//! Debian's part of an image. It depends on neither the agent nor Kubernetes, and is cached.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_os::{files, program};

use super::oci::{self, Image};
use super::platform::Kernel;
use super::recipe;
use crate::cache;
use crate::pins::{Fetcher, Pin};
use crate::tools::Tools;

pub struct Base {
    /// Has `root/`, `vmlinuz`, the initramfs' `modules/` and `platform-modules/`, and `catatonit`.
    pub folder: PathBuf,
    /// All that was installed.
    pub pins: Vec<Pin>,
}

impl Base {
    pub fn ensure(tools: &Tools, fetcher: Fetcher, kernel: Kernel) -> Result<Self> {
        let fetch = |set: &str| fetcher.run("debian-fetch", &[set.as_ref()]).context("cannot fetch Debian's packages");
        let mut pins = fetch("image")?;
        if kernel == Kernel::Backports {
            pins = pins.split_inclusive('\n').filter(|line| !line.starts_with("image linux-")).collect();
            pins += &fetch("backports")?;
        }
        let folder = cache::folder("base", format!("{tools:?} {pins} {:?}", recipe::BASE), |base| {
            (fetcher.progress)("Making the root with mkosi");
            run_mkosi(tools, &pins, base).context("cannot make the root file system")
        })?;
        Ok(Self { folder, pins: Pin::parse_all(&pins) })
    }

    pub fn root(&self) -> PathBuf {
        self.folder.join("root")
    }

    /// The packages of which the image keeps more than a copyright notice.
    pub fn held(&self) -> Result<Vec<&Pin>> {
        let names = fs::read_to_string(self.folder.join("held"))?;
        Ok(self.pins.iter().filter(|pin| names.lines().any(|name| name == pin.name)).collect())
    }

    /// The only container images that a node has by itself.
    pub fn container_images(&self) -> Result<Vec<u8>> {
        let [pause, empty] = oci::SYSTEM_IMAGES;
        let catatonit = fs::read(self.folder.join("catatonit"))?;
        let pause = Image::new(pause, &["/pause", "-P"]).file("pause", catatonit, recipe::EXECUTABLE);
        // System pods mount the node's /usr here, which keeps their programs under dm-verity.
        let mut empty = Image::new(empty, &[]).env("PATH=/usr/sbin:/usr/bin");
        empty = empty.folder("usr", 0o755).folder("tmp", 0o1777);
        for name in ["bin", "sbin", "lib", "lib64"] {
            empty = empty.symlink(name, &format!("usr/{name}"));
        }
        for path in ["etc/passwd", "etc/group", "etc/nsswitch.conf", "etc/protocols"] {
            empty = empty.file(path, fs::read(self.root().join(path))?, files::PUBLIC);
        }
        oci::archive(&[pause, empty])
    }
}

/// The kernel's release, and the paths of its modules, built in or not, one on each line.
pub fn kernel_modules(root: &Path) -> Result<(String, String)> {
    let kernel = fs::read_dir(root.join("usr/lib/modules"))?.next().context("the image has no kernel")??;
    let list = |file| fs::read_to_string(kernel.path().join(file));
    Ok((kernel.file_name().display().to_string(), list("modules.order")? + &list("modules.builtin")?))
}

fn run_mkosi(tools: &Tools, pins: &str, base: &Path) -> Result<()> {
    let scratch = base.join("scratch");
    recipe::write(recipe::BASE, &scratch.join("recipe"))?;
    files::write(&scratch.join("pins"), pins, files::PUBLIC)?;
    // mkosi passes its workspace through a shell unquoted, so it gets a path with no surprises.
    let mounts = [(scratch.clone(), "/scratch".into()), (cache::dir().join("downloads"), "/downloads".into())];
    program::output(&mut tools.command_with_mounts("/scratch/recipe/make-base", &mounts))?;
    for entry in fs::read_dir(scratch.join("recipe/output"))? {
        let entry = entry?;
        fs::rename(entry.path(), base.join(entry.file_name()))?;
    }
    Ok(fs::remove_dir_all(scratch)?)
}
