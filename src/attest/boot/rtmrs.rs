//! Decides from a TDX guest's RTMRs which accepted image booted, and that nothing else did.
//!
//! RTMR 1 takes what a TPM has in PCRs 2 to 6, and RTMR 2 what it has in PCRs 8 to 15.

use cairn_model::{Digest384, TdxMeasurements, text};

use super::{BOOT_ACTIONS, CONSTANTS, MAX_SHOWN, Register, advice};
use crate::RefusalCode::{ModifiedBoot, WrongImage};
use crate::{AcceptedImage, EventLog, Policy, Refusal, refuse};

const EXIT_ACTIONS: [&[u8]; 3] = [
    b"Exit Boot Services Invocation",
    b"Exit Boot Services Returned with Failure",
    b"Exit Boot Services Returned with Success",
];
const GPT_SIGNATURE: &[u8] = b"EFI PART";

/// Judges RTMRs 0 to 2. `claimed_cmdline` only improves the words of a refusal.
pub fn judge_rtmrs<'a>(
    policy: &'a Policy,
    rtmrs: &[[u8; 48]; 4],
    ccel: &EventLog,
    claimed_cmdline: &str,
) -> Result<&'a AcceptedImage, Refusal> {
    ccel.rtmrs()?;
    // A CCEL numbers RTMR n as n + 1.
    let rtmr = |n: usize| Register::sha384(format!("RTMR {n}"), Digest384(rtmrs[n]), ccel, n as u32 + 1);
    let [_settings, programs, input] = [rtmr(0)?, rtmr(1)?, rtmr(2)?];
    policy.firmware.check_rtmr0(Digest384(rtmrs[0]))?;

    let ran = programs.programs();
    let images = || policy.images.iter().filter_map(|image| Some((image, image.measurements.tdx.as_ref()?)));
    let mut closest = None;
    for (image, tdx) in images().filter(|(_, tdx)| ran.contains(&tdx.uki)) {
        let checked = programs
            .check_binaries(&ran, tdx.loader, [tdx.uki, tdx.kernel], &policy.firmware.rtmr1, &advice("rtmr1"))
            .and_then(|()| programs.check_one_attempt(tdx))
            .and_then(|()| input.check_input(tdx, &image.measurements.cmdline, claimed_cmdline));
        match checked {
            Ok(()) => return Ok(image),
            Err(refusal) => closest = Some(refusal.reworded(|cause| format!("{cause} (image {:?})", image.name))),
        }
    }
    let accepted: Vec<Digest384> = images().map(|(_, tdx)| tdx.uki).collect();
    if accepted.is_empty() {
        refuse!(
            WrongImage,
            "no image in the policy has measurements for TDX; build one with `cairn image build --kernel backports`, \
             and add what `cairn image measure` prints"
        );
    }
    Err(closest.unwrap_or_else(|| programs.unknown_uki(&ran, &accepted)))
}

impl Register<'_, Digest384> {
    /// Every digest that is not proved to be something other than a program.
    fn programs(&self) -> Vec<Digest384> {
        let constants: Vec<Digest384> = CONSTANTS.into_iter().chain(EXIT_ACTIONS).map(Digest384::of).collect();
        // A partition table changes when a disk grows or a slot is written, and chooses nothing that is not measured.
        // The event's type proves nothing. Its data does: what is hashed of a program never begins like this.
        let is_table = |digest, data: &[u8]| data.starts_with(GPT_SIGNATURE) && Digest384::of(data) == digest;
        let unproved = self.digests.iter().zip(&self.events).filter(|(digest, event)| !is_table(**digest, event.data));
        unproved.map(|(digest, _)| *digest).filter(|digest| !constants.contains(digest)).collect()
    }

    /// Firmware also measures a program that it loads and never starts. So a UKI that was loaded as a driver, or that
    /// failed, must not vouch for its kernel, started later with another command line.
    fn check_one_attempt(&self, image: &TdxMeasurements) -> Result<(), Refusal> {
        let [calling, returning] = BOOT_ACTIONS.map(Digest384::of);
        let is_ours = |digest: &Digest384| Some(*digest) == image.loader || *digest == image.uki;
        let called = self.digests.iter().copied().take_while(|digest| !is_ours(digest)).any(|digest| digest == calling);
        let mut later = self.digests.iter().copied().skip_while(|digest| !is_ours(digest));
        if !called || later.any(|digest| digest == calling || digest == returning) {
            refuse!(
                ModifiedBoot,
                "the image's binaries did not run from one boot option (RTMR 1); boot from the disk, \
                 and not with QEMU's -kernel"
            );
        }
        Ok(())
    }

    fn check_input(&self, image: &TdxMeasurements, cmdline: &str, claimed: &str) -> Result<(), Refusal> {
        const ADDED: &str = "the host added a command line, credentials or an extension";
        let measured = &self.digests;
        let TdxMeasurements { sections, kernel_input, .. } = image;
        let (code, cause) = match measured.strip_prefix(sections.as_slice()) {
            // Where there is a TPM too, the kernel measures into that alone.
            Some(rest) if rest.is_empty() || rest == kernel_input => return Ok(()),
            Some(rest) if rest.starts_with(kernel_input) => (ModifiedBoot, "more than the image was measured"),
            Some([first, _]) if kernel_input.len() == 2 && kernel_input.first() != Some(first) => {
                (WrongImage, "the kernel command line differs")
            }
            Some(rest) if rest.len() == kernel_input.len() => (WrongImage, "the initrd differs"),
            None if !sections.iter().all(|section| measured.contains(section)) => {
                (WrongImage, "the UKI's sections differ")
            }
            _ => (ModifiedBoot, ADDED),
        };
        let unknown = measured.iter().find(|digest| !sections.contains(digest) && !kernel_input.contains(digest));
        let detail = match unknown {
            Some(digest) => format!("unknown is {}", self.describe(*digest)),
            None => "an event is missing, repeated or out of order".into(),
        };
        let mut cause = format!("{cause} (RTMR 2): {detail}");
        if claimed != cmdline && measured.contains(&Digest384::of(text::uefi_string(claimed))) {
            let claimed: String = claimed.chars().take(MAX_SHOWN).collect();
            cause += &format!("; the node booted with {claimed:?}, not {cmdline:?}");
        }
        Err(Refusal::new(code, cause))
    }
}
