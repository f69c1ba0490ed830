//! AES-256-GCM for what a node stores: a random nonce, the ciphertext, and the tag.

use anyhow::{Context, Result, anyhow};
use cairn_model::Secret;
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use zeroize::Zeroizing;

pub fn encrypt(key: &Secret, purpose: &str, plaintext: &[u8]) -> Result<Vec<u8>> {
    let nonce = *Secret::random().expose().first_chunk::<NONCE_LEN>().context("no nonce")?;
    let mut text = Zeroizing::new(plaintext.to_vec());
    let cipher = cipher(key).context("not a key for AES-256")?;
    let tag = cipher.seal_in_place_separate_tag(Nonce::assume_unique_for_key(nonce), Aad::from(purpose), &mut text);
    let tag = tag.map_err(|_| anyhow!("cannot encrypt {purpose}"))?;
    Ok([&nonce, text.as_slice(), tag.as_ref()].concat())
}

/// `None` if it is damaged, or was encrypted under another key or for another purpose.
pub fn decrypt(key: &Secret, purpose: &str, encrypted: &[u8]) -> Option<Zeroizing<Vec<u8>>> {
    let (nonce, rest) = encrypted.split_first_chunk()?;
    let mut text = Zeroizing::new(rest.to_vec());
    let length =
        cipher(key)?.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(purpose), &mut text).ok()?.len();
    text.truncate(length);
    Some(text)
}

fn cipher(key: &Secret) -> Option<LessSafeKey> {
    UnboundKey::new(&AES_256_GCM, key.expose()).ok().map(LessSafeKey::new)
}
