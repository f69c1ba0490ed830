//! A TPM's signed statement about its PCRs.

use std::collections::BTreeMap;

use super::{AttestationKey, algorithm};
use crate::evidence::reader::Reader;
use crate::evidence::{Refusal, refuse};
use crate::model::Digest;

/// A restricted key signs no outside data that starts with this.
const TPM_GENERATED: u32 = 0xff54_4347;
const ATTEST_QUOTE: u16 = 0x8018;
const CLOCK_AND_FIRMWARE_BYTES: usize = 25;
/// A PC has 24 PCRs; some TPMs round the bitmap up.
const MAX_BITMAP_BYTES: u8 = 4;

/// A quote whose signature holds.
pub struct Quote<'a> {
    value: &'a [u8],
    selected: Vec<u8>,
    pcr_digest: &'a [u8],
}

impl<'a> Quote<'a> {
    /// Takes a TPMS_ATTEST and its TPMT_SIGNATURE.
    pub fn verify(key: &AttestationKey, attest: &'a [u8], signature: &[u8]) -> Result<Self, Refusal> {
        key.check_signature(attest, signature)?;
        Self::parse(attest)
    }

    fn parse(attest: &'a [u8]) -> Result<Self, Refusal> {
        let mut reader = Reader::new(attest, "the quote");
        if (reader.be32()?, reader.be16()?) != (TPM_GENERATED, ATTEST_QUOTE) {
            refuse!("the signed statement is not a quote that a TPM wrote");
        }
        let (_signer, value) = (reader.sized()?, reader.sized()?);
        reader.take(CLOCK_AND_FIRMWARE_BYTES)?;
        let (1, algorithm::SHA256, length @ ..=MAX_BITMAP_BYTES) = (reader.be32()?, reader.be16()?, reader.u8()?)
        else {
            refuse!("the quote does not cover the SHA-256 bank alone");
        };
        let bits = reader.take(length.into())?.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1));
        let selected = bits.zip(0..).filter_map(|(set, index)| set.then_some(index)).collect();
        let pcr_digest = reader.sized()?;
        reader.finish()?;
        Ok(Self { value, selected, pcr_digest })
    }

    /// The data that the TPM was asked to include.
    pub fn value(&self) -> &[u8] {
        self.value
    }

    /// Those of the claimed PCR values that the quote covers, if they are what it signed.
    pub fn pcrs(&self, claimed: &BTreeMap<u32, Vec<u8>>) -> Result<BTreeMap<u8, Digest>, Refusal> {
        let mut pcrs = BTreeMap::new();
        for &index in &self.selected {
            let value = claimed.get(&index.into()).and_then(|value| Digest::try_from(value.as_slice()).ok());
            let Some(value) = value else { refuse!("the evidence has no SHA-256 value for the quoted PCR {index}") };
            pcrs.insert(index, value);
        }
        if Digest::of(pcrs.values().flat_map(|value| value.0).collect::<Vec<_>>()).0 != self.pcr_digest {
            refuse!("the PCR values are not the ones that the TPM quoted");
        }
        Ok(pcrs)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// An attester signs what it likes with a key of its own, so the signature does not shield this parser.
        #[test]
        fn any_selection_and_tail_are_parsed_or_refused(
            bitmap in prop::collection::vec(any::<u8>(), 0..40),
            tail in prop::collection::vec(0..2u8, 0..4),
        ) {
            let start = [&TPM_GENERATED.to_be_bytes(), ATTEST_QUOTE.to_be_bytes().as_slice(), &[0; 29]].concat();
            let attest = [&start, [0, 0, 0, 1, 0, 0x0b, bitmap.len() as u8].as_slice(), &bitmap, &tail].concat();
            if let Ok(quote) = Quote::parse(&attest) {
                prop_assert_eq!(quote.selected.len() as u32, bitmap.iter().map(|byte| byte.count_ones()).sum::<u32>());
                prop_assert!(quote.pcrs(&BTreeMap::new()).is_err());
            }
        }
    }
}
