//! ext4 on a device that was never wiped. A block that was never written has no valid tag, so it must never be read.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use cairn_os::program;
use nix::mount::MsFlags;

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

pub fn format(device: &Path) -> Result<()> {
    let mut start = File::options().write(true).open(device)?;
    start.write_all(&vec![0; CLEARED_BYTES]).and_then(|()| start.sync_all()).context("cannot write to it")?;
    program::output(Command::new("mkfs.ext4").args(["-q", "-F"]).args(FORMAT_OPTIONS.as_flattened()).arg(device))?;
    Ok(())
}

/// The kernel replays the journal. e2fsck is never run: it may read unused blocks, and would "repair" what a host damaged.
pub fn mount(device: &Path, place: &Path) -> Result<()> {
    nix::mount::mount(Some(device), place, Some("ext4"), MsFlags::MS_NOATIME, Some(MOUNT_OPTIONS))
        .context("its file system is damaged or cut short; attach a good copy of the disk, or reset the node")
}
