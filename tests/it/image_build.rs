//! `cairn image build` and `diff` refuse bad input before they fetch or write anything, and pins are held to.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Command, Output};

use cairn_os::files;

fn assert_bad_input(arguments: &[&str], causes: &[&str]) {
    let scratch = tempfile::tempdir().unwrap();
    let mut cairn = Command::new(env!("CARGO_BIN_EXE_cairn"));
    // With no PATH, a build that went ahead could not start a download.
    cairn.env("PATH", "").env("CAIRN_CACHE", scratch.path().join("cache")).arg("image").args(arguments);
    if arguments[0] == "build" {
        cairn.arg("--output").arg(scratch.path().join("image"));
    }
    assert_fails(&cairn.output().unwrap(), 2, causes);
    assert_eq!(scratch.path().read_dir().unwrap().count(), 0);
}

#[track_caller]
fn assert_fails(output: &Output, status: i32, causes: &[&str]) {
    let said = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{said}");
    assert!(causes.iter().all(|cause| said.contains(cause)), "{said}");
}

#[test]
fn a_wrong_agent_is_bad_input() {
    let cases = [("/bin/sh", "not statically linked"), ("Cargo.toml", "not an x86-64"), ("missing", "cannot read")];
    for (agent, cause) in cases {
        assert_bad_input(&["build", "--agent", agent], &[cause, "make dist"]);
    }
}

#[test]
fn wrong_extras_and_an_unknown_agent_under_locked_are_bad_input() {
    let scratch = tempfile::tempdir().unwrap();
    let path = |name: &str| scratch.path().join(name).to_str().unwrap().to_owned();
    files::write(path("shell/opt/bash").as_ref(), "", 0o644).unwrap();
    files::write(path("script/opt/tool").as_ref(), "#!/bin/sh", 0o700).unwrap();
    fs::create_dir(path("pipe")).unwrap();
    nix::unistd::mkfifo(&*path("pipe/pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    for (flags, cause) in [
        (&["--locked"][..], "no record of its inputs"),
        (&["--files", &path("shell")], "no shell"),
        (&["--files", &path("script")], "no shell"),
        (&["--files", &path("pipe")], "not a plain file"),
        (&["--platform=tdx", "--kernel=stable"], "needs Linux 6.16"),
        (&["--files", "missing"], "cannot read the folder"),
        (&["--module", "missing.ko"], "cannot read missing.ko"),
        (&["--oci", "Cargo.toml"], "no uncompressed OCI archive"),
        (&["--kubernetes-dir", "src"], "must hold kube-apiserver"),
        (&["--kubernetes", "1.34"], "for another version, use --kubernetes-dir"),
    ] {
        // The one static program that every Debian has.
        assert_bad_input(&[&["build", "--agent", "/sbin/ldconfig"], flags].concat(), &[cause]);
    }
}

#[test]
fn what_is_no_image_cannot_be_compared() {
    let cut = tempfile::NamedTempFile::new().unwrap();
    fs::write(&cut, "MZ").unwrap();
    let cases = [("missing", "no image file"), ("Cargo.lock", "neither"), (cut.path().to_str().unwrap(), "no 64-bit")];
    for (file, cause) in cases {
        assert_bad_input(&["diff", file, file], &[cause]);
    }
}

#[test]
fn a_pin_that_is_gone_or_changed_is_named_and_never_kept() {
    let gone = ["no longer serves tpm2-tss 4.", "`make lock`"];
    for (status, causes) in [
        ("404 Not Found", gone),
        ("200 OK", gone),
        ("401 Unauthorized", ["cannot reach the Debian mirror", "check the network"]),
    ] {
        let cache = tempfile::tempdir().unwrap();
        assert_fails(&fetch_from_a_mirror_that_says(status, cache.path()), 1, &causes);
        assert_eq!(cache.path().join("downloads").read_dir().unwrap().count(), 0);
    }
}

fn fetch_from_a_mirror_that_says(status: &'static str, cache: &Path) -> Output {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mirror = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream.read(&mut [0; 4096]);
            let _ = write!(stream, "HTTP/1.1 {status}\r\nContent-Length: 5\r\nConnection: close\r\n\r\nother");
        }
    });
    let mut fetch = Command::new("scripts/debian-fetch");
    fetch.arg("source").env("CAIRN_CACHE", cache).env("CAIRN_LOCKED", "1").env("no_proxy", "127.0.0.1");
    fetch.env("CAIRN_DEBIAN_MIRROR", &mirror).env("CAIRN_DEBIAN_SECURITY_MIRROR", &mirror).output().unwrap()
}

#[test]
fn an_include_never_replaces_a_folder() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("mkosi.conf"), "mine").unwrap();
    let mut cairn = Command::new(env!("CARGO_BIN_EXE_cairn"));
    let output = cairn.env("PATH", "").args(["image", "include", "--output"]).arg(folder.path()).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("remove it first"));
    assert_eq!(std::fs::read_to_string(folder.path().join("mkosi.conf")).unwrap(), "mine");
}
