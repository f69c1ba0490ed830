//! The workspace: its version, and the forms that its secrets take.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Output};

use cairn_os::program;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::cli::{assert_bad_input, cairn, command, contents, json};

const SAMPLE_CLUSTER: &str = "079e6607d65546f42030839b91e50904a03cc00a78dda71bb8c23876ed06be23";
const PASSPHRASE: &str = "a sample, not a secret";
const PLAIN: [&str; 3] = ["master.secret", "measurement.salt", "owner.key"];

#[test]
fn the_samples_of_version_1_open() {
    let (plain, encrypted) = (sample("plain"), sample("passphrase"));
    let secrets = json(cairn(plain.path(), "secrets export"));
    assert_eq!(json(unlocked(encrypted.path(), PASSPHRASE, "secrets export")), secrets);
    for at in [plain.path(), encrypted.path()] {
        assert_eq!(cluster_id(at), SAMPLE_CLUSTER);
        json(cairn(at, "config check cluster.toml"));
        json(cairn(at, "config check policy.toml"));
    }
    // Without the file it is version 1, and the secrets give the same facts.
    fs::remove_file(plain.path().join("workspace.toml")).unwrap();
    assert_eq!(cluster_id(plain.path()), SAMPLE_CLUSTER);
}

#[test]
fn a_newer_version_is_refused_before_anything_else() {
    let folder = TempDir::new().unwrap();
    let at = folder.path();
    fs::write(at.join("workspace.toml"), "owner_key = 7\nversion = 2\n[later]\nfield = true\n").unwrap();
    for line in ["status", "config node", "secrets decrypt", "new demo --workspace .", "local down --workspace ."] {
        assert_bad_input(cairn(at, line), "format version 2, and this release reads only version 1");
    }
    assert_eq!(fs::read_dir(at).unwrap().count(), 1);
}

#[test]
fn a_passphrase_guards_the_secrets_and_not_the_public_facts() {
    let folder = TempDir::new().unwrap();
    let (at, new) = (folder.path(), "new demo --workspace . --passphrase");
    assert_bad_input(cairn(at, new), "CAIRN_PASSPHRASE_FILE");
    assert_bad_input(unlocked(at, "two\nlines", new), "one line");
    assert_eq!(fs::read_dir(at).unwrap().count(), 0);

    let made = json(unlocked(at, "first", new));
    assert_holds(at, &["secrets.age"]);
    assert_eq!(cluster_id(at), made["cluster_id"]);
    assert_bad_input(cairn(at, "secrets export"), "needs a passphrase");

    fs::write(at.join("next"), "second\r\n").unwrap();
    let mut change = command(at, "secrets encrypt");
    json(change.env("CAIRN_PASSPHRASE", "first").env("CAIRN_NEW_PASSPHRASE_FILE", "next").output().unwrap());
    let before = contents(at);
    assert_bad_input(unlocked(at, "first", "secrets decrypt"), "the passphrase is wrong");
    assert_eq!(contents(at), before);
    json(unlocked(at, "second", "secrets decrypt"));
    assert_holds(at, &PLAIN);
    json(cairn(at, "secrets export"));
}

#[test]
fn a_conversion_that_was_cut_short_loses_nothing() {
    let (plain, folder) = (sample("plain"), sample("passphrase"));
    let (at, secrets) = (folder.path(), json(cairn(plain.path(), "secrets export")));
    let (master, owner) = (at.join("secrets/master.secret"), "secrets/owner.key");
    // Both directions pass through this state.
    fs::copy(plain.path().join(owner), at.join(owner)).unwrap();
    fs::copy(plain.path().join(owner), at.join("secrets/.tmpA1b2C3")).unwrap();

    fs::write(&master, "7".repeat(64)).unwrap();
    let before = contents(at);
    assert_bad_input(unlocked(at, PASSPHRASE, "secrets encrypt"), "master.secret holds another secret");
    assert_eq!(contents(at), before);
    fs::remove_file(master).unwrap();

    fs::write(at.join("vault"), secrets.to_string()).unwrap();
    json(unlocked(at, PASSPHRASE, "secrets use-command -- cat vault"));
    assert_holds(at, &["command.toml"]);
    json(unlocked(at, PASSPHRASE, "secrets encrypt"));
    assert_holds(at, &["secrets.age"]);
}

#[test]
fn new_never_makes_up_a_secret_that_was_lost() {
    let around = ["workspace.toml", "policy.toml"];
    let one_lost = PLAIN.iter().map(|name| (std::slice::from_ref(name), around.as_slice()));
    let all_lost = around.iter().map(|name| (PLAIN.as_slice(), std::slice::from_ref(name)));
    for (secrets, others) in one_lost.chain(all_lost) {
        let folder = sample("plain");
        let at = folder.path();
        secrets.iter().for_each(|name| fs::remove_file(at.join("secrets").join(name)).unwrap());
        others.iter().chain(&["cluster.toml"]).for_each(|name| fs::remove_file(at.join(name)).unwrap());
        let before = contents(at);
        assert_bad_input(cairn(at, "new demo --workspace ."), "restore secrets/");
        assert_eq!(contents(at), before);
    }
}

#[test]
fn new_resumes_when_it_was_cut_short_between_two_secrets() {
    let (plain, folder) = (sample("plain"), TempDir::new().unwrap());
    let (at, owner) = (folder.path(), "secrets/owner.key");
    fs::create_dir(at.join("secrets")).unwrap();
    fs::write(at.join("secrets/unfinished"), "").unwrap();
    fs::copy(plain.path().join(owner), at.join(owner)).unwrap();
    json(cairn(at, "new demo --workspace ."));
    assert_eq!(fs::read(at.join(owner)).unwrap(), fs::read(plain.path().join(owner)).unwrap());
    assert!(!at.join("secrets/unfinished").exists());
}

#[test]
fn secrets_come_from_a_command() {
    let folder = TempDir::new().unwrap();
    let (at, secrets) = (folder.path(), json(cairn(folder.path(), "secrets generate")));
    // A shell would read this name otherwise.
    fs::write(at.join("$vault;"), secrets.to_string()).unwrap();
    let made = json(cairn(at, "new demo --workspace . --secrets-command -- cat $vault;"));
    assert_holds(at, &["command.toml"]);
    assert_eq!(json(cairn(at, "secrets export")), secrets);

    fs::write(at.join("$vault;"), json(cairn(at, "secrets generate")).to_string()).unwrap();
    assert_bad_input(cairn(at, "secrets export"), "not those of the cluster");
    assert_eq!(cluster_id(at), made["cluster_id"]);

    fs::write(at.join("$vault;"), secrets.to_string()).unwrap();
    json(cairn(at, "secrets decrypt"));
    assert_holds(at, &PLAIN);
    assert_eq!(json(cairn(at, "secrets export")), secrets);
}

#[test]
fn a_command_that_does_not_give_the_secrets_changes_nothing_and_is_not_quoted() {
    let folder = sample("plain");
    let at = folder.path();
    for (name, content) in [
        ("ours", json(cairn(at, "secrets export"))),
        ("other", json(cairn(at, "secrets generate"))),
        ("newer", json!({ "hush": 1, "version": 2 })),
        ("strange", json!({ "version": 1, "hush": "hush" })),
    ] {
        fs::write(at.join(name), content.to_string()).unwrap();
    }
    let before = contents(at);
    for (script, status, cause) in [
        ("cat other", 2, "other secrets"),
        ("cat newer", 2, "format version 2"),
        ("cat strange", 2, "not the JSON"),
        ("yes hush | head -c 100000", 2, "more than 4096 bytes"),
        ("cat ours; echo hush >&2; exit 9", 1, "exit status: 9"),
    ] {
        let output = command(at, "secrets use-command -- sh -c").arg(script).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(status) && said.contains(cause) && !said.contains("hush"), "{output:?}");
    }
    assert_bad_input(cairn(at, "secrets use-command -- ./absent"), "cannot run");
    assert_eq!(contents(at), before);
}

pub fn sample(name: &str) -> TempDir {
    let (folder, samples) = (TempDir::new().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples"));
    let from = samples.join("workspace-v1").join(name).join(".");
    program::output(Command::new("cp").arg("--recursive").arg(from).arg(folder.path())).unwrap();
    folder
}

fn unlocked(at: &Path, passphrase: &str, line: &str) -> Output {
    command(at, line).env("CAIRN_PASSPHRASE", passphrase).output().unwrap()
}

fn cluster_id(at: &Path) -> Value {
    json(cairn(at, "config node --join 192.0.2.1"))["join"]["cluster_id"].take()
}

/// The secrets folder has just these files, for their owner alone.
#[track_caller]
fn assert_holds(at: &Path, names: &[&str]) {
    let entries = fs::read_dir(at.join("secrets")).unwrap().map(Result::unwrap);
    let mut found: Vec<_> =
        entries.map(|entry| (entry.file_name(), entry.metadata().unwrap().permissions().mode() & 0o777)).collect();
    found.sort();
    assert_eq!(found, names.iter().map(|name| ((*name).into(), 0o600)).collect::<Vec<_>>());
}
