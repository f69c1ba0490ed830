//! Makes a node image from an agent, the cached base, Kubernetes and the user's extras.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_model::{Digest, Invalid};
use cairn_os::{files, power, program};
use clap::Args;
use serde::Serialize;

use crate::agent::{self, Agent};
use crate::base::{self, Base};
use crate::extras::Extras;
use crate::overlay::Overlay;
use crate::pins::{self, Fetcher, Pin};
use crate::platform::{CONVERTED_FILES, Kernel, Target};
use crate::programs::{Choice, Programs};
use crate::sbom::Sbom;
use crate::tools::Tools;
use crate::{cache, checks, readiness, recipe};

pub const DISK_FILE: &str = "cairn.raw";
pub const UKI_FILE: &str = "cairn.efi";
const SBOM_FILE: &str = "cairn.cdx.json";
/// Says what the disk and the UKI were made from.
pub const STAMP_FILE: &str = "cairn.stamp";

/// The tools root's package with the boot loader and the UKI's stub.
const BOOT_PACKAGE: &str = "systemd-boot-efi";
const SVSM_DRIVER: &str = "tpm_svsm";
const NO_SVSM_DRIVER: &str = "Debian's kernel has no driver for an SVSM's TPM, so a node will find no TPM; \
                              build tpm_svsm.ko as docs/platforms.md says, and add it with --module";
/// systemd-boot sorts UKIs by these before their names. The same in every image, they leave the choice to the names.
const SORT_KEYS: &str = "IMAGE_ID=cairn\nIMAGE_VERSION=any\n";

#[derive(Args)]
pub struct Options {
    /// The static cairnd to put in it [default: the one beside this program, or else compile one]
    #[arg(long, value_name = "FILE")]
    pub agent: Option<PathBuf>,
    /// Where the image will run
    #[arg(long, value_enum, default_value_t)]
    pub platform: Target,
    /// The kernel; TDX on GCP needs backports [default: backports for snp and tdx, else stable]
    #[arg(long, value_enum)]
    pub kernel: Option<Kernel>,
    /// The folder for the image's files
    #[arg(long, value_name = "DIR", default_value = "build/image", value_parser = files::output_folder)]
    pub output: PathBuf,
    /// Fail unless every input is the one that image.lock pins
    #[arg(long)]
    pub locked: bool,
    /// Add the files of a folder that is laid out like the root. May be repeated
    #[arg(long, value_name = "DIR")]
    pub files: Vec<PathBuf>,
    /// Load a kernel module at boot: one of the kernel's, or your own .ko file. May be repeated
    #[arg(long, value_name = "NAME|FILE")]
    pub module: Vec<String>,
    /// Add an OCI archive, which nodes import at boot. May be repeated
    #[arg(long, value_name = "FILE")]
    pub oci: Vec<PathBuf>,
    #[command(flatten)]
    pub programs: Choice,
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
    let extras = Extras::read(&options.files, &options.module, &options.oci)?;
    let mut programs = Programs::choose(&options.programs)?;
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
    overlay.put("usr/share/cairn/images.tar", base.container_images()?, files::PUBLIC);
    let stated = programs.add_to(&mut overlay, &mut sbom, fetcher)?;
    let debian = fs::read_to_string(base.root().join("usr/lib/os-release"))?;
    let os_release = debian + SORT_KEYS + &stated.to_os_release();
    overlay.put("usr/lib/os-release", os_release, files::PUBLIC);
    extras.add(&base.root(), &mut overlay, &mut sbom)?;
    programs.check_libraries(&overlay)?;
    departures.extend(pins::departures(tool_pins.iter().chain(&base.pins).chain(&programs.compiler)));

    let made_of = Digest::of(format!("{} {:?} {platform:?}", overlay.fingerprint(), recipe::DISK));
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
    let warning = lacks_svsm_driver(options, &base)?.then(|| NO_SVSM_DRIVER.into());
    Ok(Built { disk, uki, sbom: sbom_file, import, warning, rebuilt, locked: departures.is_empty(), departures })
}

fn lacks_svsm_driver(options: &Options, base: &Base) -> Result<bool> {
    let added = options.module.iter().any(|module| module.contains(SVSM_DRIVER));
    let in_kernel = || base::kernel_modules(&base.root()).map(|(_, paths)| paths.contains(&format!("/{SVSM_DRIVER}.")));
    Ok(options.platform == Target::Snp && !added && !in_kernel()?)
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
    recipe::write(recipe::DISK, &work)?;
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
