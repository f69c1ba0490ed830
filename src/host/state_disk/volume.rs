//! Opens the encrypted volume and mounts it.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use anyhow::{Context, Result};
use zeroize::Zeroizing;

use super::integrity::{self, BLOCK_BYTES, TAG_BYTES};
use super::{MOUNT_POINT, ext4};
use crate::host::device_mapper::{Mapping, Target};
use crate::host::tpm::Measured;
use crate::model::Secret;

const NAME: &str = "state";
/// AES-256-GCM, with a new IV for each write. The tag also covers the block's position.
const CIPHER: &str = "capi:gcm(aes)-random";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Volume {
    /// Makes an empty volume, whatever the disk held.
    Format,
    /// Uses the volume that is there, and never makes one.
    Open,
}

/// Mounts `/var`, unless an earlier agent of this boot did, and returns once it is durable. It blocks.
pub fn mount(_: &Measured, device: &Path, key: &Secret, volume: Volume) -> Result<()> {
    let var = Path::new(MOUNT_POINT);
    if fs::metadata(var)?.dev() == fs::metadata("/")?.dev() {
        let verb = if volume == Volume::Format { "format" } else { "open" };
        // An agent that died may have left mappings, with another key or without a table.
        close()
            .and_then(|()| attach(device, key, volume))
            .inspect_err(|_| drop(close()))
            .with_context(|| format!("cannot {verb} the state disk {}", device.display()))?;
    }
    make_folders(var).context("cannot write to the state disk")
}

/// Removes the mappings, and with them the kernel's copy of the key. It fails while the volume is mounted.
pub fn close() -> Result<()> {
    [NAME, integrity::NAME].into_iter().try_for_each(Mapping::remove)
}

fn attach(device: &Path, key: &Secret, volume: Volume) -> Result<()> {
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
    ext4::mount(&plain)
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
