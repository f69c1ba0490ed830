//! Tells evidence that was saved as text from evidence that is wrong. Nothing is decoded: only the user knows which
//! field of a JSON file is meant, and an attestation result must be about the bytes that they gave.

use cairn_model::{Invalid, text};

const DECODE_IT: &str = "decode hex with `xxd -r -p` and base64 with `base64 -d`, or take a field out with `jq -r`";

/// Every report, quote, signature and log has bytes that no text has.
pub fn require_binary(bytes: &[u8]) -> Result<(), Invalid> {
    if bytes.is_empty() {
        return Err(Invalid("the file is empty; save the evidence again".into()));
    }
    if is_text(bytes) {
        return Err(Invalid(format!("this is text, and not binary evidence; {DECODE_IT}")));
    }
    Ok(())
}

/// The text of a JSON object. Any fault inside it is for its reader to name.
pub fn json_object(bytes: &[u8]) -> Result<String, Invalid> {
    let json = text::decode(bytes)?;
    if !json.trim_start().starts_with('{') {
        return Err(Invalid(format!("this is not a JSON object; {DECODE_IT}")));
    }
    Ok(json)
}

/// For a file that could not be read.
pub fn explain(bytes: &[u8], cause: Invalid) -> Invalid {
    if is_text(bytes) { Invalid(format!("{cause}; if this is text that encodes it, {DECODE_IT}")) } else { cause }
}

fn is_text(bytes: &[u8]) -> bool {
    text::decode(bytes).is_ok_and(|text| !text.is_empty() && text.chars().all(|c| !c.is_control() || c.is_whitespace()))
}
