//! `cairn doctor`, and the commands that refuse a host with its advice.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Output};

use cairn_os::files;
use serde_json::Value;
use tempfile::TempDir;

fn cairn(folder: &Path, path: impl AsRef<Path>, line: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_cairn"));
    command.env_clear().env("PATH", path.as_ref()).env("CAIRN_CACHE", folder.join("cache"));
    // The script that finds mirrors then asks no program.
    command.envs(["CAIRN_DEBIAN_MIRROR", "CAIRN_DEBIAN_SECURITY_MIRROR"].map(|name| (name, "http://mirror.invalid")));
    command.current_dir(folder).args(line.split(' ')).output().unwrap()
}

/// Its exit status must agree with it.
fn report(folder: &Path, path: impl AsRef<Path>) -> Value {
    let output = cairn(folder, path, "doctor --json");
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap();
    let ready = checks.iter().all(|check| check["status"] == "ok" || check["status"] == "warning");
    assert_eq!((report["ready"].as_bool(), output.status.code()), (Some(ready), Some(i32::from(!ready))), "{report}");
    assert!(checks.iter().all(|check| (check["status"] == "ok") == check["advice"].is_null()), "{report}");
    report
}

fn check<'a>(report: &'a Value, name: &str) -> &'a Value {
    report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name).expect(name)
}

#[test]
fn with_no_programs_doctor_up_and_build_give_the_same_advice_and_write_nothing() {
    let folder = TempDir::new().unwrap();
    let report = report(folder.path(), "");
    assert!(report["images"] == false && report["local_clusters"] == false, "{report}");
    for name in ["programs", "rust"] {
        assert_eq!(check(&report, name)["status"], "missing", "{name}");
    }
    let advice = check(&report, "programs")["advice"].as_str().unwrap();
    assert!(advice.contains("apt-get install") && advice.contains("bubblewrap"), "{advice}");

    for line in ["doctor", "local up", "image build", "image include"] {
        let output = cairn(folder.path(), "", line);
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(output.status.code() == Some(1) && said.contains(advice), "{line}: {said}");
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}

#[test]
fn a_sandbox_that_cannot_start_is_named_with_its_cause() {
    let folder = TempDir::new().unwrap();
    let programs = folder.path().join("bin");
    files::write(&programs.join("refuse"), "#!/bin/sh\necho 'No permission for a namespace' >&2\nexit 1\n", 0o755)
        .unwrap();
    for name in ["bwrap", "unshare"] {
        symlink("refuse", programs.join(name)).unwrap();
    }
    let report = report(folder.path(), programs);
    for name in ["sandbox", "network namespace"] {
        let check = check(&report, name);
        assert!(check["status"] == "missing" && check["found"].to_string().contains("No permission"), "{check}");
    }
}

#[test]
fn this_host_has_the_programs_and_a_file_is_no_cache() {
    let folder = TempDir::new().unwrap();
    let before = report(folder.path(), "/usr/bin:/bin");
    for name in ["architecture", "programs", "sandbox", "network namespace", "cache"] {
        assert_eq!(check(&before, name)["status"], "ok", "{before}");
    }
    fs::write(folder.path().join("cache"), "").unwrap();
    let after = report(folder.path(), "/usr/bin:/bin");
    let cache = check(&after, "cache");
    assert!(cache["status"] == "missing" && cache["advice"].to_string().contains("CAIRN_CACHE"), "{cache}");
}
