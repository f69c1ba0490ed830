//! What a user adds to an image: files, kernel modules and container images.

mod archives;
mod modules;
mod trees;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::Result;
use archives::Archive;
use cairn_model::{Digest, Invalid};
use cairn_os::files;
use modules::Module;

use super::oci::Entry;
use super::overlay::{MAX_FILE_BYTES, Overlay};
use super::sbom::Sbom;

/// All of it is held in memory. Twice the root partition, which is compressed.
const MAX_TOTAL_BYTES: usize = 2 * MAX_FILE_BYTES;

/// The extras as the command line gives them, not yet read.
#[derive(Clone, Debug, Default)]
pub struct Extras {
    /// Folders that are laid out like the root.
    pub trees: Vec<PathBuf>,
    /// Names, or paths of `.ko` files.
    pub modules: Vec<String>,
    /// OCI archives.
    pub archives: Vec<PathBuf>,
}

/// Extras that have passed the checks that need no base.
pub(super) struct Loaded {
    entries: Vec<(String, Entry)>,
    modules: Vec<Module>,
    archives: Vec<Archive>,
}

impl Extras {
    pub(super) fn load(&self) -> Result<Loaded, Invalid> {
        let mut reader = Reader { bytes_left: MAX_TOTAL_BYTES };
        let mut entries = Vec::new();
        for tree in &self.trees {
            trees::read(tree, &mut reader, &mut entries)?;
        }
        let modules = self.modules.iter().map(|word| Module::read(word, &mut reader)).collect::<Result<_, _>>()?;
        let archives = self.archives.iter().map(|path| Archive::read(path, &mut reader));
        let mut archives = archives.collect::<Result<Vec<_>, _>>()?;
        archives.sort_by_key(|archive| archive.digest);
        let mut names = BTreeSet::new();
        if let Some((name, _)) =
            archives.iter().flat_map(|archive| &archive.images).find(|(name, _)| !names.insert(name))
        {
            return Err(Invalid(format!("two container images are named {name}; leave one out")));
        }
        Ok(Loaded { entries, modules, archives })
    }
}

impl Loaded {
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
    fn read(&mut self, path: &Path) -> Result<Vec<u8>, Invalid> {
        if path.exists() && !path.is_file() {
            return Err(Invalid(format!("{} is not a plain file", path.display())));
        }
        let content = files::read(path, MAX_FILE_BYTES).map_err(|error| Invalid(format!("{error:#}")))?;
        let too_much = || Invalid(format!("the extras are over {} GiB in all; leave some out", MAX_TOTAL_BYTES >> 30));
        self.bytes_left = self.bytes_left.checked_sub(content.len()).ok_or_else(too_much)?;
        Ok(content)
    }
}
