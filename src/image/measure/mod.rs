//! Predicts, from an image's file alone, what booting it leaves in the TPM or in a TDX guest's RTMRs.

mod esp;
pub(crate) mod pe;
mod uki;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_model::{Components, Digest, Digest384, ImageMeasurements, Invalid, Sha384Measurements, TdxMeasurements};
use cairn_os::files;
use cairn_slots::table::Table;
use pe::Program;
use serde::Serialize;
use sha2::digest::{Output, Update};
use sha2::{Sha256, Sha384};
use uki::Uki;

use crate::build::DISK_FILE;

/// A loader or UKI is held in memory. Ours are a tenth of this.
pub(crate) const MAX_PROGRAM_BYTES: usize = 512 << 20;
/// What firmware measures when it turns to its first boot option.
const BEFORE_LOADER: [&[u8]; 2] = [b"Calling EFI Application from Boot Option", &[0; 4]];
const AFTER_KERNEL: [&str; 2] = ["Exit Boot Services Invocation", "Exit Boot Services Returned with Success"];
/// Earlier loaders and stubs measure into a TPM alone.
const FIRST_TDX_SYSTEMD: u32 = 256;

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
    pub etcd_version: Option<String>,
}

/// RTMRs 1 and 2 of a TDX guest, as EDK II leaves them if it boots the unchanged disk at the first try.
/// Verifiers replay the log instead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Rtmrs {
    pub rtmr1: Digest384,
    pub rtmr2: Digest384,
    /// Where there is a TPM too, which then takes the kernel's events.
    pub rtmr2_with_tpm: Digest384,
}

impl Rtmrs {
    fn of(image: &TdxMeasurements, table_event: &[u8]) -> Self {
        let firmware = BEFORE_LOADER.into_iter().chain([table_event]).map(Digest384::of);
        let programs = image.loader.into_iter().chain([image.uki, image.kernel]);
        Self {
            rtmr1: Digest384::replay(firmware.chain(programs).chain(AFTER_KERNEL.map(Digest384::of))),
            rtmr2: Digest384::replay(image.sections.iter().chain(&image.kernel_input).copied()),
            rtmr2_with_tpm: Digest384::replay(image.sections.iter().copied()),
        }
    }
}

/// The hash of a PCR bank.
pub(crate) trait Hash: sha2::Digest + Update {}
impl<H: sha2::Digest + Update> Hash for H {}

/// What one bank takes from a boot, in digests of the type `D`.
struct Bank<D> {
    loader: Option<D>,
    uki: D,
    kernel: D,
    /// The events of PCR 4.
    programs: Vec<D>,
    /// Those of PCR 9.
    kernel_input: Vec<D>,
    /// Those of PCR 11.
    sections: Vec<D>,
}

impl<D: Copy> Bank<D> {
    fn of<H: Hash>(loader: Option<&Program>, image: &Uki, digest: fn(Output<H>) -> D) -> Result<Self> {
        let loader = loader.map(Program::authenticode::<H>).transpose()?.map(digest);
        let uki = digest(image.program.authenticode::<H>()?);
        let kernel = digest(image.kernel()?.authenticode::<H>()?);
        let firmware = BEFORE_LOADER.map(H::digest).map(digest);
        let programs = firmware.into_iter().chain(loader).chain([uki, kernel]).collect();
        let kernel_input = image.kernel_events::<H>()?.into_iter().map(digest).collect();
        let sections = image.stub_events::<H>()?.into_iter().map(digest).collect();
        Ok(Self { loader, uki, kernel, programs, kernel_input, sections })
    }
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
    let predicted = if files::starts_with(path, b"MZ")? {
        predict(None, &files::read(path, MAX_PROGRAM_BYTES)?, None)
    } else {
        predict_disk(File::open(path)?)
    };
    Ok(predicted.map_err(|error| Invalid(format!("{error:#}")))?)
}

fn predict_disk(mut disk: File) -> Result<MeasuredImage> {
    let table = Table::read(&mut disk)?;
    let table_event = table.event(&disk)?;
    let (loader, uki) = esp::boot_files(&disk, &table)?;
    predict(loader.as_deref(), &uki, Some(&table_event))
}

fn predict(loader: Option<&[u8]>, uki: &[u8], table_event: Option<&[u8]>) -> Result<MeasuredImage> {
    let loader = loader.map(|bytes| Program::parse("the boot loader", bytes)).transpose()?;
    // Others, such as shim and GRUB, load and measure more than the UKI.
    let foreign = "the disk's boot loader is not systemd-boot; measure and boot its UKI alone";
    let loader_version = loader.as_ref().map(|it| it.systemd_version("systemd-boot")?.context(foreign)).transpose()?;
    let uki = Uki::parse(uki)?;
    let narrow = Bank::of::<Sha256>(loader.as_ref(), &uki, |output| Digest(output.into()))?;
    let wide = Bank::of::<Sha384>(loader.as_ref(), &uki, |output| Digest384(output.into()))?;

    let replay = |events: Vec<Digest>| events.into_iter().fold(Digest::ZERO, |pcr, event| pcr.extended(event));
    let [pcr4, pcr9, pcr11] =
        [&wide.programs, &wide.kernel_input, &wide.sections].map(|it| Digest384::replay(it.clone()));
    let measures_rtmrs = loader_version.into_iter().chain([uki.stub.version]).all(|it| it >= FIRST_TDX_SYSTEMD);
    let tdx = (measures_rtmrs && uki.kernel_extends_rtmrs()?).then_some(TdxMeasurements {
        loader: wide.loader,
        uki: wide.uki,
        kernel: wide.kernel,
        sections: wide.sections,
        kernel_input: wide.kernel_input,
    });
    Ok(MeasuredImage {
        rtmrs: tdx.as_ref().zip(table_event).map(|(tdx, table_event)| Rtmrs::of(tdx, table_event)),
        measurements: ImageMeasurements {
            loader: narrow.loader,
            uki: narrow.uki,
            kernel: narrow.kernel,
            cmdline: uki.cmdline()?.unwrap_or_default(),
            pcr9: replay(narrow.kernel_input),
            pcr11: replay(narrow.sections),
            sha384: Some(Sha384Measurements { loader: wide.loader, uki: wide.uki, kernel: wide.kernel, pcr9, pcr11 }),
            tdx,
        },
        pcr4: replay(narrow.programs),
        sha384: [(4, pcr4), (9, pcr9), (11, pcr11)].map(|(index, value)| (index, value.0.to_vec())).into(),
        stub: uki.stub.version,
        kubernetes: uki.kubernetes()?,
        etcd_version: uki.etcd_version()?,
    })
}
