//! Keeps the workspace's files in step with the cluster.

use std::path::Path;

use anyhow::{Result, ensure};
use cairn_attest::Policy;
use cairn_model::{ClusterFile, Components, text};
use cairn_os::files;

use crate::workspace::{CLUSTER_FILE, POLICY_FILE, Workspace, read};

/// Of the comments, only those at the top are kept.
pub fn set_policy(workspace: &Workspace, policy: &Policy) -> Result<()> {
    if workspace.policy()? == *policy {
        return Ok(());
    }
    let path = workspace.path(POLICY_FILE);
    let (old, line_end) = read_text(&path)?;
    let top = old.split_inclusive('\n').take_while(|line| line.trim_start().starts_with('#') || line.trim().is_empty());
    files::write(&path, (top.collect::<String>() + &policy.to_toml()).replace('\n', line_end), files::PUBLIC)
}

/// Replaces the `[kubernetes]` tables, and leaves every other line as it is.
pub fn set_kubernetes(workspace: &Workspace, kubernetes: &Components) -> Result<()> {
    let old = workspace.cluster_alone()?;
    if old.kubernetes == *kubernetes {
        return Ok(());
    }
    let (version, components) =
        (toml::Value::from(kubernetes.version.as_str()), toml::to_string(&kubernetes.components)?);
    let mut tables = Some(format!("[kubernetes]\nversion = {version}\n\n[kubernetes.components]\n{components}\n"));
    let (path, mut text, mut is_inside) = (workspace.path(CLUSTER_FILE), String::new(), false);
    let (before, line_end) = read_text(&path)?;
    for line in before.split_inclusive('\n') {
        let bare = text::plain_spaces(line).replace([' ', '\t', '"', '\''], "");
        if bare.starts_with('[') {
            is_inside = bare.starts_with("[kubernetes]") || bare.starts_with("[kubernetes.components]");
        }
        if !is_inside || bare.starts_with('#') {
            text.push_str(line);
        } else if let Some(tables) = tables.take() {
            text.push_str(&tables);
        }
    }
    let wanted = ClusterFile { kubernetes: kubernetes.clone(), ..old };
    ensure!(ClusterFile::parse(text.as_bytes())? == wanted, "its [kubernetes] table is not laid out as usual");
    files::write(&path, text.replace('\n', line_end), files::PUBLIC)
}

/// A file's text, and the line end to write it back with.
fn read_text(path: &Path) -> Result<(String, &'static str)> {
    read(path, |bytes| Ok((text::decode(bytes)?, if bytes.contains(&b'\r') { "\r\n" } else { "\n" })))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_from_windows_takes_the_new_version_and_keeps_its_comments() {
        let folder = tempfile::tempdir().unwrap();
        let (path, workspace) = (folder.path().join(CLUSTER_FILE), Workspace::at(folder.path()).unwrap());
        let saved = "\u{feff}# Ours\r\nname = 'a'\r\n [ kubernetes ] \r\nversion = 'v1'\r\n";
        std::fs::write(&path, saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).unwrap();
        let new = Components { version: "v2".into(), components: Default::default() };
        set_kubernetes(&workspace, &new).unwrap();
        assert_eq!(workspace.cluster_alone().unwrap().kubernetes, new);
        assert!(std::fs::read_to_string(&path).unwrap().starts_with("# Ours\r\n"));
    }
}
