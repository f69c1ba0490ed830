//! A TPM's signed statement about its PCRs.

use std::collections::BTreeMap;

use cairn_model::Digest;

use super::Key;
use crate::reader::Reader;
use crate::{Bank, Banks, Refusal, refuse};

/// A restricted key signs no outside data that starts with this.
const TPM_GENERATED: u32 = 0xff54_4347;
const ATTEST_QUOTE: u16 = 0x8018;
const CLOCK_AND_FIRMWARE_BYTES: usize = 25;
/// A PC has 24 PCRs; some TPMs round the bitmap up.
const MAX_BITMAP_BYTES: u8 = 4;
/// A TPM lists no more selections than it has hash algorithms.
const MAX_SELECTIONS: u32 = 8;

/// A quote that can admit a node: its signature holds, and it uses SHA-256 throughout.
pub struct Quote<'a>(AnyQuote<'a>);

/// A quote of any banks, whose signature holds under any hash, SHA-1 too.
#[non_exhaustive]
pub struct AnyQuote<'a> {
    /// The hash of the signature, and of [`Self::pcr_digest`].
    pub hash: Bank,
    /// The data that the TPM was asked to include.
    pub value: &'a [u8],
    /// The quoted PCRs of each bank.
    pub selections: Vec<(Bank, Vec<u8>)>,
    /// The signed hash of the selected PCRs' values.
    pub pcr_digest: &'a [u8],
}

impl<'a> Quote<'a> {
    /// Takes a TPMS_ATTEST and its TPMT_SIGNATURE.
    pub fn verify(key: &Key, attest: &'a [u8], signature: &[u8]) -> Result<Self, Refusal> {
        let quote = AnyQuote::verify(key, attest, signature)?;
        if quote.hash != Bank::Sha256 {
            refuse!(Unsupported, "the quote is signed with {}, not with SHA-256", quote.hash.name());
        }
        if !matches!(quote.selections[..], [(Bank::Sha256, _)]) {
            refuse!(Unsupported, "the quote does not cover the SHA-256 bank alone");
        }
        Ok(Self(quote))
    }

    /// The data that the TPM was asked to include.
    pub fn value(&self) -> &[u8] {
        self.0.value
    }

    /// Those of the claimed PCR values that the quote covers, if they are what it signed.
    pub fn pcrs(&self, claimed: &BTreeMap<u32, Vec<u8>>) -> Result<BTreeMap<u8, Digest>, Refusal> {
        let covered = self.0.pcrs(&[(Bank::Sha256, claimed.clone())].into())?.into_values().flatten();
        // Nothing is dropped here: a bitmap has at most 32 PCRs, and each value has its bank's length.
        Ok(covered.filter_map(|(index, value)| Some((index.try_into().ok()?, value[..].try_into().ok()?))).collect())
    }
}

impl<'a> AnyQuote<'a> {
    /// Takes a TPMS_ATTEST and its TPMT_SIGNATURE.
    pub fn verify(key: &Key, attest: &'a [u8], signature: &[u8]) -> Result<Self, Refusal> {
        Self::parse(attest, key.check_signature(attest, signature)?)
    }

    fn parse(attest: &'a [u8], hash: Bank) -> Result<Self, Refusal> {
        let mut reader = Reader::new(attest, "the quote");
        if (reader.be32()?, reader.be16()?) != (TPM_GENERATED, ATTEST_QUOTE) {
            refuse!(MalformedEvidence, "the signed statement is not a quote that a TPM wrote");
        }
        let (_signer, value) = (reader.sized()?, reader.sized()?);
        reader.take(CLOCK_AND_FIRMWARE_BYTES)?;
        let count @ ..=MAX_SELECTIONS = reader.be32()? else {
            refuse!(MalformedEvidence, "the quote selects too many banks")
        };
        let selections = (0..count).map(|_| selection(&mut reader)).collect::<Result<_, _>>()?;
        let pcr_digest = reader.sized()?;
        reader.finish()?;
        Ok(Self { hash, value, selections, pcr_digest })
    }

    /// Those of the claimed PCR values that the quote covers, if they are what it signed.
    pub fn pcrs(&self, claimed: &Banks) -> Result<Banks, Refusal> {
        let (mut covered, mut values) = (Banks::new(), Vec::new());
        for (bank, indexes) in &self.selections {
            for index in indexes.iter().copied().map(u32::from) {
                // Values are hashed back to back, so one of another length could shift bytes into its neighbour.
                let value = claimed.get(bank).and_then(|pcrs| pcrs.get(&index));
                let Some(value) = value.filter(|value| value.len() == bank.size()) else {
                    refuse!(MalformedEvidence, "the evidence has no {} value for the quoted PCR {index}", bank.name());
                };
                values.extend_from_slice(value);
                covered.entry(*bank).or_default().insert(index, value.clone());
            }
        }
        if self.hash.hash(&values) != self.pcr_digest {
            refuse!(BadSignature, "the PCR values are not the ones that the TPM quoted");
        }
        Ok(covered)
    }
}

/// A TPMS_PCR_SELECTION.
fn selection(reader: &mut Reader) -> Result<(Bank, Vec<u8>), Refusal> {
    let id = reader.be16()?;
    let Some(bank) = Bank::from_id(id) else { refuse!(Unsupported, "the quote covers the unknown bank {id:#06x}") };
    let length @ ..=MAX_BITMAP_BYTES = reader.u8()? else {
        refuse!(MalformedEvidence, "the quote selects PCRs that do not exist")
    };
    let bits = reader.take(length.into())?.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1));
    Ok((bank, bits.zip(0..).filter_map(|(set, index)| set.then_some(index)).collect()))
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
            if let Ok(quote) = AnyQuote::parse(&attest, Bank::Sha256) {
                prop_assert_eq!(quote.selections[0].1.len() as u32, bitmap.iter().map(|byte| byte.count_ones()).sum::<u32>());
                prop_assert!(quote.pcrs(&BTreeMap::new()).is_err());
            }
        }
    }
}
