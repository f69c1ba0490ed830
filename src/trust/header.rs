//! What the state disk says before it is unlocked, and the node's keys inside that.

use anyhow::{Context, Result, ensure};
use cairn_api::{self as api, missing};
use cairn_channel::DiskKeyBinding;
use cairn_model::{Endpoint, Invalid, JoinConfig, MachineId, PublicKey, Secret};
use prost::Message;
use zeroize::Zeroizing;

use crate::keys::Keys;

const PURPOSE: &str = "cairn node keys";

pub struct Header {
    pub binding: DiskKeyBinding,
    pub sealed_key: Option<Vec<u8>>,
    pub hints: Vec<Endpoint>,
    encrypted_keys: Vec<u8>,
}

impl Header {
    pub(crate) fn encode(
        binding: &DiskKeyBinding,
        key: &Secret,
        keys: &Keys,
        sealed_key: Option<Vec<u8>>,
        hints: &[Endpoint],
    ) -> Result<Vec<u8>> {
        let header = api::DiskHeader {
            deed: Some(binding.message().clone()),
            keys: key.encrypt(PURPOSE, &Zeroizing::new(serde_json::to_vec(keys)?))?,
            sealed_key: sealed_key.unwrap_or_default(),
            hints: hints.iter().take(JoinConfig::MAX_ENDPOINTS).map(ToString::to_string).collect(),
        };
        Ok(header.encode_to_vec())
    }

    /// The error ends the sentence "the state disk is not blank, and ...".
    pub fn parse(bytes: &[u8], owner: PublicKey, machine: MachineId) -> Result<Self> {
        let header = api::DiskHeader::decode(bytes).context("its header is damaged")?;
        let binding = header.deed.ok_or_else(|| missing("deed")).context("its header is damaged")?;
        let binding = DiskKeyBinding::read(binding, owner).context("it is not of this owner's")?;
        ensure!(binding.machine == machine, "it belongs to node {} on another machine", binding.identity.node);
        Ok(Self {
            binding,
            sealed_key: Some(header.sealed_key).filter(|sealed| !sealed.is_empty()),
            hints: header.hints.iter().filter_map(|hint| hint.parse().ok()).take(JoinConfig::MAX_ENDPOINTS).collect(),
            encrypted_keys: header.keys,
        })
    }

    pub fn opens_with(&self, key: &Secret) -> bool {
        self.open(key).is_ok()
    }

    /// Wherever `key` came from, only the binding makes it a disk key.
    pub(crate) fn check_key(&self, key: &Secret) -> Result<(), Invalid> {
        if !self.binding.covers(key) {
            return Err(Invalid("this is not the key that the cluster signed for this disk".into()));
        }
        Ok(())
    }

    /// The keys of the node that the binding names.
    pub(crate) fn open(&self, key: &Secret) -> Result<Keys> {
        self.check_key(key)?;
        let text = key.decrypt(PURPOSE, &self.encrypted_keys);
        let keys = text.and_then(|text| serde_json::from_slice(&text).ok());
        let keys = keys.filter(|keys: &Keys| keys.id() == self.binding.identity.node);
        keys.context("the keys in the disk's header are damaged, or are not this node's")
    }
}

#[cfg(test)]
mod tests {
    use cairn_channel::ClusterCa;
    use cairn_model::{ClusterSecrets, Role, SigningKey};

    use super::*;

    const MACHINE: MachineId = MachineId([1; 32]);

    fn keys() -> Keys {
        Keys::generate().unwrap()
    }

    #[test]
    fn a_header_opens_only_with_the_signed_key_and_only_to_the_signed_node() {
        let (owner, key, own) = (SigningKey::random(), Secret::random(), keys());
        let ca = ClusterCa::certify(&owner, &ClusterSecrets::random(), 0).unwrap();
        let binding = DiskKeyBinding::read(ca.deed(&key, own.id(), Role::Worker, MACHINE), owner.public()).unwrap();
        let written = |key, keys| Header::encode(&binding, key, keys, None, &[]).unwrap();
        let parse = |bytes: &[u8]| Header::parse(bytes, owner.public(), MACHINE);

        let bytes = written(&key, &own);
        assert_eq!(parse(&bytes).unwrap().open(&key).unwrap().volume.expose(), own.volume.expose());
        assert!(!String::from_utf8_lossy(&bytes).contains(own.volume.expose_hex().as_str()));
        assert!(Header::parse(&bytes, SigningKey::random().public(), MACHINE).is_err());
        assert!(Header::parse(&bytes, owner.public(), MachineId([2; 32])).is_err());

        // A key that the host chose, and a node that was taken over and poses as another.
        let (planted, other) = (Secret::random(), keys());
        assert!(parse(&written(&planted, &own)).unwrap().open(&planted).is_err());
        assert!(parse(&written(&key, &other)).unwrap().open(&key).is_err());
        for length in 0..bytes.len() {
            assert!(parse(&bytes[..length]).and_then(|header| header.open(&key)).is_err());
        }
    }
}
