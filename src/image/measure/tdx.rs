//! What a boot leaves in RTMRs 1 and 2 of a TDX guest.

use cairn_model::{Digest384, Invalid, TdxMeasurements};
use serde::Serialize;
use sha2::Sha384;
use sha2::digest::Output;

use super::pe::Program;
use super::uki::Uki;
use super::{BEFORE_LOADER, Prediction};

/// Earlier loaders and stubs measure into a TPM alone.
const FIRST_SYSTEMD: u32 = 256;
const AFTER_KERNEL: [&str; 2] = ["Exit Boot Services Invocation", "Exit Boot Services Returned with Success"];

/// As EDK II leaves them if it boots the unchanged disk at the first try. Verifiers replay the log instead.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Rtmrs {
    pub rtmr1: Digest384,
    pub rtmr2: Digest384,
    /// Where there is a TPM too, which then takes the kernel's events.
    pub rtmr2_with_tpm: Digest384,
}

pub(super) fn can_attest(loader: Option<&Program>, uki: &Uki) -> Result<bool, Invalid> {
    let loader = loader.map(|loader| loader.systemd_version("systemd-boot")).transpose()?.flatten();
    let measures = loader.into_iter().chain([uki.stub.version]).all(|version| version >= FIRST_SYSTEMD);
    Ok(measures && uki.kernel_extends_rtmrs()?)
}

pub(super) fn measurements(bank: &Prediction<Sha384>) -> TdxMeasurements {
    let digest = |output: &Output<Sha384>| Digest384((*output).into());
    TdxMeasurements {
        loader: bank.loader.as_ref().map(digest),
        uki: digest(&bank.uki),
        kernel: digest(&bank.kernel),
        sections: bank.sections.iter().map(digest).collect(),
        kernel_input: bank.kernel_input.iter().map(digest).collect(),
    }
}

impl Rtmrs {
    pub(super) fn of(image: &TdxMeasurements, table_event: &[u8]) -> Self {
        let firmware = BEFORE_LOADER.into_iter().chain([table_event]).map(Digest384::of);
        let programs = image.loader.into_iter().chain([image.uki, image.kernel]);
        Self {
            rtmr1: Digest384::replay(firmware.chain(programs).chain(AFTER_KERNEL.map(Digest384::of))),
            rtmr2: Digest384::replay(image.sections.iter().chain(&image.kernel_input).copied()),
            rtmr2_with_tpm: Digest384::replay(image.sections.iter().copied()),
        }
    }
}
