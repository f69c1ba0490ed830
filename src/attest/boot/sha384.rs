//! Holds the SHA-384 bank, which is all that a NitroTPM signs, against an image that the SHA-256 bank named.

use std::collections::BTreeMap;

use cairn_model::Digest384;

use super::{ADDITIONS, APPLICATIONS, BOOT_ACTIONS, DRIVERS, KERNEL_INPUT, SEPARATOR, UKI_SECTIONS, binaries_cause};
use crate::{AcceptedImage, Bank, EventLog, Measurement, Policy, Refusal, RefusalCode, refusal, refuse};

const ADVICE: &str = "if you trust it, add it to firmware.sha384 in the policy";

pub fn check_sha384(
    policy: &Policy,
    image: &AcceptedImage,
    pcrs: &BTreeMap<u32, Measurement>,
    log: &EventLog,
) -> Result<(), Refusal> {
    let Some(expected) = &image.measurements.sha384 else {
        refuse!(
            WrongImage,
            "the image {:?} has no SHA-384 measurements; replace it with what `cairn image measure` prints",
            image.name
        )
    };
    let signed = |index: u8| match pcrs.get(&index.into()) {
        Some(value) => Ok(Digest384(value.0)),
        None => Err(refusal!(MalformedEvidence, "the Nitro document leaves out PCR {index}")),
    };
    let expect = |index: u8, wanted: Digest384, code, cause: &str| match signed(index)? {
        value if value == wanted => Ok(()),
        value => {
            Err(Refusal::new(code, format!("{cause} (SHA-384 PCR {index}): the register is {value}, not {wanted}")))
        }
    };
    for (index, cause) in ADDITIONS {
        expect(index, Digest384::ZERO, RefusalCode::ModifiedBoot, cause)?;
    }
    expect(KERNEL_INPUT, expected.pcr9, RefusalCode::WrongImage, "the command line or the initrd differs")?;
    expect(UKI_SECTIONS, expected.pcr11, RefusalCode::WrongImage, "the UKI's sections differ")?;

    let constants = [SEPARATOR, BOOT_ACTIONS[0], BOOT_ACTIONS[1]].map(Digest384::of);
    let programs = |index: u8| {
        let events = log.events().iter().filter(|event| event.pcr == u32::from(index));
        let mut digests: Vec<Digest384> =
            events.filter_map(|event| event.digest(Bank::Sha384)?.try_into().ok()).collect();
        if Digest384::replay(digests.iter().copied()) != signed(index)? {
            refuse!(
                LogMismatch,
                "the firmware log does not explain SHA-384 PCR {index}: it was extended later, or the log was changed"
            );
        }
        digests.retain(|digest| !constants.contains(digest));
        Ok::<_, Refusal>(digests)
    };
    let listed = &policy.firmware.sha384;
    if let Some(driver) = programs(DRIVERS)?.iter().find(|digest| !listed.contains(digest)) {
        refuse!(
            UnknownFirmware,
            "the firmware ran an unknown driver or option ROM (SHA-384 PCR {DRIVERS}): {driver}; {ADVICE}"
        );
    }
    let binaries = [expected.uki, expected.kernel];
    match binaries_cause(&programs(APPLICATIONS)?, expected.loader, binaries, listed, "SHA-384 PCR 4") {
        None => Ok(()),
        Some((refusal, None)) => Err(refusal),
        Some((refusal, Some(unknown))) => {
            Err(refusal.reworded(|cause| format!("{cause}; unknown is {unknown}; {ADVICE}")))
        }
    }
}
