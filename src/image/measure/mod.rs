//! Predicts, from an image's file alone, what booting it leaves in the TPM or in a TDX guest's RTMRs.

mod esp;
mod pe;
mod stub;
mod tdx;
mod uki;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_model::{Components, Digest, Digest384, ImageMeasurements, Invalid, Sha384Measurements};
use cairn_os::files;
use cairn_slots::table::Table;
pub(crate) use pe::MAX_SECTIONS;
use pe::Program;
use sha2::digest::{Output, Update};
use sha2::{Sha256, Sha384};
pub use tdx::Rtmrs;
use uki::Uki;

use crate::build::DISK_FILE;

/// A loader or UKI is held in memory. Ours are a tenth of this.
pub(crate) const MAX_PROGRAM_BYTES: usize = 512 << 20;
/// What firmware measures when it turns to its first boot option.
const BEFORE_LOADER: [&[u8]; 2] = [b"Calling EFI Application from Boot Option", &[0; 4]];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MeasuredImage {
    pub measurements: ImageMeasurements,
    /// As firmware leaves it that boots this disk at the first try. Verifiers replay the log instead.
    pub pcr4: Digest,
    /// PCRs 4, 9 and 11 in the SHA-384 bank.
    pub sha384: BTreeMap<u8, Vec<u8>>,
    /// Absent for a bare UKI, and where the measurements have none for TDX.
    pub rtmrs: Option<Rtmrs>,
    /// The major version of its systemd-stub.
    pub stub: u32,
    /// Absent from an image that names no Kubernetes version.
    pub kubernetes: Option<Components>,
}

/// The hash of a PCR bank.
trait Hash: sha2::Digest + Update {}
impl<H: sha2::Digest + Update> Hash for H {}

/// What one bank takes from a boot.
struct Prediction<H: Hash> {
    loader: Option<Output<H>>,
    uki: Output<H>,
    kernel: Output<H>,
    pcr4: Output<H>,
    /// The events of PCR 9.
    kernel_input: Vec<Output<H>>,
    /// Those of PCR 11.
    sections: Vec<Output<H>>,
}

/// Measures a disk image, a bare UKI, or a folder that holds `cairn.raw`.
pub fn measure(path: &Path) -> Result<MeasuredImage> {
    let path = image_file(path)?;
    measure_file(&path).with_context(|| format!("cannot measure {}", path.display()))
}

/// The file that a user means by `path`: itself, or the disk image in it.
pub fn image_file(path: &Path) -> Result<PathBuf, Invalid> {
    let file = if path.is_dir() { path.join(DISK_FILE) } else { path.to_owned() };
    if !file.is_file() {
        return Err(Invalid(format!("there is no image file {}; make one with `cairn image build`", file.display())));
    }
    Ok(file)
}

fn measure_file(path: &Path) -> Result<MeasuredImage> {
    if files::starts_with(path, b"MZ")? {
        return Ok(predict(None, &files::read(path, MAX_PROGRAM_BYTES)?, None)?);
    }
    let mut file = File::open(path)?;
    let table = Table::read(&mut file)?;
    let table_event = table.event(&file)?;
    let boot = esp::boot_files(&file, &table)?;
    Ok(predict(boot.loader.as_deref(), &boot.uki, Some(&table_event))?)
}

fn predict(loader: Option<&[u8]>, uki: &[u8], table_event: Option<&[u8]>) -> Result<MeasuredImage, Invalid> {
    let (loader, uki) = (loader.map(parse_loader).transpose()?, Uki::parse(uki)?);
    let sha256 = Prediction::<Sha256>::of(loader.as_ref(), &uki)?;
    let sha384 = Prediction::<Sha384>::of(loader.as_ref(), &uki)?;
    let digest = |output: Output<Sha256>| Digest(output.into());
    let tdx = tdx::can_attest(loader.as_ref(), &uki)?.then(|| tdx::measurements(&sha384));
    let wide = [(4, sha384.pcr4), (9, replay::<Sha384>(sha384.kernel_input)), (11, replay::<Sha384>(sha384.sections))];
    let digest384 = |output: Output<Sha384>| Digest384(output.into());
    Ok(MeasuredImage {
        rtmrs: tdx.as_ref().zip(table_event).map(|(tdx, table_event)| Rtmrs::of(tdx, table_event)),
        measurements: ImageMeasurements {
            loader: sha256.loader.map(digest),
            uki: digest(sha256.uki),
            kernel: digest(sha256.kernel),
            cmdline: uki.cmdline()?.unwrap_or_default(),
            pcr9: digest(replay::<Sha256>(sha256.kernel_input)),
            pcr11: digest(replay::<Sha256>(sha256.sections)),
            sha384: Some(Sha384Measurements {
                loader: sha384.loader.map(digest384),
                uki: digest384(sha384.uki),
                kernel: digest384(sha384.kernel),
                pcr9: digest384(wide[1].1),
                pcr11: digest384(wide[2].1),
            }),
            tdx,
        },
        pcr4: digest(sha256.pcr4),
        sha384: wide.map(|(index, value)| (index, value.to_vec())).into(),
        stub: uki.stub.version,
        kubernetes: uki.kubernetes()?,
    })
}

/// Others, such as shim and GRUB, load and measure more than the UKI.
fn parse_loader(bytes: &[u8]) -> Result<Program<'_>, Invalid> {
    let loader = Program::parse("the boot loader", bytes)?;
    if loader.systemd_version("systemd-boot")?.is_none() {
        return Err(Invalid("the disk's boot loader is not systemd-boot; measure and boot its UKI alone".into()));
    }
    Ok(loader)
}

impl<H: Hash> Prediction<H> {
    fn of(loader: Option<&Program>, image: &Uki) -> Result<Self, Invalid> {
        let loader = loader.map(Program::authenticode::<H>).transpose()?;
        let (uki, kernel) = (image.program.authenticode::<H>()?, image.kernel()?.authenticode::<H>()?);
        let firmware = BEFORE_LOADER.map(H::digest);
        let pcr4 = replay::<H>(firmware.into_iter().chain(loader.clone()).chain([uki.clone(), kernel.clone()]));
        Ok(Self {
            loader,
            uki,
            kernel,
            pcr4,
            kernel_input: image.kernel_events::<H>()?,
            sections: image.stub_events::<H>()?,
        })
    }
}

fn replay<H: Hash>(events: impl IntoIterator<Item = Output<H>>) -> Output<H> {
    let extend = |pcr, event| H::new().chain_update(pcr).chain_update(event).finalize();
    events.into_iter().fold(Output::<H>::default(), extend)
}
