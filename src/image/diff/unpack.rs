//! Unpacks and lists the file systems of an image. The image may be anyone's, so the tools run confined.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_os::program;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::Listing;
use crate::tools::Tools;
use crate::{cache, tree};

/// For each run of a tool: seconds, and the size of a file.
const LIMITS: [&str; 4] = ["600", "prlimit", "--fsize=4294967296", "--"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Format {
    pub part: &'static str,
    script: &'static str,
}

pub const ESP: Format = Format { part: "esp", script: "mcopy -s -i /input@@{offset} '::*' /output" };
pub const INITRAMFS: Format =
    Format { part: "initramfs", script: "zstd -dcf /input | cpio --quiet -id --no-preserve-owner --directory=/output" };
pub const ROOT: Format = Format {
    part: "root",
    script: "fsck.erofs --offset={offset} --extract=/output --no-preserve-owner --preserve-perms /input",
};

/// The files last until this is dropped.
pub struct Unpacked {
    pub folder: PathBuf,
    pub listing: Listing,
    _scratch: TempDir,
}

/// The inner error is the image's fault, and the outer this machine's.
pub fn unpack(format: Format, file: &Path, offset: u64, progress: &dyn Fn(&str)) -> Result<Result<Unpacked>> {
    let tools = Tools::ensure(progress)?;
    let scratch = scratch()?;
    let folder = scratch.path().join(format.part);
    fs::create_dir(&folder)?;
    let mut command = tools.confined("timeout", file, &folder);
    let script = format.script.replace("{offset}", &offset.to_string());
    command.args(LIMITS).args(["bash", "-o", "pipefail", "-c", &script]);
    let listing = program::output(&mut command).and_then(|_| list(&folder, format));
    Ok(listing.map(|listing| Unpacked { folder, listing, _scratch: scratch }))
}

/// A private folder in the cache: a root is too large for a `/tmp` in memory.
pub fn scratch() -> Result<TempDir> {
    let private = fs::Permissions::from_mode(0o700);
    fs::create_dir_all(cache::dir())
        .and_then(|()| tempfile::Builder::new().prefix("diff-").permissions(private).tempdir_in(cache::dir()))
        .context("cannot write to the cache; set CAIRN_CACHE to another folder")
}

fn list(folder: &Path, format: Format) -> Result<Listing> {
    let mut listing = Listing::new();
    for (path, metadata) in tree::list(folder)? {
        let mut description = if metadata.is_symlink() {
            format!("link to {}", fs::read_link(folder.join(&path))?.display())
        } else if metadata.is_file() {
            let mut hash = Sha256::new();
            std::io::copy(&mut File::open(folder.join(&path))?, &mut hash)?;
            format!("sha256:{}", hex::encode(hash.finalize()))
        } else {
            if metadata.is_dir() { "folder" } else { "special file" }.into()
        };
        if format != ESP && !metadata.is_symlink() {
            description += &format!(", mode {:o}", metadata.permissions().mode() & 0o7777);
        }
        listing.insert(format!("/{}", path.display()), description);
    }
    Ok(listing)
}
