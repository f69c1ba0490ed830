//! Each way of installing gives a `cairn` whose plain `local up` needs no checkout. Hiding the checkout needs root.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use cairn_image::cache;

use super::lab::{Lab, Running, run};
use crate::packages::{DEB, TARBALL, unpack};

const CHECKOUT: &str = env!("CARGO_MANIFEST_DIR");
/// For compiling every crate, or for that and a cluster, on two busy cores.
const LONG_TIME: Duration = Duration::from_secs(3600);

#[test]
#[ignore = "boots VMs"]
fn from_the_tarball() {
    let lab = lab();
    assert_makes_a_cluster(&lab, &unpack(TARBALL, &folder(&lab, "prefix")), &[]);
}

#[test]
#[ignore = "boots VMs"]
fn from_the_deb() {
    let lab = lab();
    assert_makes_a_cluster(&lab, &unpack(DEB, &folder(&lab, "prefix")), &[]);
}

/// Installs the last commit, and not the files as they are.
#[test]
#[ignore = "compiles Cairn and boots VMs"]
fn from_cargo_install_with_no_protoc_or_tpm_library() {
    let lab = lab();
    let (prefix, repository) = (folder(&lab, "prefix"), cache::dir().join("installed/repository"));
    // A clone, since cargo takes a repository's default branch. Its path is fixed, so that cargo fetches it only once.
    cache::make_empty(&repository).unwrap();
    run(Command::new("git").args(["clone", "--quiet", CHECKOUT]).arg(&repository)).text();

    let install = |flags: &[&str], prefix: &Path| {
        let mut cargo = Command::new("cargo");
        cargo.args(["install", "--git", &format!("file://{}", repository.display()), "cairn", "--locked"]).args(flags);
        cargo.arg("--root").arg(prefix).current_dir(prefix);
        cargo.env("CARGO_TARGET_DIR", cache::dir().join("installed/target"));
        Running::start(cargo.env("PROTOC", "false").env("PKG_CONFIG", "false")).finish(LONG_TIME).text();
        fs::read(prefix.join("bin/cairn")).unwrap()
    };
    // The manual of 0.1.0 has this flag. It gives the same build, so nothing is compiled again and one cluster will do.
    let with_flag = install(&["--no-default-features"], &folder(&lab, "with-flag"));
    assert!(install(&[], &prefix) == with_flag, "the two lines install different programs");
    fs::remove_dir_all(repository).unwrap();

    let cargo_home = std::env::var_os("CARGO_HOME").map(PathBuf::from);
    let cargo_home = cargo_home.unwrap_or_else(|| std::env::home_dir().unwrap().join(".cargo"));
    assert_makes_a_cluster(&lab, &prefix, &[cargo_home.join("git")]);
}

/// Outside the checkout wherever cargo's output is, and with the workspace that `cairn local` takes by default.
fn lab() -> Lab {
    let scratch = tempfile::tempdir_in("/var/tmp").unwrap();
    Lab::at(scratch.path().join("empty/local"), scratch)
}

fn folder(lab: &Lab, name: &str) -> PathBuf {
    let folder = lab.scratch.path().join(name);
    fs::create_dir(&folder).unwrap();
    folder
}

fn assert_makes_a_cluster(lab: &Lab, prefix: &Path, other_copies: &[PathBuf]) {
    let empty = folder(lab, "empty");
    let cairn = |line: &str| {
        let script = format!("for copy; do mount -t tmpfs none \"$copy\"; done; exec cairn --json {line}");
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", &script, "sh", CHECKOUT]).args(other_copies);
        command.env("PATH", format!("{}/bin:{}", prefix.display(), std::env::var("PATH").unwrap()));
        command.env_remove("CAIRN_WORKSPACE").current_dir(&empty);
        Running::start(&mut command).finish(LONG_TIME).json()
    };
    assert_eq!(cairn("doctor")["ready"], true);
    assert_eq!(cairn("local up")["nodes"].as_array().unwrap().len(), 2);
    run(&mut lab.kubectl(&["wait", "--for=condition=Ready", "node/control-plane-1", "node/worker-1"])).text();
    assert_eq!(cairn("local down")["removed"], true);
    assert_eq!(empty.read_dir().unwrap().count(), 0);
}
