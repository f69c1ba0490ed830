//! Rewrites the `[collateral]` table of a policy file, and nothing else in it.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use cairn_attest::{Collateral, Policy};
use cairn_model::{Invalid, text};
use cairn_os::files;
use serde::Serialize;

use crate::workspace;

#[derive(Serialize)]
struct Table<'a> {
    collateral: &'a Collateral,
}

/// Merges into the file as it is by now. Returns what it held, and what it holds.
pub fn update(path: &Path, fetched: Collateral) -> Result<[Collateral; 2]> {
    // A link stays a link.
    let path = fs::canonicalize(path).with_context(|| format!("cannot read {}", path.display()))?;
    let folder = File::open(path.parent().unwrap_or(&path))?;
    folder.lock()?;
    let (mut policy, old, line_end) = workspace::read(&path, |bytes| {
        Ok((Policy::parse(bytes)?, text::decode(bytes)?, if bytes.contains(&b'\r') { "\r\n" } else { "\n" }))
    })?;
    let before = policy.collateral.clone();
    policy.collateral.merge(fetched);
    if policy.collateral != before {
        let table = toml::to_string_pretty(&Table { collateral: &policy.collateral })?;
        let new = with_table(&old, &table).replace('\n', line_end);
        let refusal = |cause: &str| Invalid(format!("{} was left as it is: {cause}", path.display()));
        if new.len() > Policy::MAX_BYTES {
            let cause = format!("it would have over {} bytes; delete unused items from it", Policy::MAX_BYTES);
            return Err(refusal(&cause).into());
        }
        if Policy::parse(new.as_bytes()).as_ref() != Ok(&policy) {
            return Err(refusal("its collateral is not under a [collateral] header; delete that key").into());
        }
        files::write(&path, new, fs::metadata(&path)?.permissions().mode() & 0o777)?;
    }
    Ok([before, policy.collateral])
}

/// Puts the table where the old one began, or at the end. Comments from inside the old one follow it.
fn with_table(old: &str, table: &str) -> String {
    let (mut new, mut table) = (String::new(), Some(table));
    let (mut inside, mut after_comment) = (false, false);
    for line in old.lines() {
        // Base64 has no `#`, so in the table each starts a comment.
        let (code, comment) = line.split_at(line.find('#').unwrap_or(line.len()));
        let was_inside = inside;
        if let Some(header) = code.trim().strip_prefix('[').filter(|rest| !rest.contains(',') && rest.ends_with(']')) {
            let name = header.split(['.', ']']).next().unwrap_or_default();
            inside = name.trim_matches(['[', ' ', '"', '\'']) == "collateral";
        }
        if !inside {
            if was_inside && !after_comment {
                new.push('\n');
            }
            new.extend([line, "\n"]);
            continue;
        }
        new.extend(table.take());
        if !comment.is_empty() {
            new.extend([if after_comment { "" } else { "\n" }, comment, "\n"]);
            after_comment = true;
        } else if code.trim().is_empty() && after_comment && !new.ends_with("\n\n") {
            new.push('\n');
        }
    }
    new.extend(table.into_iter().flat_map(|table| ["\n", table]));
    new
}
