//! Secrets, signatures, and the keys that come from the master secret.

use std::fmt;
use std::str::FromStr;

use hkdf::Hkdf;
use rand_core::{OsRng, RngCore};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};
use sha2::Sha256;
use zeroize::Zeroizing;

use super::{ClusterId, Digest, Invalid, PublicKey, Salt, WireguardKey, text};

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

    /// The public half, where this secret is a WireGuard private key.
    pub fn wireguard_key(&self) -> WireguardKey {
        let secret = x25519_dalek::StaticSecret::from(*self.expose());
        WireguardKey(x25519_dalek::PublicKey::from(&secret).to_bytes())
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
        ClusterId(*self.derive("cluster id").expose())
    }

    /// Derived, so that the owner can certify it without asking a node for it.
    pub fn ca_key(&self) -> SigningKey {
        SigningKey(self.derive("cluster ca"))
    }

    #[expect(clippy::expect_used, reason = "HKDF refuses only outputs of more than 255 blocks")]
    fn derive(&self, purpose: &str) -> Secret {
        let info = [b"cairn ", purpose.as_bytes(), b"\0", &Self::EPOCH.to_be_bytes()];
        let mut key = Zeroizing::new([0; 32]);
        Hkdf::<Sha256>::new(Some(&self.salt.0), self.master.expose())
            .expand_multi_info(&info, key.as_mut())
            .expect("one block of output");
        Secret(key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn derived_keys_differ_by_purpose_and_salt() {
        let secrets = ClusterSecrets::random();
        let resalted = ClusterSecrets { salt: Salt([1; 32]), ..secrets.clone() };
        let keys = [secrets.cluster_id().0, resalted.cluster_id().0, *secrets.ca_key().0.expose()];
        assert_eq!(std::collections::BTreeSet::from(keys).len(), keys.len());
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
