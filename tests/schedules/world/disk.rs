//! A state disk: a file for the header, and a folder for the encrypted volume.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use cairn_host::state_disk::VOLUME_OFFSET;
use cairn_model::{NodeId, Secret};
use cairn_os::files::children;
use tempfile::TempDir;

const STATE: &str = "lib/cairn";

pub struct Disk {
    folder: TempDir,
    /// The node that made the volume, and its key.
    made_by: Option<(NodeId, Secret)>,
}

impl Disk {
    pub fn blank(under: &Path) -> Self {
        let disk = Self { folder: TempDir::new_in(under).unwrap(), made_by: None };
        File::create(disk.device()).unwrap().set_len(VOLUME_OFFSET).unwrap();
        disk
    }

    pub fn device(&self) -> PathBuf {
        self.folder.path().join("device")
    }

    pub fn volume(&self) -> PathBuf {
        self.folder.path().join("volume")
    }

    pub fn node(&self) -> Option<NodeId> {
        self.made_by.as_ref().map(|(node, _)| *node)
    }

    pub fn format(&mut self, node: NodeId, key: &Secret) {
        fs::remove_dir_all(self.volume()).ok();
        fs::create_dir(self.volume()).unwrap();
        self.made_by = Some((node, key.clone()));
    }

    pub fn open(&self, key: &Secret) -> Result<()> {
        ensure!(self.made_by.as_ref().is_some_and(|(_, own)| own.expose() == key.expose()), "the key opens no volume");
        Ok(())
    }

    pub fn copy(&self) -> Self {
        let mut copy = Self::blank(self.folder.path().parent().unwrap());
        copy.made_by.clone_from(&self.made_by);
        fs::copy(self.device(), copy.device()).unwrap();
        let state = copy.volume().join(STATE);
        fs::create_dir_all(&state).unwrap();
        // The agent replaces its files and never changes one, so a link is a copy, with the tag.
        for file in children(&self.volume().join(STATE)) {
            fs::hard_link(&file, state.join(file.file_name().unwrap())).unwrap();
        }
        copy
    }
}
