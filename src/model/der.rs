//! The one reader of certificates and keys: as DER, as PEM, or as PEM's base64 without its first and last line.

use pem::Pem;
use zeroize::Zeroizing;

use super::{Invalid, text};

pub const CERTIFICATE: &str = "CERTIFICATE";

/// Returns at least one. DER may have padding after it, and PEM other blocks.
pub fn certificates(bytes: &[u8]) -> Result<Vec<Vec<u8>>, Invalid> {
    let mut found = leading_certificates(bytes);
    if found.is_empty() {
        found = labelled(bytes, CERTIFICATE);
    }
    if found.is_empty() {
        found = leading_certificates(&text::from_base64(bytes).unwrap_or_default());
    }
    if found.is_empty() {
        return Err(Invalid("this is not a certificate in PEM or DER form".into()));
    }
    Ok(found)
}

/// The first item in any form. It is for the caller to parse.
pub fn first(bytes: &[u8]) -> Vec<u8> {
    let block = blocks(bytes).into_iter().next().map(Pem::into_contents);
    block.or_else(|| text::from_base64(bytes)).unwrap_or_else(|| bytes.to_vec())
}

/// The content of each PEM block with this label.
pub fn labelled(bytes: &[u8], label: &str) -> Vec<Vec<u8>> {
    blocks(bytes).into_iter().filter(|block| block.tag() == label).map(Pem::into_contents).collect()
}

/// PEM blocks, however they are indented or spaced. There are none if one is damaged.
pub fn blocks(bytes: &[u8]) -> Vec<Pem> {
    pem::parse_many(pem_text(bytes).as_bytes()).unwrap_or_default()
}

/// Whether something begins that does not end. The readers pass over that, and return what came before it.
pub fn is_cut_short(bytes: &[u8]) -> bool {
    /// A SEQUENCE with two bytes of length, as every certificate begins.
    const START: &[u8] = &[0x30, 0x82];
    let der = text::from_base64(bytes).unwrap_or_else(|| bytes.to_vec());
    let whole = leading_certificates(&der);
    let rest = &der[whole.iter().map(Vec::len).sum()..];
    if !whole.is_empty() {
        return rest.starts_with(&START[..1]);
    }
    let (text, blocks) = (pem_text(bytes), blocks(bytes).len());
    let last_line = text.lines().next_back().unwrap_or("none");
    rest.starts_with(START)
        || "-----BEGIN".starts_with(last_line)
        || ["-----BEGIN", "-----END"].iter().any(|mark| text.matches(mark).count() != blocks)
}

fn pem_text(bytes: &[u8]) -> Zeroizing<String> {
    let decoded = Zeroizing::new(text::decode(bytes).unwrap_or_default());
    let tidy = Zeroizing::new(text::tidy(&decoded));
    // The parser would take all before an empty line for headers, and would find a block in a comment.
    let is_header = |line: &str| line.contains(':') && !line.contains("-----");
    let lines: Vec<&str> =
        tidy.lines().filter(|line| !line.is_empty() && !line.starts_with('#') && !is_header(line)).collect();
    Zeroizing::new(lines.join("\n"))
}

fn leading_certificates(mut rest: &[u8]) -> Vec<Vec<u8>> {
    let mut found = Vec::new();
    while let Ok((after, certificate)) = x509_parser::parse_x509_certificate(rest) {
        found.push(certificate.as_raw().to_vec());
        rest = after;
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_and_blocks_in_comments_are_passed_over() {
        let commented = "# -----BEGIN A-----\n# b2xk\n# -----END A-----\n";
        let text = format!("{commented}-----BEGIN A-----\nComment: ours\n\nbmV3\n-----END A-----\n");
        assert_eq!(labelled(text.as_bytes(), "A"), [b"new".to_vec()]);
    }
}
