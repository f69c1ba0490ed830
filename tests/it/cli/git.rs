//! Git takes none of a workspace's keys.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use cairn_os::{files, program};
use tempfile::TempDir;

use super::{assert_bad_input, cairn, json};
use crate::formats::workspace::sample;

const PUBLIC: [&str; 4] = [".gitignore", "cluster.toml", "policy.toml", "workspace.toml"];
/// What later commands put in a workspace.
const KEYS: [&str; 4] = ["kubeconfig", "cairn.conf", "operators/ada/operator.toml", ".tmpA1b2C3"];

#[test]
fn a_new_workspace_is_covered_whatever_its_gitignore_held() {
    for own in [None, Some("/target"), Some("/target\r\n"), Some("/secrets\n/kubeconfig\n!secrets\n!kube*\n")] {
        let folder = TempDir::new().unwrap();
        let (at, ignore) = (folder.path(), folder.path().join(".gitignore"));
        own.iter().for_each(|own| fs::write(&ignore, own).unwrap());
        json(cairn(at, "new demo --workspace ."));
        KEYS.iter().for_each(|name| files::write(&at.join(name), "key", files::SECRET).unwrap());
        assert_eq!(taken(at), PUBLIC, "{own:?}");

        let text = fs::read_to_string(&ignore).unwrap();
        assert_eq!(text.lines().next(), own.unwrap_or("/secrets").lines().next());
        json(cairn(at, "config node"));
        assert_eq!(fs::read_to_string(&ignore).unwrap(), text);
    }
}

#[test]
fn an_older_workspace_is_covered_by_its_next_command() {
    for old in ["/secrets\n/kubeconfig\n/*.conf\n/logs\n", "/target\n"] {
        let folder = sample("plain");
        let at = folder.path();
        fs::write(at.join(".gitignore"), old).unwrap();
        KEYS.iter().for_each(|name| files::write(&at.join(name), "key", files::SECRET).unwrap());
        json(cairn(at, "config node"));
        assert_eq!(taken(at), PUBLIC, "{old:?}");
    }
}

#[test]
fn no_secret_is_made_beside_a_gitignore_that_git_does_not_read() {
    let folder = TempDir::new().unwrap();
    let at = folder.path();
    fs::write(at.join("shared"), "/secrets\n").unwrap();
    symlink("shared", at.join(".gitignore")).unwrap();
    assert_bad_input(cairn(at, "new demo --workspace ."), "git does not read");
    assert!(!at.join("secrets").exists());
}

/// The files that `git add` takes from a folder, which becomes a repository if it is none.
pub fn taken(folder: &Path) -> Vec<String> {
    git(folder, &["init"]);
    git(folder, &["add", "--all"]);
    git(folder, &["ls-files", "-z"]).split_terminator('\0').map(String::from).collect()
}

/// Without the user's settings, which could ignore more.
pub fn git(folder: &Path, arguments: &[&str]) -> String {
    let mut git = Command::new("git");
    git.env_clear().env("PATH", "/usr/bin:/bin").env("GIT_CONFIG_NOSYSTEM", "1");
    program::output(git.current_dir(folder).args(arguments)).unwrap()
}
