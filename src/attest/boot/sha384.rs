//! Holds the SHA-384 bank, which is all that a NitroTPM signs, against an image that the SHA-256 bank named.

use std::collections::BTreeMap;

use cairn_model::Digest384;

use super::{ADDITIONS, APPLICATIONS, BOOT_ACTIONS, DRIVERS, KERNEL_INPUT, SEPARATOR, UKI_SECTIONS, binaries_cause};
use crate::{AcceptedImage, Bank, EventLog, Measurement, Policy, Refusal, refuse};

const ADVICE: &str = "if you trust it, add it to firmware.sha384 in the policy";

pub fn check_sha384(
    policy: &Policy,
    image: &AcceptedImage,
    pcrs: &BTreeMap<u32, Measurement>,
    log: &EventLog,
) -> Result<(), Refusal> {
    let Some(expected) = &image.measurements.sha384 else {
        refuse!(
            "the image {:?} has no SHA-384 measurements; replace it with what `cairn image measure` prints",
            image.name
        )
    };
    let signed = |index: u8| match pcrs.get(&index.into()) {
        Some(value) => Ok(Digest384(value.0)),
        None => Err(Refusal(format!("the Nitro document leaves out PCR {index}"))),
    };
    let image_parts = [
        (KERNEL_INPUT, expected.pcr9, "the command line or the initrd differs"),
        (UKI_SECTIONS, expected.pcr11, "the UKI's sections differ"),
    ];
    for (index, wanted, cause) in
        ADDITIONS.map(|(index, cause)| (index, Digest384::ZERO, cause)).into_iter().chain(image_parts)
    {
        let value = signed(index)?;
        if value != wanted {
            refuse!("{cause} (SHA-384 PCR {index}): the register is {value}, not {wanted}");
        }
    }

    let constants = [SEPARATOR, BOOT_ACTIONS[0], BOOT_ACTIONS[1]].map(Digest384::of);
    let programs = |index: u8| {
        let events = log.events().iter().filter(|event| event.pcr == u32::from(index));
        let mut digests: Vec<Digest384> =
            events.filter_map(|event| event.digest(Bank::Sha384)?.try_into().ok()).collect();
        if Digest384::replay(digests.iter().copied()) != signed(index)? {
            refuse!(
                "the firmware log does not explain SHA-384 PCR {index}: it was extended later, or the log was changed"
            );
        }
        digests.retain(|digest| !constants.contains(digest));
        Ok::<_, Refusal>(digests)
    };
    let listed = &policy.firmware.sha384;
    if let Some(driver) = programs(DRIVERS)?.iter().find(|digest| !listed.contains(digest)) {
        refuse!("the firmware ran an unknown driver or option ROM (SHA-384 PCR {DRIVERS}): {driver}; {ADVICE}");
    }
    let binaries = [expected.uki, expected.kernel];
    match binaries_cause(&programs(APPLICATIONS)?, expected.loader, binaries, listed, "SHA-384 PCR 4") {
        None => Ok(()),
        Some((cause, None)) => Err(Refusal(cause)),
        Some((cause, Some(unknown))) => refuse!("{cause}; unknown is {unknown}; {ADVICE}"),
    }
}
