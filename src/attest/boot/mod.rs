//! Decides from quoted PCRs which accepted image booted, and that nothing else did.

mod cmdline;
mod rtmrs;
mod sha384;

use std::collections::BTreeMap;
use std::fmt::Display;

use cairn_model::{Digest, ImageMeasurements, text};

use super::RefusalCode::{ModifiedBoot, WrongImage};
use super::{AcceptedImage, Bank, Event, EventLog, Policy, Refusal, refusal, refuse};
pub use rtmrs::judge_rtmrs;
pub use sha384::check_sha384;

/// Option ROMs and UEFI drivers.
const DRIVERS: u8 = 2;
/// UEFI applications: loader, UKI and kernel.
const APPLICATIONS: u8 = 4;
/// The command line and initrd, as the kernel received them.
const KERNEL_INPUT: u8 = 9;
const UKI_SECTIONS: u8 = 11;
/// The registers that take what reaches the kernel from outside the image.
const ADDITIONS: [(u8, &str); 3] = [
    (8, "a boot loader passed commands or a command line"),
    (12, "the host added a command line or credentials"),
    (13, "the host added a system extension"),
];

/// The event between firmware and boot loader.
const SEPARATOR: &[u8] = &[0; 4];
const BOOT_ACTIONS: [&[u8]; 2] =
    [b"Calling EFI Application from Boot Option", b"Returning from EFI Application from Boot Option"];

/// `claimed_cmdline` only improves the words of a refusal.
pub fn judge<'a>(
    policy: &'a Policy,
    pcrs: &BTreeMap<u8, Digest>,
    log: &EventLog,
    claimed_cmdline: &str,
) -> Result<&'a AcceptedImage, Refusal> {
    let boot = Boot { pcrs, log, claimed_cmdline };
    policy.firmware.check_values(pcrs)?;
    boot.check_nothing_added().map_err(|refusal| boot.with_cmdline(refusal, policy))?;
    boot.check_drivers(&policy.firmware.pcr2)?;

    let constants = [SEPARATOR, BOOT_ACTIONS[0], BOOT_ACTIONS[1]].map(Digest::of);
    let mut applications = boot.replayed(APPLICATIONS)?;
    applications.retain(|digest| !constants.contains(digest));

    let mut closest = None;
    for image in policy.images.iter().filter(|image| applications.contains(&image.measurements.uki)) {
        let checked = boot
            .check_applications(&applications, &image.measurements, &policy.firmware.pcr4)
            .and_then(|()| boot.check_contents(&image.measurements));
        match checked {
            Ok(()) => return Ok(image),
            Err(refusal) => closest = Some(refusal.reworded(|cause| format!("{cause} (image {:?})", image.name))),
        }
    }
    Err(closest.unwrap_or_else(|| boot.with_cmdline(unknown_uki(policy, &applications), policy)))
}

pub fn quoted(pcrs: &BTreeMap<u8, Digest>, index: u8) -> Result<Digest, Refusal> {
    pcrs.get(&index).copied().ok_or_else(|| refusal!(MalformedEvidence, "the quote leaves out PCR {index}"))
}

struct Boot<'a> {
    pcrs: &'a BTreeMap<u8, Digest>,
    log: &'a EventLog<'a>,
    claimed_cmdline: &'a str,
}

impl Boot<'_> {
    fn check_nothing_added(&self) -> Result<(), Refusal> {
        for (index, cause) in ADDITIONS {
            let value = quoted(self.pcrs, index)?;
            if value != Digest::ZERO {
                if self.events(index).next().is_none() {
                    return Err(unexplained(index, value, Digest::ZERO));
                }
                let added = self.events(index).find_map(measured_text);
                let added = added.map(|added| format!("; the log shows \"{added:.200}\"")).unwrap_or_default();
                refuse!(ModifiedBoot, "{cause} (PCR {index}): the register is {value}, not zero{added}");
            }
        }
        Ok(())
    }

    fn check_drivers(&self, listed: &[Digest]) -> Result<(), Refusal> {
        let known = |digest: &Digest| *digest == Digest::of(SEPARATOR) || listed.contains(digest);
        if let Some(driver) = self.replayed(DRIVERS)?.into_iter().find(|digest| !known(digest)) {
            refuse!(
                UnknownFirmware,
                "the firmware ran an unknown driver or option ROM (PCR {DRIVERS}): {}; \
                 if you trust it, add it to firmware.pcr2 in the policy",
                self.describe(DRIVERS, driver)
            );
        }
        Ok(())
    }

    fn check_applications(&self, ran: &[Digest], image: &ImageMeasurements, listed: &[Digest]) -> Result<(), Refusal> {
        let Some((refusal, unknown)) = binaries_cause(ran, image.loader, [image.uki, image.kernel], listed, "PCR 4")
        else {
            return Ok(());
        };
        let unknown = unknown.map(|digest| format!("; unknown is {}", self.describe(APPLICATIONS, digest)));
        Err(refusal.reworded(|cause| cause + &unknown.unwrap_or_default()))
    }

    fn check_contents(&self, image: &ImageMeasurements) -> Result<(), Refusal> {
        self.check_register(KERNEL_INPUT, image.pcr9, || {
            self.cmdline_difference(image).unwrap_or_else(|| "the initrd differs".into())
        })?;
        self.check_register(UKI_SECTIONS, image.pcr11, || "the UKI's sections differ".into())
    }

    /// `cause` says what differs if the log explains the register, and the image's events are not all there.
    fn check_register(&self, index: u8, expected: Digest, cause: impl Fn() -> String) -> Result<(), Refusal> {
        let value = quoted(self.pcrs, index)?;
        if value == expected {
            return Ok(());
        }
        let mut before = Digest::ZERO;
        let digests = self.replayed(index)?;
        let further = digests.into_iter().find(|digest| {
            let so_far = before;
            before = before.extended(*digest);
            so_far == expected
        });
        let (code, cause) = match further {
            Some(digest) => {
                (ModifiedBoot, format!("more than the image was measured: {}", self.describe(index, digest)))
            }
            None => (WrongImage, cause()),
        };
        Err(Refusal::new(code, format!("{cause}; PCR {index} is {value}, not {expected}")))
    }

    fn describe(&self, index: u8, digest: Digest) -> String {
        describe(digest, self.events(index).find(|event| sha256(event) == Some(digest)))
    }

    /// The digests that went into a PCR, proved by replaying them against its quoted value.
    fn replayed(&self, index: u8) -> Result<Vec<Digest>, Refusal> {
        let digests: Vec<Digest> = self.events(index).filter_map(sha256).collect();
        let replayed = digests.iter().copied().fold(Digest::ZERO, Digest::extended);
        let quoted = quoted(self.pcrs, index)?;
        if replayed != quoted {
            return Err(unexplained(index, quoted, replayed));
        }
        Ok(digests)
    }

    fn events(&self, index: u8) -> impl Iterator<Item = &Event<'_>> {
        self.log.events().iter().filter(move |event| event.pcr == u32::from(index))
    }
}

/// Besides listed digests, exactly the image's binaries must have run, in order. Its loader may be skipped.
/// Otherwise this says what differs, and gives the first digest that is unknown.
fn binaries_cause<D: Copy + Eq + Display>(
    ran: &[D],
    loader: Option<D>,
    [uki, kernel]: [D; 2],
    listed: &[D],
    register: &str,
) -> Option<(Refusal, Option<D>)> {
    let binaries: Vec<D> = loader.into_iter().chain([uki, kernel]).collect();
    let ran: Vec<D> = ran.iter().copied().filter(|ran| binaries.contains(ran) || !listed.contains(ran)).collect();
    if ran == binaries || ran == [uki, kernel] {
        return None;
    }
    let unknown = ran.iter().copied().find(|ran| !binaries.contains(ran));
    let (code, cause) = match ran[..] {
        [.., before, last] if before == uki && last != kernel => (WrongImage, "the kernel differs"),
        [_, second, _] if second == uki && loader.is_some() => (WrongImage, "the boot loader differs"),
        _ if unknown.is_some() => (ModifiedBoot, "the firmware ran an unknown application"),
        _ => (ModifiedBoot, "the image's binaries did not run once each and in order"),
    };
    let cause = format!("{cause} ({register}): the node ran {}, not {}", list(&ran), list(&binaries));
    Some((Refusal::new(code, cause), unknown))
}

/// A digest, and what the log claims that it is.
fn describe(digest: impl Display, event: Option<&Event>) -> String {
    match event {
        Some(event) => format!("{digest}, event {} of the log (\"{:.200}\")", event.number, event.description()),
        None => digest.to_string(),
    }
}

fn unknown_uki(policy: &Policy, ran: &[Digest]) -> Refusal {
    let accepted: Vec<Digest> = policy.images.iter().map(|image| image.measurements.uki).collect();
    refusal!(
        WrongImage,
        "the UKI differs from every image in the policy (PCR {APPLICATIONS}): the node ran {}, \
         and the accepted UKIs are {}",
        list(ran),
        list(&accepted)
    )
}

fn unexplained(index: u8, quoted: Digest, replayed: Digest) -> Refusal {
    refusal!(
        LogMismatch,
        "the firmware log does not explain PCR {index}: the register is {quoted}, and the log gives {replayed}; \
         the register was extended after boot with no event to explain it, or the log was changed"
    )
}

pub(super) fn list(digests: &[impl Display]) -> String {
    /// Keeps a refusal readable, whatever the log holds.
    const SHOWN: usize = 6;
    let shown: Vec<String> = digests.iter().take(SHOWN).map(ToString::to_string).collect();
    format!("[{}{}]", shown.join(", "), if digests.len() > SHOWN { ", ..." } else { "" })
}

fn sha256(event: &Event) -> Option<Digest> {
    event.digest(Bank::Sha256)?.try_into().ok()
}

/// An event's data as text, where that data is what was hashed.
fn measured_text(event: &Event) -> Option<String> {
    let decoded = event.text().filter(|_| sha256(event) == Some(Digest::of(event.data)))?;
    Some(text::printable(&decoded.trim_end_matches('\0').replace('\n', " ")))
}
