//! The one reader of certificates and keys: as DER, as PEM, or as PEM's base64 without its first and last line.

use pem::Pem;
use zeroize::Zeroizing;

use super::{Invalid, text};

pub const CERTIFICATE: &str = "CERTIFICATE";

/// A policy is text, so it holds DER as base64.
enum Form {
    Pem(Zeroizing<String>),
    Der(Zeroizing<Vec<u8>>),
}

impl Form {
    fn of(bytes: &[u8]) -> Self {
        match text::decode(bytes).map(Zeroizing::new) {
            Ok(text) if text.contains("-----") => Self::Pem(significant_lines(&text)),
            Ok(_) => Self::Der(text::from_base64(bytes).unwrap_or_default().into()),
            Err(_) => Self::Der(bytes.to_vec().into()),
        }
    }
}

/// Returns at least one. DER may have padding after it, and PEM other blocks.
pub fn certificates(bytes: &[u8]) -> Result<Vec<Vec<u8>>, Invalid> {
    let found = match Form::of(bytes) {
        Form::Pem(_) => labelled(bytes, CERTIFICATE),
        Form::Der(der) => leading_certificates(&der).0,
    };
    if found.is_empty() {
        return Err(Invalid("this is not a certificate in PEM or DER form".into()));
    }
    Ok(found)
}

/// The first item in any form. It is for the caller to parse.
pub fn first(bytes: &[u8]) -> Vec<u8> {
    match Form::of(bytes) {
        Form::Pem(text) => pem::parse(text.as_bytes()).map(Pem::into_contents).unwrap_or_default(),
        Form::Der(der) => der.to_vec(),
    }
}

/// The content of each PEM block with this label.
pub fn labelled(bytes: &[u8], label: &str) -> Vec<Vec<u8>> {
    blocks(bytes).into_iter().filter(|block| block.tag() == label).map(Pem::into_contents).collect()
}

/// PEM blocks, however they are indented or spaced. There are none if one is damaged.
pub fn blocks(bytes: &[u8]) -> Vec<Pem> {
    let Form::Pem(text) = Form::of(bytes) else { return Vec::new() };
    pem::parse_many(text.as_bytes()).unwrap_or_default()
}

/// Whether something begins that does not end. The readers pass over that, and return what came before it.
pub fn is_cut_short(bytes: &[u8]) -> bool {
    /// Every certificate is an ASN.1 SEQUENCE.
    const SEQUENCE: u8 = 0x30;
    match Form::of(bytes) {
        Form::Der(der) => leading_certificates(&der).1.starts_with(&[SEQUENCE]),
        Form::Pem(text) => {
            let whole = blocks(bytes).len();
            let ends_in_a_mark = text.lines().next_back().is_some_and(|line| "-----BEGIN".starts_with(line));
            ends_in_a_mark || ["-----BEGIN", "-----END"].iter().any(|mark| text.matches(mark).count() != whole)
        }
    }
}

/// The parser would take all before an empty line for headers, and would find a block in a comment.
fn significant_lines(pem: &str) -> Zeroizing<String> {
    let tidy = Zeroizing::new(text::tidy(pem));
    let is_header = |line: &str| line.contains(':') && !line.contains("-----");
    let lines = tidy.lines().filter(|line| !line.is_empty() && !line.starts_with('#') && !is_header(line));
    Zeroizing::new(lines.collect::<Vec<_>>().join("\n"))
}

/// With what follows them.
fn leading_certificates(mut rest: &[u8]) -> (Vec<Vec<u8>>, &[u8]) {
    let mut found = Vec::new();
    while let Ok((after, certificate)) = x509_parser::parse_x509_certificate(rest) {
        found.push(certificate.as_raw().to_vec());
        rest = after;
    }
    (found, rest)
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
