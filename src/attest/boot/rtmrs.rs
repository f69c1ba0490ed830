//! Decides from a TDX guest's RTMRs which accepted image booted, and that nothing else did.
//!
//! RTMR 1 takes what a TPM has in PCRs 2 to 6, and RTMR 2 what it has in PCRs 8 to 15.

use cairn_model::{Digest384, TdxMeasurements, text};

use super::{BOOT_ACTIONS, SEPARATOR, binaries_cause, list};
use crate::RefusalCode::{ModifiedBoot, WrongImage};
use crate::{AcceptedImage, Bank, Event, EventLog, Policy, Refusal, refusal, refuse};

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
    let [settings, programs, input, _] = rtmrs.map(Digest384);
    Register::replayed(ccel, 0, settings)?;
    let (programs, input) = (Register::replayed(ccel, 1, programs)?, Register::replayed(ccel, 2, input)?);
    policy.firmware.check_rtmr0(settings)?;

    let ran = programs.programs();
    let images = || policy.images.iter().filter_map(|image| Some((image, image.measurements.tdx.as_ref()?)));
    let mut closest = None;
    for (image, tdx) in images().filter(|(_, tdx)| ran.contains(&tdx.uki)) {
        let checked = programs
            .check_programs(&ran, tdx, &policy.firmware.rtmr1)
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
    Err(closest.unwrap_or_else(|| {
        refusal!(
            WrongImage,
            "the UKI differs from every image in the policy (RTMR 1): the node ran {}, and the accepted UKIs are {}",
            list(&ran),
            list(&accepted)
        )
    }))
}

/// The events of one RTMR, proved by replaying their digests against its quoted value.
struct Register<'a>(Vec<(Digest384, &'a Event<'a>)>);

impl<'a> Register<'a> {
    fn replayed(ccel: &'a EventLog<'a>, index: u32, quoted: Digest384) -> Result<Self, Refusal> {
        let events = ccel.events().iter().filter(|event| event.pcr == index + 1);
        let with_digest = |event: &'a Event<'a>| Some((event.digest(Bank::Sha384)?.try_into().ok()?, event));
        let register = Self(events.filter_map(with_digest).collect());
        let replayed = Digest384::replay(register.digests());
        if replayed != quoted {
            refuse!(
                LogMismatch,
                "the firmware log does not explain RTMR {index}: the register is {quoted}, and the log gives \
                 {replayed}; the register was extended after boot with no event to explain it, or the log was changed"
            );
        }
        Ok(register)
    }

    fn digests(&self) -> impl Iterator<Item = Digest384> {
        self.0.iter().map(|(digest, _)| *digest)
    }

    /// Every digest that is not proved to be something other than a program.
    fn programs(&self) -> Vec<Digest384> {
        let constants = [SEPARATOR].into_iter().chain(BOOT_ACTIONS).chain(EXIT_ACTIONS);
        let constants: Vec<Digest384> = constants.map(Digest384::of).collect();
        // A partition table changes when a disk grows or a slot is written, and chooses nothing that is not measured.
        // The event's type proves nothing. Its data does: what is hashed of a program never begins like this.
        let is_table = |digest, data: &[u8]| data.starts_with(GPT_SIGNATURE) && Digest384::of(data) == digest;
        let unproved = self.0.iter().filter(|(digest, event)| !is_table(*digest, event.data));
        unproved.map(|(digest, _)| *digest).filter(|digest| !constants.contains(digest)).collect()
    }

    fn check_programs(&self, ran: &[Digest384], image: &TdxMeasurements, listed: &[Digest384]) -> Result<(), Refusal> {
        let Some((refusal, unknown)) = binaries_cause(ran, image.loader, [image.uki, image.kernel], listed, "RTMR 1")
        else {
            return Ok(());
        };
        let advice = "if you trust it, add it to firmware.rtmr1 in the policy";
        let unknown = unknown.map(|digest| format!("; unknown is {}; {advice}", self.describe(digest)));
        Err(refusal.reworded(|cause| cause + &unknown.unwrap_or_default()))
    }

    /// Firmware also measures a program that it loads and never starts. So a UKI that was loaded as a driver, or that
    /// failed, must not vouch for its kernel, started later with another command line.
    fn check_one_attempt(&self, image: &TdxMeasurements) -> Result<(), Refusal> {
        let [calling, returning] = BOOT_ACTIONS.map(Digest384::of);
        let is_ours = |digest: &Digest384| Some(*digest) == image.loader || *digest == image.uki;
        let called = self.digests().take_while(|digest| !is_ours(digest)).any(|digest| digest == calling);
        let mut later = self.digests().skip_while(|digest| !is_ours(digest));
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
        let measured: Vec<Digest384> = self.digests().collect();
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
            let claimed: String = claimed.chars().take(super::cmdline::MAX_SHOWN).collect();
            cause += &format!("; the node booted with {claimed:?}, not {cmdline:?}");
        }
        Err(Refusal::new(code, cause))
    }

    /// A digest, and what the log claims that it is.
    fn describe(&self, digest: Digest384) -> String {
        super::describe(digest, self.0.iter().find(|(other, _)| *other == digest).map(|(_, event)| *event))
    }
}
