//! `workspace.toml`: the format's version, and what is public about the secrets.

use std::path::Path;

use anyhow::Result;
use cairn_model::{ClusterId, Invalid, PublicKey, text};
use cairn_os::files;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use super::input::read_if_present;

pub const FILE: &str = "workspace.toml";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Facts {
    /// [`Versioned`] reads it first.
    #[serde(default, skip_serializing)]
    pub version: IgnoredAny,
    pub owner_key: PublicKey,
    pub cluster_id: ClusterId,
}

/// Any file of any release, read only for its version.
#[derive(Deserialize)]
pub struct Versioned {
    version: Option<u64>,
}

impl Versioned {
    pub const CURRENT: u64 = 1;

    pub fn check(self) -> Result<(), Invalid> {
        match self.version {
            None | Some(Self::CURRENT) => Ok(()),
            Some(other) => Err(Invalid(format!(
                "this has format version {other}, and this release reads only version {}; use a newer `cairn`",
                Self::CURRENT
            ))),
        }
    }
}

/// A workspace without the file has version 1.
pub fn load(folder: &Path) -> Result<Option<Facts>> {
    read_if_present(&folder.join(FILE), |bytes| {
        text::parse_toml::<Versioned>(bytes)?.check()?;
        text::parse_toml(bytes)
    })
}

pub fn create(folder: &Path, facts: &Facts) -> Result<()> {
    let header = "# Written by `cairn`. It holds nothing secret.";
    let text = format!("{header}\nversion = {}\n{}", Versioned::CURRENT, toml::to_string(facts)?);
    files::create(&folder.join(FILE), text, files::PUBLIC)
}
