//! AES-256-GCM for what is stored: a random nonce, the ciphertext, and the tag.

use rand_core::{OsRng, RngCore};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use zeroize::Zeroizing;

use crate::{Invalid, Secret};

impl Secret {
    /// It decrypts only with the same `purpose`.
    pub fn encrypt(&self, purpose: impl AsRef<[u8]>, plaintext: &[u8]) -> Result<Vec<u8>, Invalid> {
        let mut nonce = [0; NONCE_LEN];
        OsRng.fill_bytes(&mut nonce);
        let mut text = Zeroizing::new(plaintext.to_vec());
        let tag = self.cipher().and_then(|cipher| {
            cipher.seal_in_place_separate_tag(Nonce::assume_unique_for_key(nonce), Aad::from(purpose), &mut text).ok()
        });
        let tag = tag.ok_or_else(|| Invalid("it is too long to encrypt".into()))?;
        Ok([&nonce, text.as_slice(), tag.as_ref()].concat())
    }

    /// `None` if it is damaged, or was encrypted under another key or for another purpose.
    pub fn decrypt(&self, purpose: impl AsRef<[u8]>, encrypted: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
        let (nonce, rest) = encrypted.split_first_chunk()?;
        let nonce = Nonce::assume_unique_for_key(*nonce);
        let mut text = Zeroizing::new(rest.to_vec());
        let length = self.cipher()?.open_in_place(nonce, Aad::from(purpose), &mut text).ok()?.len();
        text.truncate(length);
        Some(text)
    }

    fn cipher(&self) -> Option<LessSafeKey> {
        UnboundKey::new(&AES_256_GCM, self.expose()).ok().map(LessSafeKey::new)
    }
}
