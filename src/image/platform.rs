//! What differs between the images of one recipe: the kernel, the disk's size and the file that a cloud imports.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::Result;
use cairn_model::{Digest, Invalid};
use cairn_os::program;
use clap::ValueEnum;

use super::build::DISK_FILE;
use crate::tools::Tools;

const GCP_FILE: &str = "cairn.tar.gz";
const AZURE_FILE: &str = "cairn.vhd";
pub(super) const CONVERTED_FILES: [&str; 2] = [GCP_FILE, AZURE_FILE];

/// Holes are found by content, so that the archive does not depend on the host's file system.
const GCP_ARCHIVE: [&str; 10] = [
    "--create",
    "--format=oldgnu",
    "--sparse",
    "--hole-detection=raw",
    "--mtime=@0",
    "--owner=root:0",
    "--group=root:0",
    "--mode=644",
    "--transform=s/.*/disk.raw/",
    "--use-compress-program=gzip --no-name",
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum Target {
    /// A raw disk
    #[default]
    Qemu,
    /// A raw disk of whole GiB
    Aws,
    /// Also cairn.tar.gz
    Gcp,
    /// Also cairn.vhd
    Azure,
    /// A raw disk for SEV-SNP hosts with an SVSM
    Snp,
    /// A raw disk for TDX hosts
    Tdx,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kernel {
    /// Debian 13's own
    Stable,
    /// Debian's backport, which can extend a TDX guest's registers
    Backports,
}

impl Target {
    pub fn kernel(self, chosen: Option<Kernel>) -> Result<Kernel, Invalid> {
        match (self, chosen) {
            (Self::Snp | Self::Tdx, Some(Kernel::Stable)) => {
                Err(Invalid("this platform needs Linux 6.16 or later; leave out --kernel".into()))
            }
            (Self::Snp | Self::Tdx, _) => Ok(Kernel::Backports),
            _ => Ok(chosen.unwrap_or(Kernel::Stable)),
        }
    }

    /// For systemd-repart. Clouds make disks of whole GiB, and the partition table is written for that size.
    pub(super) fn disk_size(self) -> &'static str {
        match self {
            Self::Aws | Self::Gcp | Self::Azure => "3G",
            Self::Qemu | Self::Snp | Self::Tdx => "auto",
        }
    }

    /// The file that the platform takes.
    pub fn file(self) -> &'static str {
        match self {
            Self::Gcp => GCP_FILE,
            Self::Azure => AZURE_FILE,
            Self::Qemu | Self::Aws | Self::Snp | Self::Tdx => DISK_FILE,
        }
    }

    /// Makes that file from the raw disk in `folder`, whose bytes it keeps.
    pub fn convert(self, tools: &Tools, folder: &Path) -> Result<()> {
        let run = |name: &str, arguments: &[&str]| {
            program::output(tools.command(name, &[folder]).current_dir(folder).args(arguments)).map(drop)
        };
        match self {
            Self::Gcp => run("tar", &[&GCP_ARCHIVE[..], &["--file", GCP_FILE, DISK_FILE]].concat()),
            Self::Azure => {
                run("cp", &["--sparse=always", DISK_FILE, AZURE_FILE])?;
                append_vhd_footer(&File::options().read(true).write(true).open(folder.join(AZURE_FILE))?)
            }
            Self::Qemu | Self::Aws | Self::Snp | Self::Tdx => Ok(()),
        }
    }
}

/// A fixed VHD is the disk and this footer. qemu-img would put the time and a random ID in it.
fn append_vhd_footer(disk: &File) -> Result<()> {
    const CHECKSUM: std::ops::Range<usize> = 64..68;
    const FIXED: u32 = 2;
    let size = disk.metadata()?.len();
    // The partition table, which holds the root hash.
    let mut start = [0; 4096];
    disk.read_exact_at(&mut start, 0)?;

    let fields: [&[u8]; 12] = [
        b"conectix",
        &[0, 0, 0, 2],          // The features.
        &[0, 1, 0, 0],          // The version.
        &[0xff; 8],             // There is no further header.
        &[0; 4],                // The time.
        b"crn \0\x01\0\0Wi2k",  // The creator.
        &size.to_be_bytes(),    // The first size,
        &size.to_be_bytes(),    // and the present one.
        &[0xff, 0xff, 16, 255], // The largest geometry tells every reader to go by the size.
        &FIXED.to_be_bytes(),
        &[0; 4],
        &Digest::of(start).0[..16],
    ];
    let mut footer = fields.concat();
    footer.resize(512, 0);
    let sum: u32 = footer.iter().copied().map(u32::from).sum();
    footer[CHECKSUM].copy_from_slice(&(!sum).to_be_bytes());
    Ok(disk.write_all_at(&footer, size)?)
}
