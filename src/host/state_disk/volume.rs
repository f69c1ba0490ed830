//! Opens the encrypted volume and mounts its ext4.
//!
//! The device was never wiped. A block that was never written has no valid tag, so it must never be read.

use std::fs::{self, DirBuilder, File};
use std::io::{Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use cairn_model::Secret;
use cairn_os::program;
use nix::mount::MsFlags;
use zeroize::Zeroizing;

use super::MOUNT_POINT;
use super::integrity::{self, BLOCK_BYTES, TAG_BYTES};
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

/// mkfs.ext4 writes the superblock as a part of the first block, which reads the rest. This covers read-ahead too.
const CLEARED_BYTES: usize = 1 << 20;

const FORMAT_OPTIONS: [[&str; 2]; 7] = [
    ["-b", "4096"],
    // One inode a block. ext4 skips reading a new inode's block only if no other inode in it is taken, which fails
    // when two files are made at once. Writing the tables ahead would take time in proportion to the disk.
    ["-I", "4096"],
    ["-i", "32768"],
    ["-m", "1"],
    // Replay reads past the last commit, so the journal is written in full, and its size is fixed.
    ["-J", "size=32"],
    // Backup superblocks are partial writes, and an orphan file's inode is read before it is written.
    [
        "-O",
        "none,has_journal,ext_attr,dir_index,filetype,extent,64bit,flex_bg,sparse_super,sparse_super2,large_file,\
         huge_file,dir_nlink,extra_isize,metadata_csum",
    ],
    ["-E", "nodiscard,num_backup_sb=0,lazy_itable_init=1,lazy_journal_init=0"],
];

/// Inode read-ahead would run into unused inodes. After an error the agent stays up, to report it and to be reset.
const MOUNT_OPTIONS: &str = "noinit_itable,inode_readahead_blks=0,errors=remount-ro";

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
        Volume::Format => format(&plain)?,
        Volume::Open => File::open(&plain)?
            .read_exact(&mut [0; BLOCK_BYTES])
            .context("its first block does not decrypt: the disk was made with another key, or is damaged")?,
    }
    // The kernel replays the journal. e2fsck is never run: it may read unused blocks, and would "repair" a host's damage.
    nix::mount::mount(Some(&plain), place, Some("ext4"), MsFlags::MS_NOATIME, Some(MOUNT_OPTIONS))
        .context("its file system is damaged or cut short; attach a good copy of the disk, or reset the node")
}

fn format(device: &Path) -> Result<()> {
    let mut start = File::options().write(true).open(device)?;
    start.write_all(&vec![0; CLEARED_BYTES]).and_then(|()| start.sync_all()).context("cannot write to it")?;
    program::output(Command::new("mkfs.ext4").args(["-q", "-F"]).args(FORMAT_OPTIONS.as_flattened()).arg(device))?;
    Ok(())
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
