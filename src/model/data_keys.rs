//! Keys for data: those that callers ask for, and those that wrap Kubernetes' own.

use std::str::FromStr;

use zeroize::Zeroizing;

use super::{ClusterSecrets, Invalid, NodeId, Secret};

const MAX_ID_BYTES: usize = 256;
const MIN_LENGTH: u16 = 16;
const MAX_LENGTH: u16 = 1024;

/// Whose keys these are. The same ID gives each a different key.
#[derive(Clone, Copy, Debug)]
pub enum KeyScope {
    Owner,
    Node(NodeId),
}

/// The caller's name for a key, taken byte for byte.
#[derive(Clone, Debug)]
pub struct DataKeyId(String);

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct DataKeyLength(u16);

impl ClusterSecrets {
    pub fn data_key(
        &self,
        scope: KeyScope,
        id: &DataKeyId,
        length: DataKeyLength,
    ) -> Result<Zeroizing<Vec<u8>>, Invalid> {
        // The first byte fixes where the ID begins, so no ID reaches into another scope.
        let context = match scope {
            KeyScope::Owner => [&[0], id.0.as_bytes()].concat(),
            KeyScope::Node(node) => [&[1], node.0.as_slice(), id.0.as_bytes()].concat(),
        };
        let mut key = Zeroizing::new(vec![0; length.0.into()]);
        // The length is part of the derivation, so a short key is no prefix of a long one.
        self.fill("data key", 0, &[&length.0.to_be_bytes(), context.as_slice()].concat(), &mut key)?;
        Ok(key)
    }

    /// Wraps the seeds with which API servers encrypt Secrets.
    pub fn kms_key(&self, epoch: u32) -> Secret {
        self.derive("kms key", epoch, &[])
    }
}

impl DataKeyId {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for DataKeyId {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if !(1..=MAX_ID_BYTES).contains(&text.len()) {
            return Err(Invalid(format!("a key's ID has 1 to {MAX_ID_BYTES} bytes, not {}", text.len())));
        }
        // A stray line end would silently give another key.
        if text.contains(char::is_control) {
            return Err(Invalid("a key's ID may not hold a line end or another control character".into()));
        }
        Ok(Self(text.into()))
    }
}

impl TryFrom<u32> for DataKeyLength {
    type Error = Invalid;

    fn try_from(bytes: u32) -> Result<Self, Invalid> {
        let length = u16::try_from(bytes).ok().filter(|length| (MIN_LENGTH..=MAX_LENGTH).contains(length));
        let wrong = || Invalid(format!("a key's length is {MIN_LENGTH} to {MAX_LENGTH} bytes, not {bytes}"));
        length.map(Self).ok_or_else(wrong)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Salt;

    const NODE: NodeId = NodeId([7; 16]);

    fn secrets() -> ClusterSecrets {
        let bytes: Vec<u8> = (0..64).collect();
        ClusterSecrets { master: bytes[..32].try_into().unwrap(), salt: Salt::try_from(&bytes[32..]).unwrap() }
    }

    fn key(scope: KeyScope, id: &str, length: u32) -> String {
        hex::encode(secrets().data_key(scope, &id.parse().unwrap(), length.try_into().unwrap()).unwrap())
    }

    /// Stored data depends on these. They were computed with `openssl kdf` or Python, from the table in
    /// `docs/reference/formats.md`.
    #[test]
    fn derivations_never_change() {
        let secrets = secrets();
        let ca = hex::encode(&secrets.ca_key_of(0).to_pkcs8()[16..]);
        let disk = hex::encode(secrets.disk_key(NODE).expose());
        let owners = |length| key(KeyScope::Owner, "volume", length);
        let nodes = key(KeyScope::Node(NODE), "volume", 32);
        let kms = |epoch| hex::encode(secrets.kms_key(epoch).expose());
        assert_eq!(
            secrets.cluster_id().to_string(),
            "2c53a364975b2af18ba8c25b15f382436832cc2e18fe43e9939354cc3bd1bf61"
        );
        assert_eq!(ca, "60ff356315c819b5828b4a7ed426570ed7e176990fe558f1d670cf5c831dabe0");
        assert_eq!(disk, "fba7bcfd54d072a0ed45dc418e33a61ef4358ae4c61b80a2ef2fb3f186814f16");
        assert_eq!(owners(32), "875c768498459b2e4a2fce8664d4eca6db65f3e72d4c9ba636036896a7e15c61");
        assert_eq!(owners(16), "8c182ce224d97eee765a43d8e46bc277");
        assert_eq!(nodes, "b5961471d8209712a5edccf605f67853509a82fae6fd6344376a7ffd788a2556");
        assert_eq!(kms(0), "8bb65f005eb8e44ee7f5a0222fdc1f975fe0de1d74edeb9b7025446832366494");
        assert_eq!(kms(1), "4e49946e18174f1450c75f957b99dfd7b9baa2a0f5ae78bba13ffcbef626d317");
    }

    #[test]
    fn no_id_reaches_another_scope() {
        let node = KeyScope::Node(NodeId([b'a'; 16]));
        assert_ne!(key(KeyScope::Owner, &"a".repeat(17), 32), key(node, "a", 32));
        assert_ne!(key(KeyScope::Node(NODE), "a", 32), key(node, "a", 32));
    }

    #[test]
    fn ids_and_lengths_are_bounded() {
        for id in ["", "volume\n", &"a".repeat(257)] {
            assert!(id.parse::<DataKeyId>().is_err(), "{id:?}");
        }
        for length in [0, 15, 1025, 65_536 + 32] {
            assert!(DataKeyLength::try_from(length).is_err(), "{length}");
        }
        assert_eq!(key(KeyScope::Owner, &"é".repeat(128), 1024).len(), 2048);
    }
}
