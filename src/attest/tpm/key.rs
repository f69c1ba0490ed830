//! The public key under a quote, from whichever form it comes in, and what makes it fit to attest.

use std::ops::Deref;

use cairn_model::{Digest, Invalid, der};
use ring::signature::{self, ECDSA_P256_SHA256_FIXED, RsaPublicKeyComponents, UnparsedPublicKey};
use x509_parser::oid_registry::OID_EC_P256;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};
use x509_parser::public_key::PublicKey;

use super::algorithm;
use crate::pki::certificate;
use crate::reader::Reader;
use crate::{Bank, Refusal, refusal, refuse};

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

/// A bare key. Nothing about it shows that a TPM holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Key {
    /// It signs with RSASSA.
    Rsa {
        /// Big-endian.
        modulus: Vec<u8>,
        /// The public one.
        exponent: u32,
    },
    /// It signs with ECDSA and SHA-256.
    P256 {
        /// Uncompressed.
        point: Vec<u8>,
    },
}

/// A key whose attributes fit it for quotes. Only credential activation shows that a TPM holds it.
pub struct AttestationKey {
    key: Key,
    /// How a TPM refers to the key. It covers the attributes.
    pub(super) name: Vec<u8>,
}

impl AttestationKey {
    /// Takes a TPMT_PUBLIC. Refuses a key that could leave its TPM, decrypt, or sign a forged quote.
    pub fn parse(public_area: &[u8]) -> Result<Self, Refusal> {
        let (key, attributes) = Key::with_attributes(public_area, "the attestation key")?;
        if let Some((_, name)) = REQUIRED.iter().find(|(bit, _)| attributes & bit == 0) {
            refuse!(UnfitKey, "the attestation key lacks the attribute {name}, so its quotes could be forged");
        }
        if attributes & DECRYPT != 0 {
            refuse!(UnfitKey, "the attestation key has the attribute decrypt, and must only sign");
        }
        let name = [algorithm::SHA256.to_be_bytes().as_slice(), &Digest::of(public_area).0].concat();
        Ok(Self { key, name })
    }
}

impl Deref for AttestationKey {
    type Target = Key;

    fn deref(&self) -> &Key {
        &self.key
    }
}

impl Key {
    /// For a user's file: a public key or a certificate in PEM or DER, a TPMT_PUBLIC or a TPM2B_PUBLIC.
    pub fn parse(bytes: &[u8]) -> Result<Self, Invalid> {
        let item = der::first(bytes);
        let bytes = item.as_slice();
        let key = Self::from_der(bytes)
            .or_else(|| Self::from_der(certificate(bytes)?.public_key().raw))
            .or_else(|| Self::from_public_area(bytes))
            .or_else(|| Self::from_public_area(Reader::new(bytes, "the key").sized().ok()?));
        key.ok_or_else(|| {
            Invalid("this is not an RSA or P-256 key; give a public key, a certificate or a TPM's public area".into())
        })
    }

    /// Takes a TPMT_PUBLIC.
    pub(crate) fn from_public_area(bytes: &[u8]) -> Option<Self> {
        Self::with_attributes(bytes, "the key").ok().map(|(key, _)| key)
    }

    /// Takes a TPMT_PUBLIC, and returns its TPMA_OBJECT too.
    pub(super) fn with_attributes(bytes: &[u8], what: &'static str) -> Result<(Self, u32), Refusal> {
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
                Self::Rsa { exponent, modulus: reader.sized()?.to_vec() }
            }
            (algorithm::ECC, NIST_P256) => {
                skip_scheme(&mut reader)?;
                let uncompressed = vec![4];
                Self::P256 { point: [uncompressed, p256_number(&mut reader)?, p256_number(&mut reader)?].concat() }
            }
            _ => refuse!(Unsupported, "{what} is neither an RSA nor a P-256 key"),
        };
        reader.finish()?;
        Ok((key, attributes))
    }

    /// Takes a SubjectPublicKeyInfo.
    pub(crate) fn from_der(der: &[u8]) -> Option<Self> {
        let (_, info) = SubjectPublicKeyInfo::from_der(der).ok()?;
        match info.parsed().ok()? {
            PublicKey::RSA(key) => Self::rsa(key.modulus, key.exponent),
            PublicKey::EC(point) if info.algorithm.parameters.as_ref()?.as_oid().ok()? == OID_EC_P256 => {
                Some(Self::P256 { point: point.data().to_vec() })
            }
            _ => None,
        }
    }

    /// Takes big-endian numbers.
    pub(crate) fn rsa(modulus: &[u8], exponent: &[u8]) -> Option<Self> {
        let exponent = exponent.iter().try_fold(0u32, |sum, byte| Some(sum.checked_mul(256)? | u32::from(*byte)))?;
        Some(Self::Rsa { modulus: significant(modulus), exponent })
    }

    /// Checks a TPMT_SIGNATURE, and returns the hash that it used.
    pub(super) fn check_signature(&self, message: &[u8], signature: &[u8]) -> Result<Bank, Refusal> {
        let mut reader = Reader::new(signature, "the quote's signature");
        let (scheme, hash_id) = (reader.be16()?, reader.be16()?);
        let checked = match (self, scheme, Bank::from_id(hash_id)) {
            (Self::P256 { point }, algorithm::ECDSA, Some(hash @ Bank::Sha256)) => {
                let pair = [p256_number(&mut reader)?, p256_number(&mut reader)?].concat();
                UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, point).verify(message, &pair).map(|()| hash)
            }
            (Self::Rsa { modulus, exponent }, algorithm::RSASSA, Some(hash)) => {
                let padding = match hash {
                    Bank::Sha1 => &signature::RSA_PKCS1_2048_8192_SHA1_FOR_LEGACY_USE_ONLY,
                    Bank::Sha256 => &signature::RSA_PKCS1_2048_8192_SHA256,
                    Bank::Sha384 => &signature::RSA_PKCS1_2048_8192_SHA384,
                    Bank::Sha512 => &signature::RSA_PKCS1_2048_8192_SHA512,
                };
                let key = RsaPublicKeyComponents { n: modulus, e: &significant(&exponent.to_be_bytes()) };
                key.verify(padding, message, reader.sized()?).map(|()| hash)
            }
            _ => refuse!(
                Unsupported,
                "the quote is signed with scheme {scheme:#06x} and hash {hash_id:#06x}, \
                 not with its key's RSASSA, or ECDSA and SHA-256"
            ),
        };
        reader.finish()?;
        checked.map_err(|_| refusal!(BadSignature, "the quote's signature is not the attestation key's"))
    }
}

fn skip_scheme(reader: &mut Reader) -> Result<(), Refusal> {
    if !matches!(reader.be16()?, algorithm::NULL | algorithm::RSAES) {
        let _hash = reader.be16()?;
    }
    Ok(())
}

/// Some TPMs drop leading zeros.
fn p256_number(reader: &mut Reader) -> Result<Vec<u8>, Refusal> {
    let number = reader.sized()?;
    let Some(zeros) = P256_BYTES.checked_sub(number.len()) else {
        refuse!(MalformedEvidence, "a P-256 number in the evidence has {} bytes", number.len());
    };
    Ok([&vec![0; zeros], number].concat())
}

fn significant(number: &[u8]) -> Vec<u8> {
    number.iter().copied().skip_while(|byte| *byte == 0).collect()
}
