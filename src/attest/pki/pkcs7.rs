//! PKCS#7 signed data with one RSA signer and SHA-256, as EC2's and Azure's metadata services write it.

use cairn_model::Digest;
use ring::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use x509_parser::prelude::X509Certificate;

use crate::{Refusal, refusal, refuse};

/// Azure's has some 4 KiB.
const MAX_BYTES: usize = 32 * 1024;
const MAX_DEPTH: usize = 16;
const OCTETS: u8 = 0x04;
const OID: u8 = 0x06;
const CONSTRUCTED: u8 = 0x20;
const SET: u8 = 0x31;
const TAGGED_0: u8 = 0xa0;
/// 1.2.840.113549.1.7.2 and 1.2.840.113549.1.9.4.
const SIGNED_DATA: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x07\x02";
const MESSAGE_DIGEST: &[u8] = b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x04";

/// A document that is only parsed. What it says of its algorithms and its signer is not read: the caller knows both.
pub struct SignedData {
    /// In DER, and not trusted.
    pub certificates: Vec<Vec<u8>>,
    content: Vec<u8>,
    /// With them the signature covers these bytes, and they name the content's digest.
    attributes: Option<(Vec<u8>, Vec<u8>)>,
    signature: Vec<u8>,
}

/// One BER value. EC2 leaves lengths open, which DER does not allow.
#[derive(Clone, Copy)]
struct Value<'a> {
    tag: u8,
    content: &'a [u8],
    whole: &'a [u8],
}

impl SignedData {
    /// Takes BER, with nothing after it.
    pub fn parse(what: &str, bytes: &[u8]) -> Result<Self, Refusal> {
        if bytes.len() > MAX_BYTES {
            refuse!(MalformedEvidence, "{what} has more than {MAX_BYTES} bytes");
        }
        Self::read(bytes)
            .ok_or_else(|| refusal!(MalformedEvidence, "{what} is not PKCS#7 with its content and one signer"))
    }

    /// The content, if this certificate's key signed it.
    pub fn signed_by(&self, signer: &X509Certificate) -> Option<&[u8]> {
        let signed = match &self.attributes {
            Some((_, digest)) if *digest != Digest::of(&self.content).0 => return None,
            Some((attributes, _)) => attributes,
            None => &self.content,
        };
        let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, &signer.public_key().subject_public_key.data);
        key.verify(signed, &self.signature).is_ok().then_some(self.content.as_slice())
    }

    fn read(bytes: &[u8]) -> Option<Self> {
        let (whole, []) = Value::read(bytes, 0)? else { return None };
        let [kind, wrapped] = whole.exactly()?;
        if (kind.tag, kind.content) != (OID, SIGNED_DATA) {
            return None;
        }
        let [signed_data] = wrapped.exactly()?;
        let fields = signed_data.parts()?;
        let [_version, _digests, enclosed, optional @ .., signers] = fields.as_slice() else { return None };
        let [_type, wrapped] = enclosed.exactly()?;
        let [content] = wrapped.exactly()?;
        let certificates =
            optional.iter().find(|field| field.tag == TAGGED_0).map_or(Some(Vec::new()), Value::parts)?;

        let [signer] = signers.exactly()?;
        let (attributes, signature) = match signer.parts()?.as_slice() {
            [_, _, _, attributes, _, signature, ..] if attributes.tag == TAGGED_0 => {
                // They are signed as a set, not under the tag that they have here.
                let signed = [&[SET], attributes.whole.get(1..)?].concat();
                (Some((signed, attributes.parts()?.iter().find_map(message_digest)?)), signature.octets()?)
            }
            [_, _, _, _, signature, ..] => (None, signature.octets()?),
            _ => return None,
        };
        let certificates = certificates.iter().map(|certificate| certificate.whole.to_vec()).collect();
        Some(Self { certificates, content: content.octets()?, attributes, signature })
    }
}

fn message_digest(attribute: &Value) -> Option<Vec<u8>> {
    let [kind, values] = attribute.exactly()?;
    let [digest] = values.exactly()?;
    digest.octets().filter(|_| (kind.tag, kind.content) == (OID, MESSAGE_DIGEST))
}

impl<'a> Value<'a> {
    /// Returns the first value, and the bytes after it.
    fn read(bytes: &'a [u8], depth: usize) -> Option<(Self, &'a [u8])> {
        let (&[tag, length], after) = bytes.split_first_chunk::<2>()?;
        let (content, rest) = match length {
            ..0x80 => after.split_at_checked(length.into())?,
            0x80 if tag & CONSTRUCTED != 0 && depth < MAX_DEPTH => {
                let mut rest = after;
                while !rest.starts_with(&[0, 0]) {
                    rest = Self::read(rest, depth + 1)?.1;
                }
                (&after[..after.len() - rest.len()], &rest[2..])
            }
            0x81..=0x84 => {
                let (digits, after) = after.split_at_checked((length & 0x7f).into())?;
                after.split_at_checked(digits.iter().fold(0, |sum, digit| sum << 8 | usize::from(*digit)))?
            }
            _ => return None,
        };
        Some((Self { tag, content, whole: &bytes[..bytes.len() - rest.len()] }, rest))
    }

    fn parts(&self) -> Option<Vec<Self>> {
        let (mut parts, mut rest) = (Vec::new(), (self.tag & CONSTRUCTED != 0).then_some(self.content)?);
        while !rest.is_empty() {
            let (part, after) = Self::read(rest, 0)?;
            parts.push(part);
            rest = after;
        }
        Some(parts)
    }

    fn exactly<const N: usize>(&self) -> Option<[Self; N]> {
        self.parts()?.try_into().ok()
    }

    /// An octet string, whole or in pieces.
    fn octets(&self) -> Option<Vec<u8>> {
        let pieces = if self.tag == OCTETS | CONSTRUCTED { self.parts()? } else { vec![*self] };
        let is_string = pieces.iter().all(|piece| piece.tag == OCTETS);
        is_string.then(|| pieces.iter().flat_map(|piece| piece.content).copied().collect())
    }
}
