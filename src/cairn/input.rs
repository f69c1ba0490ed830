//! Reading a user's files.

use std::path::Path;

use anyhow::{Context, Result};
use cairn_attest::Policy;
use cairn_model::Invalid;
use cairn_os::files;
use zeroize::Zeroizing;

pub const MAX_FILE_BYTES: usize = Policy::MAX_BYTES;

/// A file that cannot be read, or is longer than `limit`, is bad input.
pub fn bytes(path: &Path, limit: usize) -> Result<Vec<u8>, Invalid> {
    files::read(path, limit).map_err(|error| Invalid(format!("{error:#}")))
}

/// Reads and parses a file of the user's. Whatever is wrong with it is bad input, and names the file.
pub fn read<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, Invalid>) -> Result<T> {
    parse(&Zeroizing::new(bytes(path, MAX_FILE_BYTES)?)).with_context(|| path.display().to_string())
}

pub fn read_if_present<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, Invalid>) -> Result<Option<T>> {
    path.exists().then(|| read(path, parse)).transpose()
}
