//! The host's programs, and whether they may make namespaces.

use std::collections::BTreeSet;
use std::env;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use cairn_os::program;
use nix::unistd::geteuid;

use super::{Check, Status};
use crate::cache;

/// One or two of each package that the scripts and the sandbox use, with that package's name in Debian and Ubuntu.
const PROGRAMS: [(&str, &str); 13] = [
    ("apt-get", "apt"),
    ("awk", "mawk"),
    ("bash", "bash"),
    ("bwrap", "bubblewrap"),
    ("dpkg-deb", "dpkg"),
    ("find", "findutils"),
    ("flock", "util-linux"),
    ("grep", "grep"),
    ("sed", "sed"),
    ("sha256sum", "coreutils"),
    ("tar", "tar"),
    ("unshare", "util-linux"),
    ("xargs", "findutils"),
];
const DEBIAN_SOURCES: &str = include_str!("../../../scripts/debian-sources");
const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub fn installed() -> Check {
    let (absent, packages): (Vec<&str>, BTreeSet<&str>) =
        PROGRAMS.into_iter().filter(|(name, _)| !is_on_path(name)).unzip();
    if absent.is_empty() {
        return Check::ok("programs", "bubblewrap, apt and the shell's tools are on PATH");
    }
    let mut advice = install(&Vec::from_iter(packages).join(" "));
    if absent.contains(&"apt-get") {
        advice += ", or on another system than Debian or Ubuntu use a VM with one of them";
    }
    Check::lack("programs", Status::Missing, format!("not on PATH: {}", absent.join(", ")), advice)
}

pub fn sandbox() -> Check {
    namespace("sandbox", "bwrap", &["--ro-bind", "/", "/", "--dev", "/dev", "true"])
}

/// As the supervisor of a cluster makes it.
pub fn network_namespace() -> Check {
    let arguments: &[&str] = if geteuid().is_root() { &["--net", "true"] } else { &["-r", "--net", "true"] };
    namespace("network namespace", "unshare", arguments)
}

fn namespace(name: &'static str, tool: &str, arguments: &[&str]) -> Check {
    if !is_on_path(tool) {
        return Check::lack(name, Status::Warning, format!("not tried, for lack of {tool}"), "install that first");
    }
    let (found, advice) = if geteuid().is_root() {
        ("works as root", "in a container, start it with `--privileged`")
    } else {
        (
            "works in a user namespace",
            "run this as root, or allow user namespaces with sysctl: kernel.apparmor_restrict_unprivileged_userns=0 \
             on Ubuntu, kernel.unprivileged_userns_clone=1 on Debian, and user.max_user_namespaces above 0",
        )
    };
    match program::output(Command::new(tool).args(arguments)) {
        Ok(_) => Check::ok(name, found),
        Err(error) => Check::lack(name, Status::Missing, format!("{error:#}").replace('\n', " "), advice),
    }
}

/// The mirrors are neither asked nor shown, since their addresses may hold a password.
pub fn apt_sources() -> Check {
    let name = "apt sources";
    if program::output(Command::new("/bin/sh").args(["-c", DEBIAN_SOURCES])).is_err() {
        let advice = install("mmdebstrap debian-archive-keyring") + ", or set CAIRN_DEBIAN_MIRROR";
        Check::lack(name, Status::Missing, "no mirror of Debian is known", advice)
    } else if !Path::new(DEBIAN_KEYRING).exists() {
        let found = "Debian's keys are absent, and are needed once a mirror drops a pinned package";
        Check::lack(name, Status::Warning, found, install("debian-archive-keyring"))
    } else {
        Check::ok(name, "a mirror of Debian is known")
    }
}

pub fn conda() -> Check {
    let name = "conda-forge";
    if is_on_path("micromamba") {
        Check::ok(name, "micromamba fetches Kubernetes")
    } else if program::output(Command::new("python3").args(["-I", "-c", "import ensurepip, venv"])).is_ok() {
        Check::ok(name, "Python fetches Kubernetes")
    } else {
        let found = "fetching Kubernetes needs micromamba, or Python with venv";
        Check::lack(name, Status::Missing, found, install("python3-venv ca-certificates"))
    }
}

pub fn rust() -> Check {
    let version = program::output(Command::new("rustc").arg("--version"));
    match version.ok().filter(|_| is_on_path("cargo")) {
        Some(version) => Check::ok("rust", format!("{} will compile cairnd", version.trim())),
        None => {
            let wanted = env!("CARGO_PKG_RUST_VERSION");
            let advice = format!("put rustup's Rust {wanted} or later on PATH, or install Cairn from its package");
            Check::lack("rust", Status::Missing, "cairnd must be compiled, and cargo or rustc does not run", advice)
        }
    }
}

pub fn kubectl() -> Check {
    if is_on_path("kubectl") {
        return Check::ok("kubectl", "on PATH");
    }
    let advice = format!("use the one that building an image puts in {}/kubernetes-*/", cache::dir().display());
    Check::lack("kubectl", Status::Warning, "not on PATH", advice)
}

fn install(packages: &str) -> String {
    format!("run `{}apt-get install {packages}`", if geteuid().is_root() { "" } else { "sudo " })
}

fn is_on_path(name: &str) -> bool {
    // The folders that are searched when there is no PATH.
    let path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    let mut files = env::split_paths(&path).filter_map(|folder| folder.join(name).metadata().ok());
    files.any(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}
