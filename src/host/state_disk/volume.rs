//! Opens the encrypted volume and mounts it.

use std::fs::{self, DirBuilder, File};
use std::io::Read;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use cairn_model::Secret;
use nix::mount::MsFlags;
use zeroize::Zeroizing;

use super::integrity::{self, BLOCK_BYTES, TAG_BYTES};
use super::{MOUNT_POINT, ext4};
use crate::device_mapper::{Mapping, Target};
use crate::tpm::Measured;

const NAME: &str = "state";
/// AES-256-GCM, with a new IV for each write. The tag also covers the block's position.
const CIPHER: &str = "capi:gcm(aes)-random";
/// Where the whole volume is when `/var` is the system's.
pub const ASIDE: &str = "/run/cairn/volume";
/// What the agent and Kubernetes write under `/var`, with each folder's mode.
const OWN_FOLDERS: [(&str, u32); 7] = [
    ("lib/cairn", 0o700),
    ("lib/cni", 0o700),
    ("lib/containerd", 0o711),
    ("lib/etcd", 0o700),
    ("lib/kubelet", 0o755),
    ("log/containers", 0o755),
    ("log/pods", 0o755),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Volume {
    /// Makes an empty volume, whatever the disk held.
    Format,
    /// Uses the volume that is there, and never makes one.
    Open,
}

/// Mounts `/var`, unless an earlier agent of this boot did, and returns once it is durable. It blocks.
pub fn mount(_: &Measured, device: &Path, key: &Secret, volume: Volume) -> Result<()> {
    mount_at(Path::new(MOUNT_POINT), device, key, volume)
}

/// Like [`mount`], but covers only those folders of `/var` that the agent and Kubernetes write to.
pub fn mount_within_var(_: &Measured, device: &Path, key: &Secret, volume: Volume) -> Result<()> {
    let (aside, none) = (Path::new(ASIDE), None::<&str>);
    fs::create_dir_all(aside)?;
    mount_at(aside, device, key, volume)?;
    // Otherwise each of the pods' mounts would appear a second time here.
    nix::mount::mount(none, aside, none, MsFlags::MS_PRIVATE, none).context("cannot make the state disk private")?;
    for (folder, mode) in OWN_FOLDERS {
        let (source, target) = (aside.join(folder), Path::new(MOUNT_POINT).join(folder));
        let bind = || {
            DirBuilder::new().recursive(true).mode(mode).create(&source)?;
            fs::create_dir_all(&target)?;
            if !on_one_device(&source, &target)? {
                nix::mount::mount(Some(&source), &target, none, MsFlags::MS_BIND, none)?;
            }
            anyhow::Ok(())
        };
        bind().with_context(|| format!("cannot put {} on the state disk", target.display()))?;
    }
    Ok(nix::unistd::syncfs(File::open(aside)?)?)
}

fn on_one_device(a: &Path, b: &Path) -> Result<bool> {
    Ok(fs::metadata(a)?.dev() == fs::metadata(b)?.dev())
}

fn mount_at(place: &Path, device: &Path, key: &Secret, volume: Volume) -> Result<()> {
    if on_one_device(place, &place.join(".."))? {
        let verb = if volume == Volume::Format { "format" } else { "open" };
        // An agent that died may have left mappings, with another key or without a table.
        close()
            .and_then(|()| attach(device, key, volume, place))
            .inspect_err(|_| drop(close()))
            .with_context(|| format!("cannot {verb} the state disk {}", device.display()))?;
    }
    make_folders(place).context("cannot write to the state disk")
}

/// Removes the mappings, and with them the kernel's copy of the key. It fails while the volume is mounted.
pub fn close() -> Result<()> {
    [NAME, integrity::NAME].into_iter().try_for_each(Mapping::remove)
}

fn attach(device: &Path, key: &Secret, volume: Volume, place: &Path) -> Result<()> {
    let (tags, sectors) = integrity::activate(device, volume)?;
    let rest = format!("0 {} 0 2 integrity:{TAG_BYTES}:aead sector_size:{BLOCK_BYTES}", tags.path().display());
    // `join` allocates once, so it leaves no copy of the key behind.
    let parameters = &Zeroizing::new([CIPHER, &key.expose_hex(), &rest].join(" "));
    let plain = Mapping::create(NAME, &Target { kind: "crypt", sectors, parameters, read_only: false })?.path();
    match volume {
        Volume::Format => ext4::format(&plain)?,
        Volume::Open => File::open(&plain)?
            .read_exact(&mut [0; BLOCK_BYTES])
            .context("its first block does not decrypt: the disk was made with another key, or is damaged")?,
    }
    ext4::mount(&plain, place)
}

fn make_folders(var: &Path) -> Result<()> {
    for folder in ["lib", "log", "tmp"] {
        fs::create_dir_all(var.join(folder))?;
    }
    if !var.join("run").is_symlink() {
        symlink("/run", var.join("run"))?;
    }
    Ok(nix::unistd::syncfs(File::open(var)?)?)
}
