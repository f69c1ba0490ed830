//! The files that go on top of the base's root.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_model::{Digest, Invalid};

use super::oci::Entry;

/// The size of the root partition.
pub const MAX_FILE_BYTES: usize = 1 << 30;

/// A node mounts other file systems here.
const HIDDEN: [&str; 8] = ["dev", "proc", "run", "sys", "tmp", "var", "etc/cni", "etc/kubernetes"];
const RESERVED: [&str; 2] = ["usr/lib/modules", "usr/share/cairn"];
/// A program in one of these can take the place of its namesake in another.
const PROGRAM_FOLDERS: [&str; 4] = ["usr/bin", "usr/sbin", "usr/local/bin", "usr/local/sbin"];

/// Paths have no leading slash.
pub struct Overlay {
    base: PathBuf,
    entries: BTreeMap<String, Entry>,
    /// Files of the cache, whose paths stand for their content.
    links: BTreeMap<String, PathBuf>,
}

impl Overlay {
    pub fn on(base: PathBuf) -> Self {
        Self { base, entries: BTreeMap::new(), links: BTreeMap::new() }
    }

    /// Adds a file of the build's own, which may replace the base's.
    pub fn put(&mut self, path: &str, content: impl Into<Vec<u8>>, mode: u32) {
        self.entries.insert(path.into(), Entry::File { content: content.into(), mode });
    }

    pub fn symlink(&mut self, path: &str, target: &str) {
        self.entries.insert(path.into(), Entry::Symlink { target: target.into() });
    }

    pub fn link(&mut self, path: &str, cached: PathBuf) {
        self.links.insert(path.into(), cached);
    }

    /// Adds something of the user's, after each of its parent folders. So no path leads through a symbolic link.
    pub fn add_extra(&mut self, path: &str, entry: Entry) -> Result<(), Invalid> {
        let refuse = |cause: &str| Err(Invalid(format!("cannot add /{path}: {cause}")));
        let within = |folders: &[&str]| folders.iter().any(|folder| Path::new(path).starts_with(folder));
        if within(&HIDDEN) {
            return refuse("a node mounts another file system there; put it under /usr, /etc or /opt");
        }
        if within(&RESERVED) {
            return refuse("the build fills that folder; use --module or --oci");
        }
        let in_base = fs::symlink_metadata(self.base.join(path));
        let is_folder = |entry: &Entry| matches!(entry, Entry::Folder { .. });
        if is_folder(&entry) {
            if self.entries.get(path).is_some_and(is_folder) || in_base.as_ref().is_ok_and(fs::Metadata::is_dir) {
                return Ok(());
            }
            if in_base.is_ok_and(|found| found.is_symlink()) {
                return refuse("the image has a symbolic link there; use the folder that it leads to, under /usr");
            }
        }
        if self.has(path) {
            return refuse("the image has it already, and nothing is replaced");
        }
        if let Some((_, name)) = path.rsplit_once('/').filter(|(folder, _)| PROGRAM_FOLDERS.contains(folder))
            && let Some(folder) = PROGRAM_FOLDERS.iter().find(|folder| self.has(&format!("{folder}/{name}")))
        {
            return refuse(&format!("it could be run in place of /{folder}/{name}; give it another name"));
        }
        self.entries.insert(path.into(), entry);
        Ok(())
    }

    pub fn has(&self, path: &str) -> bool {
        let in_base = || fs::symlink_metadata(self.base.join(path)).is_ok();
        self.entries.contains_key(path) || self.links.contains_key(path) || in_base()
    }

    /// Differs whenever the result would.
    pub fn fingerprint(&self) -> String {
        let describe = |entry: &Entry| match entry {
            Entry::File { content, mode } => format!("file {} {mode:o}", Digest::of(content)),
            Entry::Folder { mode } => format!("folder {mode:o}"),
            Entry::Symlink { target } => format!("link to {target}"),
        };
        let entries: Vec<_> = self.entries.iter().map(|(path, entry)| (path, describe(entry))).collect();
        Digest::of(format!("{:?} {entries:?} {:?}", self.base, self.links)).to_string()
    }

    pub fn write_to(&self, folder: &Path) -> Result<()> {
        let place = |path: &str, make: &dyn Fn(&Path) -> std::io::Result<()>| {
            let target = folder.join(path);
            let made = fs::create_dir_all(target.parent().unwrap_or(folder)).and_then(|()| make(&target));
            made.with_context(|| format!("cannot write {}", target.display()))
        };
        for (path, entry) in &self.entries {
            place(path, &|at| match entry {
                Entry::File { content, mode } => {
                    fs::write(at, content).and_then(|()| fs::set_permissions(at, Permissions::from_mode(*mode)))
                }
                Entry::Folder { .. } => fs::create_dir_all(at),
                Entry::Symlink { target } => symlink(target, at),
            })?;
        }
        // The folder may be on another file system than the cache.
        let link = |cached: &Path, at: &Path| fs::hard_link(cached, at).or_else(|_| fs::copy(cached, at).map(drop));
        self.links.iter().try_for_each(|(path, cached)| place(path, &|at| link(cached, at)))
    }
}

#[cfg(test)]
mod tests {
    use cairn_os::files;

    use super::*;

    #[test]
    fn an_extra_neither_replaces_a_file_nor_leads_through_a_link() {
        let base = tempfile::tempdir().unwrap();
        files::write(&base.path().join("usr/bin/crun"), "", 0o755).unwrap();
        symlink("usr/bin", base.path().join("bin")).unwrap();
        let mut overlay = Overlay::on(base.path().into());
        overlay.put("usr/bin/cairnd", "", 0o755);
        overlay.link("usr/bin/kubelet", "cached".into());

        let (file, folder) = (|| Entry::File { content: Vec::new(), mode: 0o644 }, || Entry::Folder { mode: 0o755 });
        let link = Entry::Symlink { target: "/etc".into() };
        for (path, entry) in [("usr", folder()), ("opt", folder()), ("opt", folder()), ("opt/out", link)] {
            overlay.add_extra(path, entry).unwrap();
        }
        for (path, entry, cause) in [
            ("usr/bin/crun", file(), "has it already"),
            ("usr/bin/cairnd", file(), "has it already"),
            ("usr/bin/kubelet", folder(), "has it already"),
            ("usr/bin", file(), "has it already"),
            ("opt/out", folder(), "has it already"),
            ("bin", folder(), "symbolic link"),
            ("usr/sbin/kubelet", file(), "in place of /usr/bin/kubelet"),
            ("etc/kubernetes", folder(), "mounts another"),
            ("usr/share/cairn", folder(), "the build fills"),
        ] {
            let error = overlay.add_extra(path, entry).unwrap_err().0;
            assert!(error.contains(cause), "{error}");
        }
    }
}
