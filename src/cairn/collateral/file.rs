//! Rewrites the `[collateral]` table of a policy file, and nothing else in it.

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use cairn_attest::{Collateral, Policy};

use crate::workspace::edit;

/// Merges into the file as it is by now. Returns what it held, and what it holds.
pub fn update(path: &Path, fetched: Collateral) -> Result<[Collateral; 2]> {
    let path = fs::canonicalize(path).with_context(|| format!("cannot read {}", path.display()))?;
    let folder = File::open(path.parent().unwrap_or(&path))?;
    folder.lock()?;
    let mut versions = <[Collateral; 2]>::default();
    edit(&path, Policy::parse, |policy| {
        let before = policy.collateral.clone();
        policy.collateral.merge(fetched);
        versions = [before, policy.collateral.clone()];
    })?;
    Ok(versions)
}
