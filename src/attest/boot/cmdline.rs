//! Says how a node's kernel command line differs from an image's. It decides nothing.

use cairn_model::{Digest, ImageMeasurements, text};

use super::{APPLICATIONS, Boot, KERNEL_INPUT, measured_text};
use crate::{Policy, Refusal};

/// Where the stub logs a command line from outside the UKI.
const OUTSIDE_CMDLINE: u8 = 12;
/// Twice what the x86 kernel takes.
pub(super) const MAX_SHOWN: usize = 4096;
const MAX_ADDITIONS: usize = 8;

impl Boot<'_> {
    /// Adds how the command line differs from that of the image that the node is most like.
    pub(super) fn with_cmdline(&self, refusal: Refusal, policy: &Policy) -> Refusal {
        let ran = self.replayed(APPLICATIONS).unwrap_or_default();
        let measured = self.measured_cmdline();
        let closest = policy.images.iter().max_by_key(|image| {
            let ImageMeasurements { uki, kernel, cmdline, .. } = &image.measurements;
            (ran.contains(uki), measured == Some(digest(cmdline)), ran.contains(kernel))
        });
        match closest.and_then(|image| Some((self.cmdline_difference(&image.measurements)?, &image.name))) {
            Some((difference, name)) => refusal.reworded(|cause| format!("{cause}; {difference} (image {name:?})")),
            None => refusal,
        }
    }

    /// `None` if they are the same, or if the log does not tell.
    pub(super) fn cmdline_difference(&self, image: &ImageMeasurements) -> Option<String> {
        let measured = self.measured_cmdline()?;
        let expected = &image.cmdline;
        // Without a command line, the initrd is the only event.
        let has_none = self.events(KERNEL_INPUT).count() < 2;
        if measured == digest(expected) || (expected.is_empty() && has_none) {
            return None;
        }
        // A boot entry's options replace the image's command line, and add-ons and SMBIOS strings follow it.
        let added: Vec<String> = self.events(OUTSIDE_CMDLINE).filter_map(measured_text).take(MAX_ADDITIONS).collect();
        let guesses = [self.claimed_cmdline.to_owned(), added.join(" "), format!("{expected} {}", added.join(" "))];
        let booted = match guesses.iter().find(|guess| guess.len() <= MAX_SHOWN && digest(guess) == measured) {
            Some(text) => format!("{text:?}"),
            None => format!("one with the digest {measured}"),
        };
        Some(format!("the kernel command line differs: the node booted with {booted}, not {expected:?}"))
    }

    fn measured_cmdline(&self) -> Option<Digest> {
        self.replayed(KERNEL_INPUT).ok()?.first().copied()
    }
}

fn digest(cmdline: &str) -> Digest {
    Digest::of(text::uefi_string(cmdline))
}
