//! What a user adds to an image: files, kernel modules and container images.

mod archives;
mod modules;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use archives::Archive;
use cairn_model::{Digest, Invalid};
use cairn_os::files;
use modules::Module;

use super::oci::Entry;
use super::overlay::{MAX_FILE_BYTES, Overlay};
use super::sbom::Sbom;
use super::{recipe, tree};

/// All of it is held in memory. Twice the root partition, which is compressed.
const MAX_TOTAL_BYTES: usize = 2 * MAX_FILE_BYTES;

/// Extras that have passed the checks that need no base.
pub(super) struct Extras {
    entries: Vec<(String, Entry)>,
    modules: Vec<Module>,
    archives: Vec<Archive>,
}

impl Extras {
    /// Takes folders that are laid out like the root, names of modules or paths of `.ko` files, and OCI archives.
    pub fn read(trees: &[PathBuf], modules: &[String], archives: &[PathBuf]) -> Result<Self, Invalid> {
        let mut reader = Reader { bytes_left: MAX_TOTAL_BYTES };
        let mut attempt = || {
            let mut entries = Vec::new();
            for tree in trees {
                reader.read_tree(tree, &mut entries)?;
            }
            let modules = modules.iter().map(|word| Module::read(word, &mut reader)).collect::<Result<_>>()?;
            let archives = archives.iter().map(|path| Archive::read(path, &mut reader));
            let mut archives = archives.collect::<Result<Vec<_>>>()?;
            archives.sort_by_key(|archive| archive.digest);
            let mut names = BTreeSet::new();
            for (name, _) in archives.iter().flat_map(|archive| &archive.images) {
                ensure!(names.insert(name), "two container images are named {name}; leave one out");
            }
            Ok(Self { entries, modules, archives })
        };
        attempt().map_err(|error| Invalid(format!("{error:#}")))
    }

    pub fn add(self, root: &Path, overlay: &mut Overlay, sbom: &mut Sbom) -> Result<()> {
        for (path, entry) in self.entries {
            if let Entry::File { content, .. } = &entry {
                sbom.extra("file", &format!("/{path}"), Some(Digest::of(content)));
            }
            overlay.add_extra(&path, entry)?;
        }
        modules::add(self.modules, root, overlay, sbom)?;
        archives::add(self.archives, overlay, sbom);
        Ok(())
    }
}

struct Reader {
    bytes_left: usize,
}

impl Reader {
    fn read(&mut self, path: &Path) -> Result<Vec<u8>> {
        ensure!(!path.exists() || path.is_file(), "{} is not a plain file", path.display());
        let content = files::read(path, MAX_FILE_BYTES)?;
        let too_much = || format!("the extras are over {} GiB in all; leave some out", MAX_TOTAL_BYTES >> 30);
        self.bytes_left = self.bytes_left.checked_sub(content.len()).with_context(too_much)?;
        Ok(content)
    }

    /// Of a file's attributes only "executable" is kept, so owner, times and umask change nothing.
    fn read_tree(&mut self, top: &Path, entries: &mut Vec<(String, Entry)>) -> Result<()> {
        crate::checks::no_way_in(top)?;
        for (path, metadata) in tree::list(top)? {
            let source = top.join(&path);
            let not_utf8 = || format!("{} is not named in UTF-8", source.display());
            let entry = if metadata.is_dir() {
                Entry::Folder { mode: recipe::EXECUTABLE }
            } else if metadata.is_symlink() {
                Entry::Symlink { target: fs::read_link(&source)?.to_str().with_context(not_utf8)?.into() }
            } else {
                let mode = if metadata.permissions().mode() & 0o111 == 0 { files::PUBLIC } else { recipe::EXECUTABLE };
                Entry::File { content: self.read(&source)?, mode }
            };
            entries.push((path.to_str().with_context(not_utf8)?.into(), entry));
        }
        Ok(())
    }
}
