//! Where `--output` and `--save` write. What is there already is never lost.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Result;
use cairn_model::Invalid;
use cairn_os::files;

use super::{gitignore, output};

const STANDARD_OUTPUT: &str = "-";

/// A place that was found free for a command's file.
pub struct Destination {
    /// As the user named it, made absolute, or `-`.
    pub path: String,
    place: Place,
}

/// The paths have no link in them, so a link stays and its target is written.
enum Place {
    StandardOutput,
    New(PathBuf),
    Replaced(PathBuf),
}

impl Destination {
    /// A file that exists is refused, unless it is empty or passes `may_replace`. `kind` says what would pass.
    pub fn choose(named: &Path, kind: &str, may_replace: impl FnOnce(&Path) -> bool) -> Result<Self, Invalid> {
        if named == Path::new(STANDARD_OUTPUT) {
            return Ok(Self { path: STANDARD_OUTPUT.into(), place: Place::StandardOutput });
        }
        let unusable = |error| Invalid(format!("cannot write {}: {error}; name another file", named.display()));
        let refused = |what: &str| Invalid(format!("{} {what}", named.display()));
        let path = std::path::absolute(named).map_err(unusable)?;
        let file = resolve(&path);
        let place = match fs::metadata(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(unusable(error)),
            Err(_) if path.is_symlink() => return Err(refused("is a link to nothing; name another file")),
            Err(_) => Place::New(file),
            Ok(found) if !found.is_file() => {
                return Err(refused("is not a regular file; name one, or give - for standard output"));
            }
            Ok(found) if found.len() == 0 || may_replace(&file) => Place::Replaced(file),
            Ok(_) => return Err(refused(&format!("exists and is not {kind}; move it away, or name another file"))),
        };
        Ok(Self { path: path.display().to_string(), place })
    }

    /// `None` for standard output.
    pub fn file(&self) -> Option<&Path> {
        match &self.place {
            Place::StandardOutput => None,
            Place::New(file) | Place::Replaced(file) => Some(file),
        }
    }

    pub fn write(&self, content: impl AsRef<[u8]>, mode: u32) -> Result<()> {
        match &self.place {
            Place::StandardOutput => output::print_file(content.as_ref()),
            // It fails if something has appeared there since the check.
            Place::New(file) => files::create(file, content, mode),
            Place::Replaced(file) => files::write(file, content, mode),
        }
    }

    /// For content with a private key, which neither other users nor git may take.
    pub fn write_key(&self, content: impl AsRef<[u8]>) -> Result<()> {
        if let Some(file) = self.file() {
            gitignore::cover_file(file)?;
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

/// An absolute path with the links resolved, as far as it exists.
pub fn resolve(path: &Path) -> PathBuf {
    let resolved = path.ancestors().find_map(|existing| {
        let rest = path.strip_prefix(existing).ok()?.components();
        Some(existing.canonicalize().ok()?.components().chain(rest).collect())
    });
    resolved.unwrap_or_else(|| path.to_owned())
}
