//! The owner's secrets as one JSON document: what is in `secrets.age`, and what a secrets command prints.

use cairn_model::{ClusterSecrets, Invalid, Salt, Secret, SigningKey, text};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::manifest::{Facts, Versioned};

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secrets {
    version: u64,
    pub owner_private_key: SigningKey,
    pub master_secret: Secret,
    pub measurement_salt: Salt,
}

impl Secrets {
    /// Several times what the document takes.
    pub const MAX_BYTES: usize = 4096;

    pub fn new(owner_private_key: SigningKey, cluster: ClusterSecrets) -> Self {
        let ClusterSecrets { master: master_secret, salt: measurement_salt } = cluster;
        Self { version: Versioned::CURRENT, owner_private_key, master_secret, measurement_salt }
    }

    pub fn random() -> Self {
        Self::new(SigningKey::random(), ClusterSecrets::random())
    }

    /// An error quotes nothing, as a parser's own would.
    pub fn parse(bytes: &[u8]) -> Result<Self, Invalid> {
        let text = Zeroizing::new(text::decode(bytes)?);
        let wrong = |_| Invalid("this is not the JSON that `cairn secrets export` prints".into());
        serde_json::from_str::<Versioned>(&text).map_err(wrong)?.check()?;
        serde_json::from_str(&text).map_err(wrong)
    }

    pub fn to_json(&self) -> serde_json::Result<Zeroizing<Vec<u8>>> {
        // With room enough, it never moves and leaves no copy.
        let mut bytes = Zeroizing::new(Vec::with_capacity(Self::MAX_BYTES));
        serde_json::to_writer_pretty(&mut *bytes, self)?;
        bytes.push(b'\n');
        Ok(bytes)
    }

    pub fn cluster(&self) -> ClusterSecrets {
        ClusterSecrets { master: self.master_secret.clone(), salt: self.measurement_salt }
    }

    /// They are equal only where the secrets are.
    pub fn facts(&self) -> Facts {
        let owner_key = self.owner_private_key.public();
        Facts { version: Default::default(), owner_key, cluster_id: self.cluster().cluster_id() }
    }
}
