//! `--output` and `--save` lose nothing. No cluster answers here.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::{FileTypeExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;

use flate2::read::GzDecoder;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use tempfile::TempDir;

use super::{assert_bad_input, cairn, command, contents, json};
use crate::formats::workspace::sample;

const COMMANDS: [&str; 5] =
    ["config node --output", "kubeconfig --output", "vpn --output", "support --output", "verify --save"];

#[test]
fn no_command_replaces_what_it_did_not_write() {
    let folder = workspace();
    let at = folder.path();
    symlink("secrets/owner.key", at.join("link")).unwrap();
    symlink("unmounted/file", at.join("dangling")).unwrap();
    mknod(&at.join("fifo"), SFlag::S_IFIFO, Mode::S_IRWXU, 0).unwrap();
    // The number 0 belongs to no driver.
    mknod(&at.join("device"), SFlag::S_IFCHR, Mode::S_IRWXU, makedev(0, 0)).unwrap();
    let _socket = UnixListener::bind(at.join("socket")).unwrap();
    json(cairn(at, "config node"));
    let before = contents(at);

    for command in COMMANDS {
        for (name, cause) in [
            ("secrets/owner.key", "exists and is not"),
            ("cluster.toml", "exists and is not"),
            ("link", "exists and is not"),
            ("dangling", "is a link to nothing"),
            ("fifo", "is not a regular file"),
            ("device", "is not a regular file"),
            ("socket", "is not a regular file"),
            ("secrets", "is not a regular file"),
        ] {
            assert_bad_input(cairn(at, &format!("{command} {name}")), &format!("{name} {cause}"));
        }
    }
    assert_eq!(contents(at), before);
    let kind = |name| fs::symlink_metadata(at.join(name)).unwrap().file_type();
    assert!(kind("dangling").is_symlink() && kind("fifo").is_fifo() && kind("device").is_char_device());
}

#[test]
fn a_node_configuration_replaces_only_an_unedited_one_of_its_cluster() {
    let folder = workspace();
    let (at, file) = (folder.path(), folder.path().join("node.toml"));
    // As `mktemp` leaves it.
    fs::write(&file, "").unwrap();
    json(cairn(at, "config node --name old --output node.toml"));
    symlink("node.toml", at.join("link")).unwrap();
    json(cairn(at, "config node --name new --address 192.0.2.2/24 --output link"));
    let written = fs::read_to_string(&file).unwrap();
    assert!(at.join("link").is_symlink() && written.contains("\"new\""), "{written}");

    json(cairn(at, "new other"));
    assert_bad_input(cairn(at, "--workspace other config node --output node.toml"), "exists and is not");
    for edit in ["# In rack 7.\n", "mtu = 1400\n"] {
        fs::write(&file, written.clone() + edit).unwrap();
        assert_bad_input(cairn(at, "config node --output node.toml"), "exists and is not");
    }
}

#[test]
fn an_archive_without_its_nodes_is_a_failure_and_replaces_only_its_own_kind() {
    let folder = workspace();
    let at = folder.path();
    for line in ["support --output archive", "verify --save evidence"].repeat(2) {
        assert_eq!(cairn(at, line).status.code(), Some(4), "{line}");
    }
    assert_bad_input(cairn(at, "support --output evidence"), "exists and is not a support archive");
    assert_bad_input(cairn(at, "verify 127.0.0.2:1 --save evidence"), "exists and is not saved evidence");
    json(cairn(at, "new other"));
    fs::copy(at.join("policy.toml"), at.join("other/policy.toml")).unwrap();
    assert_bad_input(cairn(at, "--workspace other support --output archive"), "exists and is not a support archive");

    // It knows of no node at all.
    let empty = cairn(at, "--workspace other support --output empty");
    assert!(empty.status.code() == Some(4) && at.join("empty").exists(), "{empty:?}");
}

#[test]
fn a_dash_is_standard_output_and_the_result_stays_out_of_it() {
    let folder = workspace();
    let at = folder.path();
    json(cairn(at, "config node --output node.toml"));
    assert_eq!(cairn(at, "config node --output -").stdout, fs::read(at.join("node.toml")).unwrap());

    let printed = cairn(at, "support --output -");
    assert!(String::from_utf8_lossy(&printed.stderr).contains("\"unreachable\""), "{printed:?}");
    let mut archive = tar::Archive::new(GzDecoder::new(printed.stdout.as_slice()));
    let last = archive.entries().unwrap().last().unwrap().unwrap();
    assert_eq!(last.path().unwrap(), Path::new("cairn-support/summary.json"));

    let printed = cairn(at, "verify --save -");
    assert_eq!(cairn_channel::archive::read(&printed.stdout).unwrap().count(), 1);
    for line in ["operator add ada", "image build", "image include"] {
        let refused = command(at, &format!("{line} --output -")).env("PATH", "").output().unwrap();
        assert_bad_input(refused, "a folder cannot go to standard output");
    }
    assert!(!at.join("-").exists());
}

#[test]
fn an_image_replaces_only_one_that_was_built_in_its_folder() {
    let folder = TempDir::new().unwrap();
    let at = folder.path();
    // With no PATH and no agent, a build that went ahead would stop at once.
    let build = || command(at, "image build --agent absent --output .").env("PATH", "").output().unwrap();
    fs::write(at.join("cairn.vhd"), "a release").unwrap();
    assert_bad_input(build(), "cairn.vhd exists and is not");
    fs::write(at.join("cairn.stamp"), "an earlier build").unwrap();
    assert_bad_input(build(), "cannot read absent");
    symlink("cairn.vhd", at.join("cairn.raw")).unwrap();
    assert_bad_input(build(), "cairn.raw is a link");
}

#[test]
fn an_encrypted_workspace_takes_no_plain_key() {
    let folder = workspace();
    let at = folder.path();
    let (vault, key) = (TempDir::new().unwrap(), "7".repeat(64) + "\n");
    fs::write(vault.path().join("secrets"), json(cairn(at, "secrets export")).to_string()).unwrap();
    fs::write(at.join("secrets/vpn-laptop.key"), &key).unwrap();
    fs::write(at.join("cairn.conf"), "").unwrap();

    let converted = json(cairn(at, &format!("secrets use-command -- cat {}/secrets", vault.path().display())));
    assert_eq!(converted["plain_keys"], serde_json::json!([at.join("cairn.conf")]));
    assert!(!contents(at).values().any(|file| String::from_utf8_lossy(file).contains(&key)));
    for line in ["vpn", "vpn --output new/laptop.conf", "operator add ada"] {
        assert_bad_input(cairn(at, line), "would be a plain key in an encrypted workspace");
    }
    json(cairn(at, "secrets decrypt"));
    assert_eq!(fs::read_to_string(at.join("secrets/vpn-laptop.key")).unwrap(), key);
    assert!(!at.join("secrets/vpn-laptop.key.age").exists());
}

/// Its control plane is a port of this machine that was free a moment ago.
fn workspace() -> TempDir {
    let (folder, id) = (sample("plain"), "0".repeat(32));
    let endpoint = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let nodes = format!("[[nodes]]\nname = 'first'\nid = '{id}'\nrole = 'control-plane'\nendpoint = '{endpoint}'\n");
    fs::write(folder.path().join("nodes.toml"), nodes).unwrap();
    let digests = ["uki", "kernel", "pcr9", "pcr11"].map(|name| format!("{name} = '{id}{id}'\n")).concat();
    let image = format!("[[images]]\nname = 'one'\n[images.measurements]\n{digests}cmdline = 'ro'\n");
    let policy = folder.path().join("policy.toml");
    fs::write(&policy, fs::read_to_string(&policy).unwrap() + &image).unwrap();
    folder
}
