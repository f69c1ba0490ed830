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
pub enum Format {
    Esp,
    Initramfs,
    Root,
}

impl Format {
    pub fn part(self) -> &'static str {
        match self {
            Self::Esp => "esp",
            Self::Initramfs => "initramfs",
            Self::Root => "root",
        }
    }

    fn script(self, offset: u64) -> String {
        match self {
            Self::Esp => format!("mcopy -s -i /input@@{offset} '::*' /output"),
            Self::Initramfs => "zstd -dcf /input | cpio --quiet -id --no-preserve-owner --directory=/output".into(),
            Self::Root => {
                format!("fsck.erofs --offset={offset} --extract=/output --no-preserve-owner --preserve-perms /input")
            }
        }
    }
}

pub struct Unpacker<'a> {
    /// Made when it is first needed, in the cache: a root is too large for a `/tmp` in memory.
    scratch: Option<TempDir>,
    made: u32,
    progress: &'a dyn Fn(&str),
}

impl<'a> Unpacker<'a> {
    pub fn new(progress: &'a dyn Fn(&str)) -> Self {
        Self { scratch: None, made: 0, progress }
    }

    pub fn save(&mut self, content: &[u8]) -> Result<PathBuf> {
        let path = self.new_path()?;
        fs::write(&path, content)?;
        Ok(path)
    }

    /// The inner error is the image's fault, and the outer this machine's.
    pub fn unpack(&mut self, format: Format, file: &Path, offset: u64) -> Result<Result<(PathBuf, Listing)>> {
        let tools = Tools::ensure(self.progress)?;
        let folder = self.new_path()?;
        fs::create_dir(&folder)?;
        let mut command = tools.confined("timeout", file, &folder);
        command.args(LIMITS).args(["bash", "-o", "pipefail", "-c", &format.script(offset)]);
        Ok(program::output(&mut command).and_then(|_| list(&folder, format)).map(|listing| (folder, listing)))
    }

    fn new_path(&mut self) -> Result<PathBuf> {
        let scratch = match self.scratch.take() {
            Some(scratch) => scratch,
            None => fs::create_dir_all(cache::dir())
                .and_then(|()| {
                    let private = fs::Permissions::from_mode(0o700);
                    tempfile::Builder::new().prefix("diff-").permissions(private).tempdir_in(cache::dir())
                })
                .context("cannot write to the cache; set CAIRN_CACHE to another folder")?,
        };
        self.made += 1;
        Ok(self.scratch.insert(scratch).path().join(self.made.to_string()))
    }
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
        if format != Format::Esp && !metadata.is_symlink() {
            description += &format!(", mode {:o}", metadata.permissions().mode() & 0o7777);
        }
        listing.insert(format!("/{}", path.display()), description);
    }
    Ok(listing)
}
