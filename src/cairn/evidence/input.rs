//! The files and values that `cairn evidence` is given.

use std::path::Path;
use std::str::FromStr;

use anyhow::{Context as _, Result};
use cairn_attest::{Bytes, Refusal, refuse};
use cairn_model::{Invalid, text};
use cairn_os::files;

use super::encoding;

/// A CCEL comes with its whole buffer, of a MiB or so.
const MAX_FILE_BYTES: usize = 4 * 1024 * 1024;

/// Bytes of any length, written in hex.
#[derive(Clone)]
pub struct HexBytes(pub Vec<u8>);

impl FromStr for HexBytes {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text::from_hex(text).map(Self).ok_or_else(|| Invalid("give two hexadecimal digits for each byte".into()))
    }
}

fn bytes(path: &Path) -> Result<Vec<u8>> {
    Ok(files::read(path, MAX_FILE_BYTES).map_err(|error| Invalid(format!("{error:#}")))?)
}

pub fn parsed<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, Invalid>) -> Result<T> {
    parse(&bytes(path)?).with_context(|| path.display().to_string())
}

/// A report, quote, signature or log, as its maker wrote it.
pub fn binary(path: &Path) -> Result<Vec<u8>> {
    parsed(path, |bytes| encoding::require_binary(bytes).map(|()| bytes.to_vec()))
}

/// A certificate, key or revocation list, which has forms in text too.
pub fn pem_or_der<T>(path: &Path, parse: impl FnOnce(&[u8]) -> Result<T, Invalid>) -> Result<T> {
    parsed(path, |bytes| parse(bytes).map_err(|cause| encoding::explain(bytes, cause)))
}

pub fn check_nonce(what: &str, signed: &[u8], wanted: Option<&HexBytes>) -> Result<(), Refusal> {
    if let Some(HexBytes(wanted)) = wanted.filter(|wanted| wanted.0 != signed) {
        refuse!(WrongBinding, "{what} includes the nonce {:?}, not {:?}", hex::encode(signed), hex::encode(wanted));
    }
    Ok(())
}

/// Guests fill a shorter value with zeros.
pub fn check_padded(what: &str, signed: Option<Bytes<64>>, wanted: Option<&HexBytes>) -> Result<(), Refusal> {
    let Some(HexBytes(wanted)) = wanted else { return Ok(()) };
    let Some(signed) = signed else { refuse!(WrongBinding, "the evidence has no {what}") };
    if !signed.0.strip_prefix(wanted.as_slice()).is_some_and(|rest| rest.iter().all(|byte| *byte == 0)) {
        refuse!(WrongBinding, "the {what} is {signed}, not {:?}", hex::encode(wanted));
    }
    Ok(())
}
