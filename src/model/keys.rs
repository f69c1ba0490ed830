//! Secrets, signatures, and the keys that come from the master secret.

use std::fmt;
use std::str::FromStr;

use hkdf::Hkdf;
use rand_core::{OsRng, RngCore};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use zeroize::Zeroizing;

use super::{ClusterId, Digest, Invalid, NodeId, PublicKey, Salt, WireguardKey, text};

/// 32 secret bytes, wiped on drop. It has no `Display`, and its `Debug` shows nothing.
#[derive(Clone)]
pub struct Secret(Zeroizing<[u8; 32]>);

impl Secret {
    pub fn random() -> Self {
        let mut bytes = Zeroizing::new([0; 32]);
        OsRng.fill_bytes(bytes.as_mut());
        Self(bytes)
    }

    pub fn expose(&self) -> &[u8; 32] {
        &self.0
    }

    pub fn expose_hex(&self) -> Zeroizing<String> {
        Zeroizing::new(hex::encode(self.expose()))
    }

    /// A key for one purpose, from which this secret cannot be found.
    #[expect(clippy::expect_used, reason = "HKDF refuses only outputs of more than 255 blocks")]
    pub fn subkey(&self, purpose: &str) -> Self {
        let mut key = Zeroizing::new([0; 32]);
        hkdf(&[], self.expose(), &[b"cairn ", purpose.as_bytes()], key.as_mut()).expect("one block of output");
        Self(key)
    }

    /// The public half, where this secret is a WireGuard private key.
    pub fn wireguard_key(&self) -> WireguardKey {
        let secret = x25519_dalek::StaticSecret::from(*self.expose());
        WireguardKey(x25519_dalek::PublicKey::from(&secret).to_bytes())
    }

    /// AES-256-GCM: a random nonce, the ciphertext, and the tag. It decrypts only with the same `purpose`.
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

impl TryFrom<&[u8]> for Secret {
    type Error = Invalid;

    fn try_from(bytes: &[u8]) -> Result<Self, Invalid> {
        let wrong = |_| Invalid(format!("a secret has 32 bytes, not {}", bytes.len()));
        Ok(Self(Zeroizing::new(bytes.try_into().map_err(wrong)?)))
    }
}

impl FromStr for Secret {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Ok(Self(Zeroizing::new(text::parse_hex(text, "a secret")?)))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret")
    }
}

impl Serialize for Secret {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.expose_hex())
    }
}

impl<'de> Deserialize<'de> for Secret {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Zeroizing::new(String::deserialize(deserializer)?).parse().map_err(serde::de::Error::custom)
    }
}

/// An Ed25519 private key: the owner's, the cluster CA's or a node's.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct SigningKey(Secret);

impl SigningKey {
    /// What comes before the seed in a version 1 PKCS#8 document (RFC 8410).
    const PKCS8_PREFIX: [u8; 16] = *b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

    pub fn random() -> Self {
        Self(Secret::random())
    }

    pub fn from_pkcs8(der: &[u8]) -> Result<Self, Invalid> {
        let seed = der.strip_prefix(&Self::PKCS8_PREFIX).and_then(|seed| Secret::try_from(seed).ok());
        seed.map(Self).ok_or_else(|| Invalid("this is not an Ed25519 key in PKCS#8 form".into()))
    }

    pub fn to_pkcs8(&self) -> Zeroizing<Vec<u8>> {
        Zeroizing::new([&Self::PKCS8_PREFIX, self.0.expose().as_slice()].concat())
    }

    pub fn public(&self) -> PublicKey {
        let mut key = [0; 32];
        key.copy_from_slice(self.pair().public_key().as_ref());
        PublicKey(key)
    }

    /// Signs a statement made with [`Digest::of_parts`], whose label keeps purposes apart.
    pub fn sign(&self, statement: Digest) -> Vec<u8> {
        self.pair().sign(&statement.0).as_ref().to_vec()
    }

    #[expect(clippy::expect_used, reason = "any 32 bytes are a seed")]
    fn pair(&self) -> Ed25519KeyPair {
        Ed25519KeyPair::from_seed_unchecked(self.0.expose()).expect("a seed of 32 bytes")
    }
}

impl PublicKey {
    pub fn has_signed(&self, statement: Digest, signature: &[u8]) -> bool {
        UnparsedPublicKey::new(&ED25519, self.0).verify(&statement.0, signature).is_ok()
    }
}

/// The root of every key that a cluster derives. The owner and the control planes hold it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ClusterSecrets {
    pub master: Secret,
    pub salt: Salt,
}

impl ClusterSecrets {
    /// Part of every label, so that keys can be rotated.
    const EPOCH: u32 = 0;

    pub fn random() -> Self {
        Self { master: Secret::random(), salt: Salt(*Secret::random().expose()) }
    }

    pub fn cluster_id(&self) -> ClusterId {
        ClusterId(*self.derive("cluster id", Self::EPOCH, &[]).expose())
    }

    /// Derived, so that the owner can certify it without asking a node for it.
    /// Each generation has its own, or an old certificate would pass under the new CA.
    pub fn ca_key_of(&self, generation: u32) -> SigningKey {
        SigningKey(self.derive("cluster ca", generation, &[]))
    }

    pub fn disk_key(&self, node: NodeId) -> Secret {
        self.derive("disk", Self::EPOCH, &node.0)
    }

    /// The X25519 key that backups are encrypted to.
    pub fn backup_key(&self) -> Secret {
        self.derive("backup", Self::EPOCH, &[])
    }

    /// For the specification in etcd.
    pub fn spec_key(&self) -> Secret {
        self.derive("specification", Self::EPOCH, &[])
    }

    pub fn backup_tag_key(&self) -> Secret {
        self.derive("backup tag", Self::EPOCH, &[])
    }

    #[expect(clippy::expect_used, reason = "HKDF refuses only outputs of more than 255 blocks")]
    pub(super) fn derive(&self, purpose: &str, epoch: u32, context: &[u8]) -> Secret {
        let mut key = Zeroizing::new([0; 32]);
        self.fill(purpose, epoch, context, key.as_mut()).expect("one block of output");
        Secret(key)
    }

    /// A purpose holds no NUL, and all its contexts have one layout, so no two keys share their input.
    pub(super) fn fill(&self, purpose: &str, epoch: u32, context: &[u8], key: &mut [u8]) -> Result<(), Invalid> {
        let info = [b"cairn ", purpose.as_bytes(), b"\0", &epoch.to_be_bytes(), context];
        hkdf(&self.salt.0, self.master.expose(), &info, key)
    }
}

fn hkdf(salt: &[u8], secret: &[u8], info: &[&[u8]], key: &mut [u8]) -> Result<(), Invalid> {
    let expanded = Hkdf::<Sha256>::new(Some(salt), secret).expand_multi_info(info, key);
    expanded.map_err(|_| Invalid(format!("no key of {} bytes can be derived", key.len())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hkdf_matches_the_sha256_vectors_of_rfc_5869() {
        let check = |salt: &[u8], secret: &[u8], info: &[u8], expected: &str| {
            let (mut key, (head, tail)) = (vec![0; expected.len() / 2], info.split_at(info.len() / 2));
            hkdf(salt, secret, &[head, tail], &mut key).unwrap();
            assert_eq!(hex::encode(key), expected);
        };
        let run = |first: u8, last: u8| (first..=last).collect::<Vec<_>>();
        let basic = "3cb25f25faacd57a90434f64d0362f2a2d2d0a90cf1a5a4c5db02d56ecc4c5bf34007208d5b887185865";
        check(&run(0x00, 0x0c), &[0x0b; 22], &run(0xf0, 0xf9), basic);
        let long = "b11e398dc80327a1c8e7f78c596a49344f012eda2d4efad8a050cc4c19afa97c59045a99cac7827271\
                    cb41c65e590e09da3275600c2f09b8367793a9aca3db71cc30c58179ec3e87c14c01d5c1f3434f1d87";
        check(&run(0x60, 0xaf), &run(0x00, 0x4f), &run(0xb0, 0xff), long);
        let empty = "8da4e775a563c18f715f802a063c5a31b8a11f5c5ee1879ec3454e5f3c738d2d9d201395faa4b61a96c8";
        check(&[], &[0x0b; 22], &[], empty);
    }

    #[test]
    fn a_signature_holds_for_one_key_and_one_label() {
        let key = SigningKey::from_pkcs8(&SigningKey::random().to_pkcs8()).unwrap();
        let signature = key.sign(Digest::of_parts("a", &[b"bc"]));
        assert!(key.public().has_signed(Digest::of_parts("a", &[b"bc"]), &signature));
        assert!(!key.public().has_signed(Digest::of_parts("ab", &[b"c"]), &signature));
        assert!(!SigningKey::random().public().has_signed(Digest::of_parts("a", &[b"bc"]), &signature));
    }

    #[test]
    fn debug_output_holds_no_secret() {
        let secrets = ClusterSecrets::random();
        assert!(format!("{secrets:?}").contains("master: Secret,"));
    }
}
