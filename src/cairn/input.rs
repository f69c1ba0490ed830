//! Reading a user's files.

use std::path::Path;

use anyhow::{Context, Result};
use cairn_attest::Policy;
use cairn_model::Invalid;
use cairn_os::files;
use zeroize::Zeroizing;

pub const MAX_FILE_BYTES: usize = Policy::MAX_BYTES;

/// Reads and parses a file of the user's. Whatever is wrong with it is bad input, and names the file.
pub fn read<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, Invalid>) -> Result<T> {
    let bytes = Zeroizing::new(files::read(path, MAX_FILE_BYTES).map_err(|error| Invalid(format!("{error:#}")))?);
    parse(&bytes).with_context(|| path.display().to_string())
}
