//! Where a workspace's private keys may lie: never in git, and in plain text only beside plain secrets.

use std::path::Path;

use anyhow::Result;
use cairn_model::{Invalid, NodeName, Secret};

use super::context::Context;
use super::destination::resolve;
use super::gitignore;
use super::workspace::{Workspace, user};

/// Before each command, since the `.gitignore` may be older, or have been replaced. A read-only workspace still works.
pub fn keep_from_git(context: &Context) {
    if let Ok(workspace) = Workspace::open(context)
        && ["secrets", user::FILE].iter().any(|keys| workspace.path(keys).exists())
        && (workspace.path(gitignore::FILE).exists() || gitignore::is_in_repository(workspace.folder()))
        && let Err(error) = gitignore::cover_workspace(workspace.folder())
        && gitignore::is_in_repository(workspace.folder())
    {
        context.output.note(format_args!("warning: {error:#}"));
    }
}

impl Workspace {
    /// Whether the secrets are encrypted, and this absolute path is in the workspace.
    pub fn forbids_keys_at(&self, path: &Path) -> bool {
        self.secrets().is_encrypted() && resolve(path).starts_with(resolve(self.folder()))
    }

    /// For a file or folder that is of no use without a plain key in it.
    pub fn check_key_allowed_at(&self, path: &Path) -> Result<(), Invalid> {
        if self.forbids_keys_at(path) {
            let (path, advice) = (path.display(), "name a place outside it with --output");
            return Err(Invalid(format!("{path} would be a plain key in an encrypted workspace; {advice}")));
        }
        Ok(())
    }

    /// The key of `cairn vpn` for this name, which is made if there is none.
    pub fn vpn_key(&self, name: &NodeName) -> Result<Secret> {
        let owner = self.owner()?;
        self.secrets().vpn_key(name, &owner.secrets)
    }

    /// All keys of `cairn vpn`. One that is not in the secrets' form is put in it.
    pub fn vpn_keys(&self) -> Result<Vec<Secret>> {
        let owner = self.owner()?;
        Ok(self.secrets().vpn_keys(&owner.secrets)?.into_iter().map(|(_, key)| key).collect())
    }
}
