//! Where `--output` and `--save` write. What is there already is never lost.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cairn_model::Invalid;
use cairn_os::files;

use super::{output, private_keys};

const STANDARD_OUTPUT: &str = "-";

/// A place that was found free for a command's file.
pub struct Destination {
    /// As the user named it, made absolute, or `-`.
    pub path: String,
    /// `None` for standard output. The path has no link in it, so a link stays and its target is written.
    pub file: Option<PathBuf>,
    replaces: bool,
}

impl Destination {
    /// A file that exists is refused, unless it is empty or passes `may_replace`. `kind` says what would pass.
    pub fn choose(named: &Path, kind: &str, may_replace: impl FnOnce(&Path) -> bool) -> Result<Self, Invalid> {
        if named == Path::new(STANDARD_OUTPUT) {
            return Ok(Self { path: STANDARD_OUTPUT.into(), file: None, replaces: false });
        }
        let unusable = |error| Invalid(format!("cannot write {}: {error}; name another file", named.display()));
        let refused = |what: &str| Invalid(format!("{} {what}", named.display()));
        let path = std::path::absolute(named).map_err(unusable)?;
        let file = private_keys::resolve(&path);
        let replaces = match fs::metadata(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(unusable(error)),
            Err(_) if path.is_symlink() => return Err(refused("is a link to nothing; name another file")),
            Err(_) => false,
            Ok(found) if !found.is_file() => {
                return Err(refused("is not a regular file; name one, or give - for standard output"));
            }
            Ok(found) if found.len() == 0 || may_replace(&file) => true,
            Ok(_) => return Err(refused(&format!("exists and is not {kind}; move it away, or name another file"))),
        };
        Ok(Self { path: path.display().to_string(), file: Some(file), replaces })
    }

    pub fn write(&self, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
        match &self.file {
            None => output::print_file(content.as_ref()),
            Some(file) if self.replaces => files::write(file, content, mode),
            // It fails if something has appeared there since the check.
            Some(file) => files::create(file, content, mode),
        }
    }

    /// For content with a private key, which neither other users nor git may take.
    pub fn write_key(&self, content: impl AsRef<[u8]>) -> Result<()> {
        if let Some(file) = &self.file {
            private_keys::cover_file(file)?;
        }
        self.write(content, files::SECRET)
    }
}

/// For a command that renames files of these names into a folder, which would replace a link too.
pub fn check_folder<'a>(
    folder: &Path,
    names: impl Iterator<Item = &'a str>,
    kind: &str,
    may_replace: bool,
) -> Result<(), Invalid> {
    for path in names.map(|name| folder.join(name)) {
        if path.is_symlink() {
            return Err(Invalid(format!("{} is a link; move it away, or name another folder", path.display())));
        }
        Destination::choose(&path, kind, |_| may_replace)?;
    }
    Ok(())
}
