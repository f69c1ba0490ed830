//! Holds the SHA-384 bank, which is all that a NitroTPM signs, against an image that the SHA-256 bank named.

use std::collections::BTreeMap;

use cairn_model::Digest384;

use super::{ADDITIONS, APPLICATIONS, CONSTANTS, DRIVERS, KERNEL_INPUT, Register, UKI_SECTIONS, advice};
use crate::{AcceptedImage, EventLog, Measurement, Policy, Refusal, RefusalCode, refusal, refuse};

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

    let (constants, listed) = (CONSTANTS.map(Digest384::of), &policy.firmware.sha384);
    let replayed = |index: u8| Register::sha384(format!("SHA-384 PCR {index}"), signed(index)?, log, index.into());
    replayed(DRIVERS)?.check_drivers(|digest| constants.contains(digest) || listed.contains(digest), "sha384")?;
    let applications = replayed(APPLICATIONS)?;
    let ran = applications.without(&constants);
    applications.check_binaries(&ran, expected.loader, [expected.uki, expected.kernel], listed, &advice("sha384"))
}
