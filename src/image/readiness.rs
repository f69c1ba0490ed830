//! What a host needs to build images and to run local clusters, and how it gets what it lacks.

use std::collections::BTreeSet;
use std::env::{self, consts};
use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use cairn_os::program;
use nix::sys::statvfs::statvfs;
use nix::unistd::geteuid;
use serde::Serialize;

use super::cache;

const GIB: u64 = 1 << 30;
/// With nothing in it yet, and with the roots and Kubernetes in it.
const COLD_CACHE_BYTES: u64 = 12 * GIB;
const WARM_CACHE_BYTES: u64 = GIB;
/// The image's copy, and what two nodes write at first.
const WORKSPACE_BYTES: u64 = 2 * GIB;
/// Two nodes of the default size, and that with the code that emulation translates for them.
const LEAST_MEMORY: u64 = 4 * GIB;
const AMPLE_MEMORY: u64 = 6 * GIB;
/// A container's limit, under cgroup v2 and v1.
const MEMORY_LIMITS: [&str; 2] = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];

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
const DEBIAN_SOURCES: &str = include_str!("../../scripts/debian-sources");
const DEBIAN_KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Ok,
    /// Commands work, but less well.
    Warning,
    /// Too little memory or disk by an estimate, so a command may try all the same.
    Low,
    Missing,
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub found: String,
    /// What to do, unless all is well.
    pub advice: Option<String>,
}

impl Check {
    fn ok(name: &'static str, found: impl Into<String>) -> Self {
        Self { name, status: Status::Ok, found: found.into(), advice: None }
    }

    fn lack(name: &'static str, status: Status, found: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { name, status, found: found.into(), advice: Some(advice.into()) }
    }

    pub fn passes(&self) -> bool {
        matches!(self.status, Status::Ok | Status::Warning)
    }
}

impl Display for Check {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}: {}", self.name, self.found)?;
        self.advice.iter().try_for_each(|advice| write!(formatter, "; {advice}"))
    }
}

/// All that is known of a host: what everything needs, what only images need, and what only clusters need.
pub fn survey(compiles_agent: bool, workspace: &Path) -> [Vec<Check>; 3] {
    let (mut common, images, mut clusters) = (common(), images(compiles_agent), clusters(workspace));
    common.push(apt_sources());
    clusters.extend([kvm(), kubectl()]);
    [common, images, clusters]
}

/// Fails unless this host can build an image. What only a download needs is passed over once the cache has its result.
pub(crate) fn require_for_images(compiles_agent: bool, progress: &dyn Fn(&str)) -> Result<()> {
    let mut checks = [common(), images(compiles_agent)].concat();
    checks.extend((!cache::has_any("tools")).then(apt_sources));
    require("build an image", &checks, progress)
}

/// Fails unless this host can run a local cluster from an image.
pub(crate) fn require_for_clusters(workspace: &Path, progress: &dyn Fn(&str)) -> Result<()> {
    let mut checks = [common(), clusters(workspace)].concat();
    checks.extend((!cache::has_any("tools")).then(apt_sources));
    require("run a local cluster", &checks, progress)
}

fn require(work: &str, checks: &[Check], progress: &dyn Fn(&str)) -> Result<()> {
    let with = |status: Status| checks.iter().filter(move |check| check.status == status);
    let missing: String = with(Status::Missing).map(|check| format!("\n  {check}")).collect();
    ensure!(missing.is_empty(), "this host cannot {work} yet:{missing}\n`cairn doctor` checks it again");
    with(Status::Low).for_each(|check| progress(&format!("This may fail for lack of {check}")));
    Ok(())
}

fn common() -> Vec<Check> {
    let sandbox = namespace("sandbox", "bwrap", &["--ro-bind", "/", "/", "--dev", "/dev", "true"]);
    vec![architecture(), installed(), sandbox, cache_folder()]
}

fn images(compiles_agent: bool) -> Vec<Check> {
    let needed = if cache::has_any("base") { WARM_CACHE_BYTES } else { COLD_CACHE_BYTES };
    let mut checks = vec![disk("cache space", &cache::dir(), needed, "set CAIRN_CACHE to a folder")];
    checks.extend(compiles_agent.then(rust));
    checks
}

fn clusters(workspace: &Path) -> Vec<Check> {
    let disk = disk("workspace space", workspace, WORKSPACE_BYTES, "give --workspace a folder");
    // As the supervisor of a cluster makes it.
    let unshare: &[&str] = if geteuid().is_root() { &["--net", "true"] } else { &["-r", "--net", "true"] };
    vec![namespace("network namespace", "unshare", unshare), tun(), memory(), disk]
}

fn installed() -> Check {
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
fn apt_sources() -> Check {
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

fn rust() -> Check {
    let version = program::output(Command::new("rustc").arg("--version"));
    if let Some(version) = version.ok().filter(|_| is_on_path("cargo")) {
        return Check::ok("rust", format!("{} will compile cairnd", version.trim()));
    }
    let wanted = env!("CARGO_PKG_RUST_VERSION");
    let advice = format!("put rustup's Rust {wanted} or later on PATH, or install Cairn from its package");
    Check::lack("rust", Status::Missing, "cairnd must be compiled, and cargo or rustc does not run", advice)
}

fn kubectl() -> Check {
    if is_on_path("kubectl") {
        return Check::ok("kubectl", "on PATH");
    }
    let advice = "install it; in a checkout, `make image` puts one in build/bin";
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

fn architecture() -> Check {
    let (name, found) = ("architecture", format!("{} {}", consts::ARCH, consts::OS));
    if (consts::ARCH, consts::OS) == ("x86_64", "linux") {
        Check::ok(name, found)
    } else {
        Check::lack(name, Status::Missing, found, "use an x86-64 machine or VM with Debian or Ubuntu")
    }
}

fn cache_folder() -> Check {
    let (name, cache) = ("cache", cache::dir());
    match tempfile::tempfile_in(nearest_existing(&cache)) {
        Ok(_) => Check::ok(name, cache.display().to_string()),
        Err(error) => {
            let found = format!("cannot write to {}: {}", cache.display(), error.kind());
            Check::lack(name, Status::Missing, found, "set CAIRN_CACHE to a folder of your own")
        }
    }
}

fn disk(name: &'static str, folder: &Path, needed: u64, move_it: &str) -> Check {
    let advice = format!("free {}, or {move_it} on another disk", gib(needed));
    match statvfs(&nearest_existing(folder)) {
        Ok(disk) => {
            let free = disk.blocks_available().saturating_mul(disk.fragment_size());
            let found = format!("{} free for {}", gib(free), folder.display());
            if free < needed { Check::lack(name, Status::Low, found, advice) } else { Check::ok(name, found) }
        }
        Err(error) => Check::lack(name, Status::Warning, format!("unknown for {}: {error}", folder.display()), advice),
    }
}

fn memory() -> Check {
    let limits = MEMORY_LIMITS.iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse::<u64>().ok());
    judge_memory(&fs::read_to_string("/proc/meminfo").unwrap_or_default(), limits.min())
}

fn judge_memory(meminfo: &str, limit: Option<u64>) -> Check {
    let name = "memory";
    let advice = format!("free {} for two nodes, or make one with `cairn local up --workers 0`", gib(AMPLE_MEMORY));
    let line = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    let Some(kib) = line.and_then(|line| line.split_whitespace().next()?.parse::<u64>().ok()) else {
        return Check::lack(name, Status::Warning, "/proc/meminfo does not say how much is available", advice);
    };
    let available = kib.saturating_mul(1024).min(limit.unwrap_or(u64::MAX));
    let found = format!("{} available", gib(available));
    match available {
        AMPLE_MEMORY.. => Check::ok(name, found),
        LEAST_MEMORY..AMPLE_MEMORY => Check::lack(name, Status::Warning, found, advice),
        _ => Check::lack(name, Status::Low, found, advice),
    }
}

fn tun() -> Check {
    let Err(error) = open("/dev/net/tun") else { return Check::ok("tun", "/dev/net/tun opens") };
    let advice = if error.kind() == ErrorKind::PermissionDenied {
        "run `chmod 666 /dev/net/tun` as root, or give a container `--device /dev/net/tun`"
    } else {
        "run `modprobe tun` as root, or give a container `--device /dev/net/tun`"
    };
    Check::lack("tun", Status::Missing, format!("cannot open /dev/net/tun: {error}"), advice)
}

fn kvm() -> Check {
    let Err(error) = open("/dev/kvm") else {
        return Check::ok("kvm", "/dev/kvm opens; `cairn local up` tries whether it boots a guest");
    };
    let advice = if error.kind() == ErrorKind::PermissionDenied {
        "run `sudo adduser $USER kvm` and log in again"
    } else {
        "turn on virtualization in the firmware, or nested virtualization for this VM"
    };
    Check::lack("kvm", Status::Warning, format!("nodes will be emulated, which is slow: /dev/kvm: {error}"), advice)
}

fn open(device: &str) -> io::Result<File> {
    File::options().read(true).write(true).open(device)
}

/// Where a folder would be made.
fn nearest_existing(folder: &Path) -> PathBuf {
    let folder = std::path::absolute(folder).unwrap_or_else(|_| folder.into());
    folder.ancestors().find(|folder| folder.exists()).unwrap_or(Path::new(".")).into()
}

fn gib(bytes: u64) -> String {
    format!("{:.1} GiB", bytes as f64 / GIB as f64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn memory_is_the_lesser_of_what_is_available_and_the_containers_limit() {
        let meminfo = |gib: u64| format!("MemTotal: 99999999 kB\nMemAvailable:   {} kB\n", gib << 20);
        let statuses = [3, 4, 6].map(|gib| judge_memory(&meminfo(gib), None).status);
        assert_eq!(statuses, [Status::Low, Status::Warning, Status::Ok]);
        assert_eq!(judge_memory(&meminfo(64), Some(2 * GIB)).found, "2.0 GiB available");
        assert_eq!(judge_memory("", None).status, Status::Warning);
    }

    #[test]
    fn a_folder_that_is_not_there_yet_has_its_parents_disk() {
        let parent = tempfile::tempdir().unwrap();
        let statuses = [0, u64::MAX].map(|needed| disk("disk", &parent.path().join("a/b"), needed, "").status);
        assert_eq!(statuses, [Status::Ok, Status::Low]);
    }
}
