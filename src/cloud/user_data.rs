//! Unwraps a node's configuration. The agent measures what comes out, and `cairn image measure` predicts from the same.

use std::io::Read;

use cairn_model::{Invalid, NodeConfig, text};
use flate2::read::GzDecoder;

const GZIP: [u8; 2] = [0x1f, 0x8b];
/// Azure's own base64, a tool's, gzip, and the owner's base64.
const MAX_WRAPPINGS: usize = 4;
/// Room for the largest configuration as base64 in UTF-16.
const MAX_INFLATED_BYTES: usize = 4 * NodeConfig::MAX_BYTES;

/// Takes off base64 and gzip. A configuration is never valid base64 itself, since its owner key is in quotes.
pub fn unwrap(mut bytes: Vec<u8>) -> Result<Vec<u8>, Invalid> {
    for _ in 0..MAX_WRAPPINGS {
        if bytes.starts_with(&GZIP) {
            bytes = inflate(&bytes)?;
        } else if let Some(decoded) = text::from_base64(&bytes) {
            bytes = decoded;
        } else {
            break;
        }
    }
    if bytes.len() > NodeConfig::MAX_BYTES { Err(too_long()) } else { Ok(bytes) }
}

pub fn is_wrapped(bytes: &[u8]) -> bool {
    bytes.starts_with(&GZIP) || text::from_base64(bytes).is_some_and(|decoded| !decoded.is_empty())
}

fn inflate(bytes: &[u8]) -> Result<Vec<u8>, Invalid> {
    let mut plain = Vec::new();
    let read = GzDecoder::new(bytes).take(MAX_INFLATED_BYTES as u64 + 1).read_to_end(&mut plain);
    read.map_err(|error| Invalid(format!("its gzip is damaged ({error}); compress the file again")))?;
    if plain.len() > MAX_INFLATED_BYTES { Err(too_long()) } else { Ok(plain) }
}

fn too_long() -> Invalid {
    Invalid(format!("it is over the limit of {} bytes", NodeConfig::MAX_BYTES))
}
