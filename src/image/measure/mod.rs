//! Predicts, from an image's file alone, what booting it leaves in the TPM.

mod esp;
mod pe;
mod uki;

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::host::files;
use crate::model::{Components, Digest, ImageMeasurements, Invalid};
use pe::Program;

/// The disk image in a folder that `cairn image build` wrote.
const DISK_IN_FOLDER: &str = "cairn.raw";
/// A loader or UKI is held in memory. Ours are a tenth of this.
const MAX_PROGRAM_BYTES: usize = 512 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MeasuredImage {
    pub measurements: ImageMeasurements,
    /// As firmware leaves it that boots this disk at the first try. Verifiers replay the log instead.
    pub pcr4: Digest,
    /// Absent from an image that names no Kubernetes version.
    pub kubernetes: Option<Components>,
}

/// Measures a disk image, a bare UKI, or a folder that holds `cairn.raw`.
pub fn measure(path: &Path) -> Result<MeasuredImage> {
    let path = image_file(path)?;
    measure_file(&path).with_context(|| format!("cannot measure {}", path.display()))
}

/// The file that a user means by `path`: itself, or the disk image in it.
pub fn image_file(path: &Path) -> Result<PathBuf, Invalid> {
    let file = if path.is_dir() { path.join(DISK_IN_FOLDER) } else { path.to_owned() };
    if !file.is_file() {
        return Err(Invalid(format!("there is no image file {}; make one with `cairn image build`", file.display())));
    }
    Ok(file)
}

fn measure_file(path: &Path) -> Result<MeasuredImage> {
    let mut file = File::open(path)?;
    let mut magic = Vec::new();
    file.by_ref().take(2).read_to_end(&mut magic)?;
    if magic == b"MZ" {
        return Ok(predict(None, &files::read(path, MAX_PROGRAM_BYTES)?)?);
    }
    let boot = esp::boot_files(file)?;
    Ok(predict(boot.loader.as_deref(), &boot.uki)?)
}

fn predict(loader: Option<&[u8]>, uki: &[u8]) -> Result<MeasuredImage, Invalid> {
    let loader = loader.map(|bytes| Program::parse("the boot loader", bytes)?.authenticode()).transpose()?;
    let uki = uki::Uki::parse(uki)?;
    let measurements = ImageMeasurements { loader, ..uki.measurements()? };
    Ok(MeasuredImage { pcr4: pcr4(&measurements), measurements, kubernetes: uki.kubernetes()? })
}

fn pcr4(image: &ImageMeasurements) -> Digest {
    let firmware = [Digest::of("Calling EFI Application from Boot Option"), Digest::of([0; 4])];
    replay(firmware.into_iter().chain(image.loader).chain([image.uki, image.kernel]))
}

fn replay(events: impl IntoIterator<Item = Digest>) -> Digest {
    events.into_iter().fold(Digest::ZERO, Digest::extended)
}
