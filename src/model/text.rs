//! Text as people save it, and as a terminal may safely show it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use zeroize::Zeroizing;

use super::Invalid;
pub use super::toml_file::{parse_pasted_toml, parse_toml};

/// Decodes UTF-8, or UTF-16 that has a byte order mark, and turns line ends into `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, Invalid> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // Without its mark, UTF-16 passes for UTF-8 that is full of NULs. Those at the end are a C string's, or padding.
    if is_malformed || text.trim_end_matches('\0').contains('\0') {
        return Err(Invalid("this is neither UTF-8 nor UTF-16 with a byte order mark; save it as UTF-8".into()));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Text as UEFI passes it: UTF-16 with a final NUL.
pub fn uefi_string(text: &str) -> Vec<u8> {
    text.encode_utf16().chain([0]).flat_map(u16::to_le_bytes).collect()
}

/// Undoes what pasting from a web page adds: every kind of space becomes the plain one, and what has no width goes.
pub(super) fn plain_spaces(text: &str) -> String {
    text.chars().filter(|c| !is_invisible(*c)).map(|c| if is_odd_space(c) { ' ' } else { c }).collect()
}

pub(super) fn is_odd_space(c: char) -> bool {
    is_invisible(c) || (c.is_whitespace() && !matches!(c, ' ' | '\t' | '\n' | '\r'))
}

/// With plain spaces, and none at either end of a line.
pub(super) fn tidy(text: &str) -> String {
    let plain = Zeroizing::new(plain_spaces(text));
    plain.split('\n').map(|line| line.trim_matches([' ', '\t'])).collect::<Vec<_>>().join("\n")
}

fn without_spaces(text: &str) -> Zeroizing<String> {
    Zeroizing::new(text.chars().filter(|c| !c.is_whitespace() && !is_invisible(*c)).collect())
}

fn is_invisible(c: char) -> bool {
    matches!(c, '\u{ad}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}')
}

/// The known name that `written` most likely stands for, if any is near.
pub fn closest<'a>(written: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    const MAX_BYTES: usize = 100;
    const MAX_SLIPS: usize = 3;
    /// Shorter names are part of too many others.
    const MIN_PART: usize = 4;
    if written.len() > MAX_BYTES {
        return None;
    }
    let fold = |name: &str| name.to_ascii_lowercase().replace(['-', '_'], "");
    let written = fold(written);
    let near = known.into_iter().filter_map(|name| {
        let folded = fold(name);
        let (slips, shorter) = (strsim::osa_distance(&written, &folded), written.len().min(folded.len()));
        let is_part = shorter >= MIN_PART && (folded.contains(&written) || written.contains(&folded));
        (slips <= (shorter / 3).min(MAX_SLIPS) || is_part).then_some((slips, name))
    });
    near.min_by_key(|(slips, _)| *slips).map(|(_, name)| name)
}

/// Escapes whatever a terminal would act on, except line ends and tabs.
pub fn printable(text: &str) -> String {
    escaped(text, |c| c.escape_default().to_string())
}

/// Like [`printable`], for JSON, whose meaning stays. JSON itself escapes only the first 32 control characters.
pub fn printable_json(json: &str) -> String {
    escaped(json, |c| format!("\\u{:04x}", u32::from(c)))
}

fn escaped(text: &str, escape: fn(char) -> String) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || (c.is_control() && c != '\n' && c != '\t') {
            shown += &escape(c);
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Untrusted text as one short line.
pub fn one_line(text: &str) -> String {
    const MAX_CHARACTERS: usize = 200;
    let line = printable(&text.replace(['\n', '\t'], " "));
    if line.chars().count() > MAX_CHARACTERS { format!("{line:.MAX_CHARACTERS$}...") } else { line }
}

/// The start of untrusted text, in quotes and escaped. A precision, as in `{:.80?}`, does not shorten a string.
pub fn quoted(text: &str) -> String {
    format!("{:?}", format!("{text:.200}"))
}

/// Names for a message, which stays short however many there are.
pub fn some_of(names: &[String]) -> String {
    const SHOWN: usize = 20;
    match names.split_at_checked(SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// Decodes exactly `N` bytes of hex, written as for [`from_hex`].
pub fn parse_hex<const N: usize>(text: &str, what: &str) -> Result<[u8; N], Invalid> {
    let bytes = from_hex(text).map(Zeroizing::new).and_then(|bytes| <[u8; N]>::try_from(bytes.as_slice()).ok());
    bytes.ok_or_else(|| Invalid(format!("{what} must be {} hexadecimal digits", 2 * N)))
}

/// Decodes hex in either case, with or without `0x`, `sha256:`, `sha384:`, colons or spaces.
pub fn from_hex(text: &str) -> Option<Vec<u8>> {
    let mut lower = without_spaces(text);
    lower.make_ascii_lowercase();
    let digits = ["0x", "sha256:", "sha384:"].into_iter().find_map(|prefix| lower.strip_prefix(prefix));
    let digits = Zeroizing::new(digits.unwrap_or(lower.as_str()).replace(':', ""));
    hex::decode(digits.as_bytes()).ok()
}

/// Decodes base64 that was saved as any text, on one line or many.
pub fn from_base64(bytes: &[u8]) -> Option<Vec<u8>> {
    let text = Zeroizing::new(decode(bytes).ok()?);
    STANDARD.decode(without_spaces(&text).as_bytes()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quotation_is_short_and_escaped() {
        assert_eq!(quoted(&"é\n".repeat(9000)), format!("\"{}\"", "é\\n".repeat(100)));
    }

    #[test]
    fn encodings_and_line_ends_give_the_same_text() {
        let le: Vec<u8> = "\u{feff}a = 1\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        let be: Vec<u8> = "\u{feff}a = 1\n".encode_utf16().flat_map(u16::to_be_bytes).collect();
        for bytes in [b"\xef\xbb\xbfa = 1\r\n".as_slice(), &le, &be] {
            assert_eq!(decode(bytes).unwrap(), "a = 1\n");
        }
        assert!(decode(b"\xff\xfea").is_err());
        assert!(decode(&le[2..]).is_err());
    }

    #[test]
    fn escape_sequences_do_not_reach_a_terminal() {
        assert_eq!(printable("a\x1b[2J\r\n"), "a\\u{1b}[2J\\r\n");
    }

    #[test]
    fn hex_is_read_as_people_write_it() {
        for text in ["0aFf", "0X0AFF", " 0a:ff ", "SHA256:0aff", "sha384:0aff", "0a\u{a0}ff\u{200b}"] {
            assert_eq!(parse_hex(text, "it"), Ok([0x0a, 0xff]));
        }
        assert!(parse_hex::<2>("0a", "it").is_err());
    }
}
