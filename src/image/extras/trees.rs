//! Extra files. Of their attributes only "executable" is kept, so owner, times and umask change nothing.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use cairn_model::Invalid;
use cairn_os::files;

use super::Reader;
use crate::oci::Entry;
use crate::{checks, recipe, tree};

pub(super) fn read(top: &Path, reader: &mut Reader, entries: &mut Vec<(String, Entry)>) -> Result<(), Invalid> {
    let invalid = |error: anyhow::Error| Invalid(format!("{error:#}"));
    checks::no_way_in(top).map_err(invalid)?;
    for (path, metadata) in tree::list(top).map_err(invalid)? {
        let source = top.join(&path);
        let text = |path: &Path| {
            path.to_str()
                .map(String::from)
                .ok_or_else(|| Invalid(format!("{} is not named in UTF-8", source.display())))
        };
        let entry = if metadata.is_dir() {
            Entry::Folder { mode: recipe::EXECUTABLE }
        } else if metadata.is_symlink() {
            Entry::Symlink { target: text(&fs::read_link(&source).map_err(|error| invalid(error.into()))?)? }
        } else {
            let mode = if metadata.permissions().mode() & 0o111 == 0 { files::PUBLIC } else { recipe::EXECUTABLE };
            Entry::File { content: reader.read(&source)?, mode }
        };
        entries.push((text(&path)?, entry));
    }
    Ok(())
}
