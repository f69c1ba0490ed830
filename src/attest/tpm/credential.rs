//! TPM2_MakeCredential in software, for the default RSA endorsement key: SHA-256 and AES-128 in CFB mode.

use aes::Aes128;
use aes::cipher::{AsyncStreamCipher, KeyIvInit};
use cairn_model::Secret;
use rand_core::OsRng;
use ring::hmac;
use rsa::Oaep;
use sha2::Sha256;
use zeroize::Zeroizing;

use super::{AttestationKey, EndorsementKey};
use crate::{Challenge, Refusal, refusal};

impl EndorsementKey {
    /// Wraps `secret` so that only a TPM with both this key and `subject` can unwrap it.
    pub fn make_credential(&self, subject: &AttestationKey, secret: &Secret) -> Result<Challenge, Refusal> {
        let seed = Secret::random();
        let encrypted_seed =
            self.key.encrypt(&mut OsRng, Oaep::new_with_label::<Sha256, _>("IDENTITY\0"), seed.expose());
        let encrypted_seed = encrypted_seed.map_err(|e| refusal!(UnfitKey, "the endorsement key is unusable: {e}"))?;

        let storage_key = derive::<16>(&seed, b"STORAGE\0", subject.name());
        let mut wrapped = sized(secret.expose());
        cfb_mode::Encryptor::<Aes128>::new((&*storage_key).into(), &[0; 16].into()).encrypt(&mut wrapped);

        let integrity_key = hmac::Key::new(hmac::HMAC_SHA256, derive::<32>(&seed, b"INTEGRITY\0", &[]).as_slice());
        let integrity = hmac::sign(&integrity_key, &[&wrapped, subject.name()].concat());
        Ok(Challenge { credential: [sized(integrity.as_ref()), wrapped].concat(), seed: encrypted_seed })
    }
}

/// KDFa, for outputs of one block at most.
fn derive<const N: usize>(seed: &Secret, label: &[u8], context: &[u8]) -> Zeroizing<[u8; N]> {
    const { assert!(N <= 32) };
    let (counter, bits) = (1u32.to_be_bytes(), (8 * N as u32).to_be_bytes());
    let key = hmac::Key::new(hmac::HMAC_SHA256, seed.expose());
    let block = hmac::sign(&key, &[&counter, label, context, &bits].concat());
    Zeroizing::new(std::array::from_fn(|i| block.as_ref()[i]))
}

/// A TPM2B around a digest.
fn sized(digest: &[u8]) -> Vec<u8> {
    [&(digest.len() as u16).to_be_bytes(), digest].concat()
}
