//! Loads kernel modules.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use cairn_model::Cloud;
use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};

use super::entries;

/// The build numbers these files so that each follows those it needs.
const INITRAMFS_FOLDER: &str = "/modules";
/// Likewise, but a failure here only means that the machine is of another kind.
const PLATFORM_FOLDER: &str = "/platform-modules";
const ROOT_MODULES: &str = include_str!("../../../initramfs/root-modules");
const PLATFORM_MODULES: &str = include_str!("../../../initramfs/platform-root-modules");
/// These load ahead of the platforms' modules, and not beside them. The links then have the same order at each boot,
/// and `sev-guest`, which picks its AES once, never gets the one that leaks through the cache.
const AHEAD_OF_PLATFORMS: [&str; 2] = ["virtio_net", "aesni-intel"];
/// Those of the root's modules that load while the agent starts. Only a member needs them, and the kernel asks for
/// each by itself if it is needed sooner. That rules out drivers and ciphers.
const UNHURRIED: [&str; 10] = [
    "dm-crypt",
    "dm-integrity",
    "overlay",
    "veth",
    "wireguard",
    "nf_conntrack_netlink",
    "nft_compat",
    "nft_nat",
    "xt_comment",
    "xt_conntrack",
];
/// What `cairn image build --module` adds, a name on each line.
const EXTRA_MODULES: &str = "/usr/share/cairn/modules";

/// The other disks' drivers, which load while the boot goes on.
pub struct DiskDrivers(JoinHandle<Result<()>>);

impl DiskDrivers {
    pub fn are_loading(&self) -> bool {
        !self.0.is_finished()
    }

    pub fn wait(self) -> Result<()> {
        self.0.join().map_err(|_| anyhow!("the loading of the disks' drivers ended abruptly"))?
    }
}

pub fn load_from_initramfs() -> Result<DiskDrivers> {
    load(take_folder(INITRAMFS_FOLDER)?, &[Errno::ENODEV])?;
    let drivers = take_folder(PLATFORM_FOLDER)?;
    // ENOENT: it needs the symbols of a module that found no hardware. EEXIST and EBUSY: modprobe got there first.
    let harmless = [Errno::ENODEV, Errno::ENOENT, Errno::EEXIST, Errno::EBUSY];
    let loading = thread::Builder::new().spawn(move || load(drivers, &harmless));
    loading.map(DiskDrivers).context("cannot start loading the disks' drivers")
}

/// Opens the files in order, so that they can be read after the switch to the root.
fn take_folder(folder: &str) -> Result<Vec<(PathBuf, File)>> {
    let entries = fs::read_dir(folder).context("cannot list the modules of the initramfs")?;
    let mut paths: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
    paths.sort();
    let files = paths.into_iter().map(|path| File::open(&path).map(|file| (path, file))).collect::<Result<_, _>>()?;
    // The initramfs cannot be unmounted. Only this gives its memory back.
    fs::remove_dir_all(folder)?;
    Ok(files)
}

fn load(modules: Vec<(PathBuf, File)>, harmless: &[Errno]) -> Result<()> {
    modules.into_iter().try_for_each(|(path, file)| match finit_module(file, c"", ModuleInitFlags::empty()) {
        Err(error) if harmless.contains(&error) => Ok(()),
        other => other.with_context(|| format!("cannot load {}", path.display())),
    })
}

pub fn load_from_root() -> Result<()> {
    let others = entries(ROOT_MODULES).filter(|name| !AHEAD_OF_PLATFORMS.contains(name));
    let (later, first): (Vec<&str>, Vec<&str>) = others.partition(|name| UNHURRIED.contains(name));
    let cloud = cairn_cloud::recognise(Path::new("/"))?;
    // The statuses are ignored: some drivers fail without their hardware, and the build has checked the names.
    let platform = modprobe().arg("--quiet").args(AHEAD_OF_PLATFORMS).args(drivers_of(cloud)).spawn();
    modprobe().arg("--quiet").args(first).status().context("cannot run modprobe")?;
    platform.and_then(|mut beside| beside.wait()).context("cannot run modprobe")?;
    if let Ok(extras) = fs::read_to_string(EXTRA_MODULES) {
        // Not quietly: the owner asked for these, so the console says why one did not load.
        modprobe().args(extras.lines()).status().context("cannot run modprobe")?;
    }
    // It is reaped like any orphan.
    modprobe().arg("--quiet").args(later).spawn().map(drop).context("cannot run modprobe")
}

fn drivers_of(cloud: Option<Cloud>) -> impl Iterator<Item = &'static str> {
    entries(PLATFORM_MODULES).filter_map(move |line| match line.split_once(' ') {
        Some((name, only_on)) => (serde_json::json!(cloud) == only_on).then_some(name),
        None => Some(line),
    })
}

fn modprobe() -> Command {
    let mut command = Command::new("/usr/sbin/modprobe");
    command.arg("--all").stdin(Stdio::null());
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clouds_network_card_has_a_driver_only_there() {
        let everywhere: Vec<_> = drivers_of(None).collect();
        let added = |cloud| drivers_of(Some(cloud)).filter(|name| !everywhere.contains(name)).collect::<Vec<_>>();
        assert_eq!([Cloud::Aws, Cloud::Gcp, Cloud::Azure].map(added), [vec!["ena"], vec!["gve", "idpf"], vec!["mana"]]);
    }
}
