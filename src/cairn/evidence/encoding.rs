//! Tells evidence that was saved as text from evidence that is wrong. Nothing is decoded: only the user knows which
//! field of a JSON file is meant, and a verdict must be about the bytes that they gave.

use cairn_model::{Invalid, text};

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    Hex,
    Base64,
    Base64Url,
    Json,
    /// Such as PEM, or a hex dump with offsets.
    OtherText,
}

/// Every report, quote, signature and log has bytes that no text has.
pub fn require_binary(bytes: &[u8]) -> Result<(), Invalid> {
    if bytes.is_empty() {
        return Err(Invalid("the file is empty; save the evidence again".into()));
    }
    Encoding::of(bytes).map_or(Ok(()), |encoding| Err(encoding.instead_of("binary evidence")))
}

/// Refuses a JSON object that is wrapped in another encoding. Any other fault is for its reader to name.
pub fn require_json(bytes: &[u8]) -> Result<(), Invalid> {
    match Encoding::of(bytes) {
        Some(Encoding::Json) if text::decode(bytes)?.trim_start().starts_with('"') => {
            Err(Invalid("this is a JSON string, and not the object in it; take that out with `jq -j .`".into()))
        }
        Some(Encoding::Json | Encoding::OtherText) | None => Ok(()),
        Some(encoding) => Err(encoding.instead_of("JSON")),
    }
}

/// For a file that could not be read: its encoding if it has one, and otherwise `cause`.
pub fn explain(bytes: &[u8], cause: Invalid) -> Invalid {
    match Encoding::of(bytes) {
        Some(Encoding::OtherText) | None => cause,
        Some(encoding) => Invalid(format!("{cause}: {}", encoding.instead_of("the file itself"))),
    }
}

impl Encoding {
    fn of(bytes: &[u8]) -> Option<Self> {
        let decoded = text::tidy(&text::decode(bytes).ok()?);
        let content = decoded.trim();
        if content.chars().any(|c| c.is_control() && !c.is_whitespace()) {
            return None;
        }
        let is_made_of = |signs: &str| content.chars().all(|c| c.is_ascii_alphanumeric() || signs.contains(c));
        Some(match content {
            "" => Self::OtherText,
            _ if content.starts_with(['{', '[', '"']) => Self::Json,
            _ if text::from_hex(content).is_some() => Self::Hex,
            _ if is_made_of("+/=\n") => Self::Base64,
            _ if is_made_of("-_=\n") => Self::Base64Url,
            _ => Self::OtherText,
        })
    }

    fn instead_of(self, wanted: &str) -> Invalid {
        let (name, advice) = match self {
            Self::Hex => ("hex", "decode it with `xxd -r -p`"),
            Self::Base64 => ("base64", "decode it with `base64 -d`"),
            Self::Base64Url => ("base64url", "decode it with `basenc --base64url -d`"),
            Self::Json => ("JSON", "take out the field that holds it, as with `jq -r .FIELD | base64 -d`"),
            Self::OtherText => ("text", "give the bytes as the machine wrote them"),
        };
        Invalid(format!("this is {name}, and not {wanted}; {advice}"))
    }
}
