//! Unwraps a node's configuration. The agent measures what comes out, and `cairn image measure` predicts from the same.

use std::io::Read;

use cairn_model::{Invalid, NodeConfig, text};
use flate2::read::GzDecoder;

const GZIP: [u8; 2] = [0x1f, 0x8b];

/// What a node measures: the file in `bytes`, which is within the limit of a configuration.
pub fn unwrap(bytes: Vec<u8>) -> Result<Vec<u8>, Invalid> {
    let file = content(bytes)?;
    if file.len() > NodeConfig::MAX_BYTES { Err(too_long()) } else { Ok(file) }
}

/// Takes off base64 and then gzip, as OpenTofu's `base64gzip` and `gzip | base64` put them on. Each is optional.
/// A configuration is never valid base64 itself, since its owner key is in quotes.
pub fn content(bytes: Vec<u8>) -> Result<Vec<u8>, Invalid> {
    let decoded = text::from_base64(&bytes).unwrap_or(bytes);
    let file = if decoded.starts_with(&GZIP) { inflate(&decoded)? } else { decoded };
    if file.starts_with(&GZIP) || text::from_base64(&file).is_some_and(|inner| !inner.is_empty()) {
        let advice = "give the file as it is, or with at most gzip and then base64 applied";
        return Err(Invalid(format!("once unwrapped it is still in base64 or gzip; {advice}")));
    }
    Ok(file)
}

fn inflate(bytes: &[u8]) -> Result<Vec<u8>, Invalid> {
    let mut plain = Vec::new();
    let read = GzDecoder::new(bytes).take(NodeConfig::MAX_BYTES as u64 + 1).read_to_end(&mut plain);
    read.map_err(|error| Invalid(format!("its gzip is damaged ({error}); compress the file again")))?;
    if plain.len() > NodeConfig::MAX_BYTES { Err(too_long()) } else { Ok(plain) }
}

fn too_long() -> Invalid {
    Invalid(format!("it is over the limit of {} bytes", NodeConfig::MAX_BYTES))
}
