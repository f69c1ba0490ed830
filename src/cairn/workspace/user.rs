//! Whose workspace this is: the owner's, or an operator's, which has a credential in place of the secrets.

use anyhow::{Result, bail};
use cairn_channel::{Chain, Credentials};
use cairn_model::{ClusterSecrets, Invalid, OperatorName, SigningKey, text};
use serde::{Deserialize, Serialize};

use super::{Owner, Workspace};
use crate::input::read_if_present;
use crate::times;

pub const FILE: &str = "operator.toml";

/// The owner or an operator.
pub struct User {
    pub credentials: Credentials,
    /// Only the owner has them.
    pub secrets: Option<ClusterSecrets>,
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
        read_if_present(&self.path(FILE), text::parse_toml)
    }
}
