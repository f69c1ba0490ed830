//! Makes a node image from an agent, the cached base, Kubernetes and the user's extras.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use super::agent::{self, Agent};
use super::base::Base;
pub use super::extras::Extras;
use cairn_model::{Components, Digest, Invalid};
use cairn_os::{files, power, program};

use super::oci::{self, Image};
use super::overlay::Overlay;
use super::platform::{CONVERTED_FILES, Kernel, Target};
use super::sbom::Sbom;
use super::{checks, kubernetes, recipe};
use crate::pins::{self, Fetcher, Pin};
use crate::tools::Tools;
use crate::{cache, readiness};

pub const DISK_FILE: &str = "cairn.raw";
pub const UKI_FILE: &str = "cairn.efi";
const SBOM_FILE: &str = "cairn.cdx.json";
/// Says what the disk and the UKI were made from.
pub const STAMP_FILE: &str = "cairn.stamp";

/// The tools root's package with the boot loader and the UKI's stub.
const BOOT_PACKAGE: &str = "systemd-boot-efi";
const SVSM_DRIVER: &str = "tpm_svsm";

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Without it, the one beside this program, or one that is compiled for it.
    pub agent: Option<PathBuf>,
    pub output: PathBuf,
    pub platform: Target,
    /// The platform has a default.
    pub kernel: Option<Kernel>,
    /// Fail unless every input is as `image.lock` pins it.
    pub locked: bool,
    pub kubernetes: Option<PathBuf>,
    pub extras: Extras,
}

#[derive(Debug, Serialize)]
pub struct Built {
    pub disk: PathBuf,
    pub uki: PathBuf,
    pub sbom: PathBuf,
    /// What the platform takes: the disk, or a cloud's form of it.
    pub import: PathBuf,
    /// What keeps the image from working on its platform.
    pub warning: Option<String>,
    /// False if the files were already up to date.
    pub rebuilt: bool,
    /// Whether anyone with this commit and these extras gets the same bytes.
    pub locked: bool,
    /// The inputs that differ from `image.lock`.
    pub departures: Vec<String>,
}

/// All that a build may replace or delete in its folder.
pub fn output_files() -> impl Iterator<Item = &'static str> {
    [DISK_FILE, UKI_FILE, SBOM_FILE, STAMP_FILE].into_iter().chain(CONVERTED_FILES)
}

pub fn build(options: &Options, progress: &dyn Fn(&str)) -> Result<Built> {
    let (platform, kernel) = (options.platform, options.platform.kernel(options.kernel)?);
    let found = Agent::find(options.agent.as_deref(), options.locked)?;
    let extras = options.extras.load()?;
    let own_kubernetes = options.kubernetes.as_deref().map(kubernetes::Own::read).transpose()?;
    readiness::require_for_images(found.is_none(), progress)?;
    let output = std::path::absolute(&options.output)?;
    fs::create_dir_all(&output).map_err(|error| {
        Invalid(format!("cannot make the output folder {}: {error}; name another with --output", output.display()))
    })?;

    let fetcher = Fetcher { locked: options.locked, progress };
    let agent = found.map_or_else(|| Agent::compile(fetcher), Ok)?;
    let mut departures = agent::departures(&agent.inputs);
    let tools = Tools::fetch(fetcher)?;
    let tool_pins = Pin::of_folder(&tools.path(""))?;
    let base = Base::ensure(&tools, fetcher, kernel)?;
    let (mut overlay, mut sbom) = (Overlay::on(base.root()), Sbom::default());
    base.held()?.into_iter().for_each(|pin| sbom.package("root", pin));
    tool_pins.iter().filter(|pin| pin.name == BOOT_PACKAGE).for_each(|pin| sbom.package("boot", pin));
    sbom.agent(Digest::of(&agent.bytes), &agent.inputs);
    overlay.put("usr/bin/cairnd", agent.bytes, recipe::EXECUTABLE);
    for name in [power::POWER_OFF, power::REBOOT] {
        overlay.symlink(&format!("usr/sbin/{name}"), "../bin/cairnd");
    }
    overlay.put("usr/share/cairn/images.tar", container_images(&base.folder)?, files::PUBLIC);
    let programs = kubernetes::add(own_kubernetes, &mut overlay, fetcher)?;
    sbom.kubernetes(&programs.components, &programs.packages);
    overlay.put("usr/lib/os-release", os_release(&base, programs.components.clone())?, files::PUBLIC);
    extras.add(&base.root(), &mut overlay, &mut sbom)?;
    programs.check_libraries(&overlay)?;
    departures.extend(pins::departures(tool_pins.iter().chain(&base.pins).chain(&programs.packages)));

    let made_of = Digest::of(format!("{} {} {platform:?}", overlay.fingerprint(), recipe::DISK.fingerprint()));
    let stamp = || stamp(&output, platform, made_of);
    let _lock = cache::lock(&cache::dir().join("assemble.lock")).context("cannot lock the cache")?;
    let rebuilt = stamp().is_none_or(|now| fs::read(output.join(STAMP_FILE)).ok() != Some(now.into()));
    if rebuilt {
        progress("Assembling the image");
        assemble(&tools, &base, &overlay, platform, &output).context("cannot assemble the image")?;
        files::write(&output.join(STAMP_FILE), stamp().unwrap_or_default(), files::PUBLIC)?;
    }
    let [disk, uki, sbom_file, import] =
        [DISK_FILE, UKI_FILE, SBOM_FILE, platform.file()].map(|name| output.join(name));
    files::write(&sbom_file, sbom.to_json(Digest::of(fs::read(&uki)?), &departures), files::PUBLIC)?;
    let warning = missing_driver(options, &base)?;
    Ok(Built { disk, uki, sbom: sbom_file, import, warning, rebuilt, locked: departures.is_empty(), departures })
}

fn missing_driver(options: &Options, base: &Base) -> Result<Option<String>> {
    let added = options.extras.modules.iter().any(|module| module.contains(SVSM_DRIVER));
    let missing = options.platform == Target::Snp && !added && !base.has_module(SVSM_DRIVER)?;
    Ok(missing.then(|| {
        format!(
            "Debian's kernel has no driver for an SVSM's TPM, so a node will find no TPM; \
             build {SVSM_DRIVER}.ko as docs/platforms.md says, and add it with --module"
        )
    }))
}

/// Debian's, with the versions and digests of Kubernetes and etcd.
fn os_release(base: &Base, components: Components) -> Result<String> {
    // systemd-boot sorts UKIs by these before their names. The same in every image, they leave the choice to the names.
    const SORT_KEYS: &str = "IMAGE_ID=cairn\nIMAGE_VERSION=any\n";
    Ok(fs::read_to_string(base.root().join("usr/lib/os-release"))? + SORT_KEYS + &stated_components(base, components)?)
}

pub(super) fn stated_components(base: &Base, mut components: Components) -> Result<String> {
    components.components.insert("etcd".into(), Digest::of(fs::read(base.root().join("usr/bin/etcd"))?));
    Ok(format!("{}CAIRN_ETCD_VERSION={}\n", components.to_os_release(), base.etcd_version()?))
}

/// The only container images that a node has by itself.
pub(super) fn container_images(base: &Path) -> Result<Vec<u8>> {
    let [pause, empty] = oci::SYSTEM_IMAGES;
    let catatonit = fs::read(base.join("catatonit"))?;
    let pause = Image::new(pause, &["/pause", "-P"]).file("pause", catatonit, recipe::EXECUTABLE);
    // System pods mount the node's /usr here, which keeps their programs under dm-verity.
    let mut empty = Image::new(empty, &[]).env("PATH=/usr/sbin:/usr/bin");
    empty = empty.folder("usr", 0o755).folder("tmp", 0o1777);
    for name in ["bin", "sbin", "lib", "lib64"] {
        empty = empty.symlink(name, &format!("usr/{name}"));
    }
    for path in ["etc/passwd", "etc/group", "etc/nsswitch.conf", "etc/protocols"] {
        empty = empty.file(path, fs::read(base.join("root").join(path))?, files::PUBLIC);
    }
    oci::archive(&[pause, empty])
}

/// Covers the outputs' sizes and times too, so that a file that was changed by hand is made again.
fn stamp(output: &Path, platform: Target, inputs: Digest) -> Option<String> {
    let state = |name| fs::metadata(output.join(name)).and_then(|file| Ok((file.len(), file.modified()?))).ok();
    let states = [state(DISK_FILE)?, state(UKI_FILE)?, state(platform.file())?];
    Some(format!("{}\n", Digest::of(format!("{inputs} {states:?}"))))
}

fn assemble(tools: &Tools, base: &Base, overlay: &Overlay, platform: Target, output: &Path) -> Result<()> {
    let (work, partial) = (cache::dir().join("assemble"), output.join(".partial"));
    cache::make_empty(&work)?;
    cache::make_empty(&partial)?;
    recipe::DISK.write_to(&work)?;
    overlay.write_to(&work.join("added"))?;
    checks::no_way_in(&base.root()).and_then(|()| checks::no_way_in(&work.join("added")))?;
    let mut script = tools.command(work.join("assemble"), &[&cache::dir(), &partial]);
    program::output(script.args([&base.folder, &work, &partial]).arg(platform.disk_size()))?;
    platform.convert(tools, &partial)?;
    for name in [UKI_FILE, DISK_FILE].into_iter().chain(CONVERTED_FILES) {
        if partial.join(name).exists() {
            fs::rename(partial.join(name), output.join(name))?;
        } else if output.join(name).exists() {
            // It holds an earlier image.
            fs::remove_file(output.join(name))?;
        }
    }
    fs::remove_dir(partial)?;
    Ok(fs::remove_dir_all(work)?)
}
