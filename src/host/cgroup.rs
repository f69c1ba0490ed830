//! Control groups for the agent's own children.

use std::path::{Path, PathBuf};
use std::{fs, io};

const ROOT: &str = "/sys/fs/cgroup";

#[derive(Clone)]
pub struct Cgroup {
    folder: PathBuf,
    cpu_weight: u16,
}

impl Cgroup {
    pub fn new(name: &str, cpu_weight: u16) -> Self {
        Self { folder: Path::new(ROOT).join(name), cpu_weight }
    }

    /// Moves a process here with all of its threads, and makes the group if need be.
    pub fn add(&self, process: u32) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        fs::write(self.folder.join("cpu.weight"), self.cpu_weight.to_string())?;
        fs::write(self.folder.join("cgroup.procs"), process.to_string())
    }
}
