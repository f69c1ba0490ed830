//! Whose workspace this is: the owner's, or an operator's, which has a credential in place of the secrets.

use std::path::Path;

use anyhow::{Result, bail};
use cairn_channel::{Chain, Credentials};
use cairn_model::{ClusterSecrets, Invalid, OperatorName, SigningKey, text};
use cairn_os::files;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{Owner, Workspace};
use crate::input::read;
use crate::times;

pub const FILE: &str = "operator.toml";

/// The owner or an operator.
pub struct User {
    pub credentials: Credentials,
    secrets: Option<ClusterSecrets>,
}

/// Anyone who calls nodes from the command line.
pub trait Holder: Sync {
    fn credentials(&self) -> &Credentials;
    /// Only the owner has them.
    fn secrets(&self) -> Option<&ClusterSecrets>;
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OperatorFile {
    pub name: OperatorName,
    pub key: SigningKey,
    pub certificates: Chain,
}

impl Workspace {
    /// For a command that operators may run too.
    pub fn user(&self) -> Result<User> {
        let Some(OperatorFile { name, key, certificates }) = self.operator()? else {
            let Owner { credentials, secrets, .. } = self.owner()?;
            return Ok(User { credentials, secrets: Some(secrets) });
        };
        if let Some(expiry) = certificates.expiry().map(|time| time.unix_timestamp()).filter(|at| *at <= times::now()) {
            bail!("the credential of {name} expired at {}; ask the owner for another", times::show(expiry));
        }
        let facts = self.facts()?;
        let credentials = Credentials::for_operator(facts.owner_key, facts.cluster_id, key, certificates)?;
        Ok(User { credentials, secrets: None })
    }

    pub fn require_owner(&self) -> Result<()> {
        if let Some(OperatorFile { name, .. }) = self.operator()? {
            bail!(Invalid(format!("only the owner can do this, and this is the workspace of the operator {name}")));
        }
        Ok(())
    }

    fn operator(&self) -> Result<Option<OperatorFile>> {
        let path = self.path(FILE);
        path.exists().then(|| read(&path, text::parse_toml)).transpose()
    }
}

impl OperatorFile {
    pub fn create(&self, folder: &Path) -> Result<()> {
        files::create(&folder.join(FILE), Zeroizing::new(toml::to_string(self)?), files::SECRET)
    }
}

impl Holder for User {
    fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    fn secrets(&self) -> Option<&ClusterSecrets> {
        self.secrets.as_ref()
    }
}

impl Holder for Owner {
    fn credentials(&self) -> &Credentials {
        &self.credentials
    }

    fn secrets(&self) -> Option<&ClusterSecrets> {
        Some(&self.secrets)
    }
}
