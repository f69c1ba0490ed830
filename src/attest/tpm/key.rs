//! The public key under a quote, from whichever form it comes in.

use cairn_model::{Invalid, der};
use ring::signature::{self, ECDSA_P256_SHA256_FIXED, RsaPublicKeyComponents, UnparsedPublicKey};
use x509_parser::oid_registry::OID_EC_P256;
use x509_parser::prelude::{FromDer, SubjectPublicKeyInfo};
use x509_parser::public_key::PublicKey;

use super::algorithm;
use super::public::{PublicArea, p256_number};
use crate::reader::Reader;
use crate::{Bank, Refusal, refusal, refuse};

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

impl Key {
    /// For a user's file: a public key or a certificate in PEM or DER, a TPMT_PUBLIC or a TPM2B_PUBLIC.
    pub fn parse(bytes: &[u8]) -> Result<Self, Invalid> {
        let item = der::first(bytes);
        let bytes = item.as_slice();
        let key = Self::from_der(bytes)
            .or_else(|| Self::from_der(x509_parser::parse_x509_certificate(bytes).ok()?.1.public_key().raw))
            .or_else(|| Self::from_public_area(bytes))
            .or_else(|| Self::from_public_area(Reader::new(bytes, "the key").sized().ok()?));
        key.ok_or_else(|| {
            Invalid("this is not an RSA or P-256 key; give a public key, a certificate or a TPM's public area".into())
        })
    }

    /// Takes a TPMT_PUBLIC.
    pub(crate) fn from_public_area(bytes: &[u8]) -> Option<Self> {
        PublicArea::parse(bytes, "the key").ok().map(|area| area.key)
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

impl AsRef<Self> for Key {
    fn as_ref(&self) -> &Self {
        self
    }
}

fn significant(number: &[u8]) -> Vec<u8> {
    number.iter().copied().skip_while(|byte| *byte == 0).collect()
}
