//! Public areas, and what makes a key fit to attest.

use cairn_model::Digest;

use super::{Key, algorithm};
use crate::reader::Reader;
use crate::{Refusal, refuse};

/// Bits of TPMA_OBJECT. With all of them, the key was made in this TPM, cannot leave it, and signs
/// nothing that looks like a quote unless the TPM wrote it.
const REQUIRED: [(u32, &str); 5] = [
    (1 << 1, "fixedTPM"),
    (1 << 4, "fixedParent"),
    (1 << 5, "sensitiveDataOrigin"),
    (1 << 16, "restricted"),
    (1 << 18, "sign"),
];
const DECRYPT: u32 = 1 << 17;
const NIST_P256: u16 = 3;
const P256_BYTES: usize = 32;
/// What an exponent of zero stands for.
const DEFAULT_EXPONENT: u32 = 65537;

/// A key whose attributes fit it for quotes. Only credential activation shows that a TPM holds it.
pub struct AttestationKey {
    key: Key,
    name: Vec<u8>,
}

/// A TPMT_PUBLIC.
pub(super) struct PublicArea {
    pub key: Key,
    attributes: u32,
}

impl AttestationKey {
    /// Takes a TPMT_PUBLIC. Refuses a key that could leave its TPM, decrypt, or sign a forged quote.
    pub fn parse(public_area: &[u8]) -> Result<Self, Refusal> {
        let PublicArea { key, attributes } = PublicArea::parse(public_area, "the attestation key")?;
        if let Some((_, name)) = REQUIRED.iter().find(|(bit, _)| attributes & bit == 0) {
            refuse!(UnfitKey, "the attestation key lacks the attribute {name}, so its quotes could be forged");
        }
        if attributes & DECRYPT != 0 {
            refuse!(UnfitKey, "the attestation key has the attribute decrypt, and must only sign");
        }
        let name = [algorithm::SHA256.to_be_bytes().as_slice(), &Digest::of(public_area).0].concat();
        Ok(Self { key, name })
    }

    /// How a TPM refers to the key. It covers the attributes.
    pub(super) fn name(&self) -> &[u8] {
        &self.name
    }
}

impl AsRef<Key> for AttestationKey {
    fn as_ref(&self) -> &Key {
        &self.key
    }
}

impl PublicArea {
    pub fn parse(bytes: &[u8], what: &'static str) -> Result<Self, Refusal> {
        let mut reader = Reader::new(bytes, what);
        let (kind, name_hash, attributes) = (reader.be16()?, reader.be16()?, reader.be32()?);
        if name_hash != algorithm::SHA256 {
            refuse!(Unsupported, "{what} is named with hash {name_hash:#06x}, not with SHA-256");
        }
        let _policy = reader.sized()?;
        if reader.be16()? != algorithm::NULL {
            let _symmetric_bits_and_mode = reader.take(4)?;
        }
        skip_scheme(&mut reader)?;
        let key = match (kind, reader.be16()?) {
            (algorithm::RSA, _bits) => {
                let exponent = Some(reader.be32()?).filter(|exponent| *exponent != 0).unwrap_or(DEFAULT_EXPONENT);
                Key::Rsa { exponent, modulus: reader.sized()?.to_vec() }
            }
            (algorithm::ECC, NIST_P256) => {
                skip_scheme(&mut reader)?;
                let uncompressed = vec![4];
                Key::P256 { point: [uncompressed, p256_number(&mut reader)?, p256_number(&mut reader)?].concat() }
            }
            _ => refuse!(Unsupported, "{what} is neither an RSA nor a P-256 key"),
        };
        reader.finish()?;
        Ok(Self { key, attributes })
    }
}

fn skip_scheme(reader: &mut Reader) -> Result<(), Refusal> {
    if !matches!(reader.be16()?, algorithm::NULL | algorithm::RSAES) {
        let _hash = reader.be16()?;
    }
    Ok(())
}

/// Some TPMs drop leading zeros.
pub(super) fn p256_number(reader: &mut Reader) -> Result<Vec<u8>, Refusal> {
    let number = reader.sized()?;
    let Some(zeros) = P256_BYTES.checked_sub(number.len()) else {
        refuse!(MalformedEvidence, "a P-256 number in the evidence has {} bytes", number.len());
    };
    Ok([&vec![0; zeros], number].concat())
}
