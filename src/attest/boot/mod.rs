//! Decides from quoted PCRs which accepted image booted, and that nothing else did.

mod rtmrs;
mod sha384;

use std::collections::BTreeMap;
use std::fmt::Display;

use cairn_model::{Digest, Digest384, ImageMeasurements, text};

use super::RefusalCode::{ModifiedBoot, WrongImage};
use super::eventlog::decode_text;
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
/// Where the stub logs a command line from outside the UKI.
const OUTSIDE_CMDLINE: u8 = 12;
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
/// What firmware measures between programs.
const CONSTANTS: [&[u8]; 3] = [SEPARATOR, BOOT_ACTIONS[0], BOOT_ACTIONS[1]];

/// Twice what the x86 kernel takes.
const MAX_SHOWN: usize = 4096;
const MAX_ADDITIONS: usize = 8;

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
    let is_known = |digest: &Digest| *digest == Digest::of(SEPARATOR) || policy.firmware.pcr2.contains(digest);
    boot.replayed(DRIVERS)?.check_drivers(is_known, "pcr2")?;

    let applications = boot.replayed(APPLICATIONS)?;
    let ran = applications.without(&CONSTANTS.map(Digest::of));
    let mut closest = None;
    for image in policy.images.iter().filter(|image| ran.contains(&image.measurements.uki)) {
        let ImageMeasurements { loader, uki, kernel, .. } = image.measurements;
        let checked = applications
            .check_binaries(&ran, loader, [uki, kernel], &policy.firmware.pcr4, "")
            .and_then(|()| boot.check_contents(&image.measurements));
        match checked {
            Ok(()) => return Ok(image),
            Err(refusal) => closest = Some(refusal.reworded(|cause| format!("{cause} (image {:?})", image.name))),
        }
    }
    let accepted: Vec<Digest> = policy.images.iter().map(|image| image.measurements.uki).collect();
    Err(closest.unwrap_or_else(|| boot.with_cmdline(applications.unknown_uki(&ran, &accepted), policy)))
}

pub fn quoted(pcrs: &BTreeMap<u8, Digest>, index: u8) -> Result<Digest, Refusal> {
    pcrs.get(&index).copied().ok_or_else(|| refusal!(MalformedEvidence, "the quote leaves out PCR {index}"))
}

struct Boot<'a> {
    pcrs: &'a BTreeMap<u8, Digest>,
    log: &'a EventLog<'a>,
    claimed_cmdline: &'a str,
}

impl<'a> Boot<'a> {
    fn check_nothing_added(&self) -> Result<(), Refusal> {
        for (index, cause) in ADDITIONS {
            let value = quoted(self.pcrs, index)?;
            if value != Digest::ZERO {
                if self.events(index).next().is_none() {
                    return Err(unexplained(&format!("PCR {index}"), value, Digest::ZERO));
                }
                let added = self.events(index).find_map(measured_text);
                let added = added.map(|added| format!("; the log shows \"{added:.200}\"")).unwrap_or_default();
                refuse!(ModifiedBoot, "{cause} (PCR {index}): the register is {value}, not zero{added}");
            }
        }
        Ok(())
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
        let register = self.replayed(index)?;
        let further = register.digests.iter().copied().find(|digest| {
            let so_far = before;
            before = before.extended(*digest);
            so_far == expected
        });
        let (code, cause) = match further {
            Some(digest) => (ModifiedBoot, format!("more than the image was measured: {}", register.describe(digest))),
            None => (WrongImage, cause()),
        };
        Err(Refusal::new(code, format!("{cause}; PCR {index} is {value}, not {expected}")))
    }

    fn replayed(&self, index: u8) -> Result<Register<'a, Digest>, Refusal> {
        let (name, quoted) = (format!("PCR {index}"), quoted(self.pcrs, index)?);
        let (digests, events): (Vec<_>, _) = self.events(index).filter_map(|it| Some((sha256(it)?, it))).unzip();
        let replayed = digests.iter().copied().fold(Digest::ZERO, Digest::extended);
        if replayed != quoted {
            return Err(unexplained(&name, quoted, replayed));
        }
        Ok(Register { name, digests, events })
    }

    fn events(&self, index: u8) -> impl Iterator<Item = &'a Event<'a>> {
        self.log.events().filter(move |event| event.pcr == u32::from(index))
    }
}

/// These say how a node's kernel command line differs from an image's. They decide nothing.
impl Boot<'_> {
    /// Adds how the command line differs from that of the image that the node is most like.
    fn with_cmdline(&self, refusal: Refusal, policy: &Policy) -> Refusal {
        let ran = self.replayed(APPLICATIONS).map(|register| register.digests).unwrap_or_default();
        let measured = self.measured_cmdline();
        let closest = policy.images.iter().max_by_key(|image| {
            let ImageMeasurements { uki, kernel, cmdline, .. } = &image.measurements;
            (ran.contains(uki), measured == Some(cmdline_digest(cmdline)), ran.contains(kernel))
        });
        match closest.and_then(|image| Some((self.cmdline_difference(&image.measurements)?, &image.name))) {
            Some((difference, name)) => refusal.reworded(|cause| format!("{cause}; {difference} (image {name:?})")),
            None => refusal,
        }
    }

    /// `None` if they are the same, or if the log does not tell.
    fn cmdline_difference(&self, image: &ImageMeasurements) -> Option<String> {
        let measured = self.measured_cmdline()?;
        let expected = &image.cmdline;
        // Without a command line, the initrd is the only event.
        let has_none = self.events(KERNEL_INPUT).count() < 2;
        if measured == cmdline_digest(expected) || (expected.is_empty() && has_none) {
            return None;
        }
        // A boot entry's options replace the image's command line, and add-ons and SMBIOS strings follow it.
        let added: Vec<String> = self.events(OUTSIDE_CMDLINE).filter_map(measured_text).take(MAX_ADDITIONS).collect();
        let guesses = [self.claimed_cmdline.to_owned(), added.join(" "), format!("{expected} {}", added.join(" "))];
        let booted = match guesses.iter().find(|guess| guess.len() <= MAX_SHOWN && cmdline_digest(guess) == measured) {
            Some(text) => format!("{text:?}"),
            None => format!("one with the digest {measured}"),
        };
        Some(format!("the kernel command line differs: the node booted with {booted}, not {expected:?}"))
    }

    fn measured_cmdline(&self) -> Option<Digest> {
        self.replayed(KERNEL_INPUT).ok()?.digests.first().copied()
    }
}

/// What went into one register, proved by replaying the digests against its signed value.
struct Register<'a, D> {
    name: String,
    digests: Vec<D>,
    /// What the log claims of each digest.
    events: Vec<&'a Event<'a>>,
}

impl<'a> Register<'a, Digest384> {
    /// `index` is the register's in the log.
    fn sha384(name: String, signed: Digest384, log: &'a EventLog<'a>, index: u32) -> Result<Self, Refusal> {
        let with_digest = |event: &'a Event<'a>| Some((Digest384::try_from(event.digest(Bank::Sha384)?).ok()?, event));
        let (digests, events): (Vec<_>, _) = log.events().filter(|it| it.pcr == index).filter_map(with_digest).unzip();
        let replayed = Digest384::replay(digests.iter().copied());
        if replayed != signed {
            return Err(unexplained(&name, signed, replayed));
        }
        Ok(Self { name, digests, events })
    }
}

impl<D: Copy + Eq + Display> Register<'_, D> {
    fn without(&self, constants: &[D]) -> Vec<D> {
        self.digests.iter().copied().filter(|digest| !constants.contains(digest)).collect()
    }

    /// `key` names the policy's list of drivers.
    fn check_drivers(&self, is_known: impl Fn(&D) -> bool, key: &str) -> Result<(), Refusal> {
        let Some(driver) = self.digests.iter().find(|digest| !is_known(digest)) else { return Ok(()) };
        let (name, driver, advice) = (&self.name, self.describe(*driver), advice(key));
        refuse!(UnknownFirmware, "the firmware ran an unknown driver or option ROM ({name}): {driver}{advice}")
    }

    /// Besides listed digests, exactly the image's binaries must have run, in order. Its loader may be skipped.
    fn check_binaries(
        &self,
        ran: &[D],
        loader: Option<D>,
        [uki, kernel]: [D; 2],
        listed: &[D],
        advice: &str,
    ) -> Result<(), Refusal> {
        let binaries: Vec<D> = loader.into_iter().chain([uki, kernel]).collect();
        let ran: Vec<D> = ran.iter().copied().filter(|ran| binaries.contains(ran) || !listed.contains(ran)).collect();
        if ran == binaries || ran == [uki, kernel] {
            return Ok(());
        }
        let unknown = ran.iter().copied().find(|ran| !binaries.contains(ran));
        let (code, cause) = match ran[..] {
            [.., before, last] if before == uki && last != kernel => (WrongImage, "the kernel differs"),
            [_, second, _] if second == uki && loader.is_some() => (WrongImage, "the boot loader differs"),
            _ if unknown.is_some() => (ModifiedBoot, "the firmware ran an unknown application"),
            _ => (ModifiedBoot, "the image's binaries did not run once each and in order"),
        };
        let cause = format!("{cause} ({}): the node ran {}, not {}", self.name, list(&ran), list(&binaries));
        let unknown = unknown.map(|digest| format!("; unknown is {}{advice}", self.describe(digest)));
        Err(Refusal::new(code, cause + &unknown.unwrap_or_default()))
    }

    fn unknown_uki(&self, ran: &[D], accepted: &[D]) -> Refusal {
        refusal!(
            WrongImage,
            "the UKI differs from every image in the policy ({}): the node ran {}, and the accepted UKIs are {}",
            self.name,
            list(ran),
            list(accepted)
        )
    }

    /// A digest, and what the log claims that it is.
    fn describe(&self, digest: D) -> String {
        match self.digests.iter().zip(&self.events).find(|(other, _)| **other == digest) {
            Some((_, event)) => {
                format!("{digest}, event {} of the log (\"{:.200}\")", event.number, event.description())
            }
            None => digest.to_string(),
        }
    }
}

fn advice(key: &str) -> String {
    format!("; if you trust it, add it to firmware.{key} in the policy")
}

fn unexplained<D: Display>(register: &str, signed: D, replayed: D) -> Refusal {
    refusal!(
        LogMismatch,
        "the firmware log does not explain {register}: the register is {signed}, and the log gives {replayed}; \
         the register was extended after boot with no event to explain it, or the log was changed"
    )
}

pub(super) fn list(digests: &[impl Display]) -> String {
    /// Keeps a refusal readable, whatever the log holds.
    const SHOWN: usize = 6;
    let shown: Vec<String> = digests.iter().take(SHOWN).map(ToString::to_string).collect();
    format!("[{}{}]", shown.join(", "), if digests.len() > SHOWN { ", ..." } else { "" })
}

fn cmdline_digest(cmdline: &str) -> Digest {
    Digest::of(text::uefi_string(cmdline))
}

fn sha256(event: &Event) -> Option<Digest> {
    event.digest(Bank::Sha256)?.try_into().ok()
}

/// An event's data as text, where that data is what was hashed.
fn measured_text(event: &Event) -> Option<String> {
    let decoded = decode_text(event.data).filter(|_| sha256(event) == Some(Digest::of(event.data)))?;
    Some(text::printable(&decoded.trim_end_matches('\0').replace('\n', " ")))
}
