//! The firmware's log, in both formats of the TCG PC Client specification. A TDX guest's CCEL has the newer one.
//!
//! Only the digests are authenticated, and only once their replay equals a quoted register.

mod bank;
mod event;
mod kind;
mod uefi;

use std::collections::BTreeMap;

use super::reader::Reader;
use super::{Refusal, refuse};
pub use bank::{Bank, Banks};
pub use event::Event;
pub(crate) use uefi::decode_text;

const SPEC_ID: &[u8] = b"Spec ID Event03\0";
const STARTUP_LOCALITY: &[u8] = b"StartupLocality\0";
/// Where the processor measures the firmware before the TPM starts.
const HCRTM_LOCALITY: u8 = 4;
/// More hash algorithms than the TCG has named.
const MAX_BANKS: u32 = 16;
const PCRS: u32 = 24;
/// A CCEL's index 0 stands for MRTD, and these for the RTMRs.
const RTMR_INDEXES: [u32; 4] = [1, 2, 3, 4];

/// A parsed firmware log. Only its digests can be proved, by replaying them to a signed register.
#[derive(Debug)]
pub struct EventLog<'a> {
    /// Each algorithm's digest size, from the header. The SHA-1 format has no header.
    sizes: Option<BTreeMap<u16, usize>>,
    banks: Vec<Bank>,
    startup_locality: Option<u8>,
    records: Vec<Event<'a>>,
}

/// How a log and quoted PCRs fit together. Each entry is a bank and an index.
#[derive(Debug, Default)]
pub struct Comparison {
    /// The log gives another value.
    pub differing: Vec<(Bank, u32)>,
    /// Extended, with no record in the log: the kernel's PCR 10, for one.
    pub unlogged: Vec<(Bank, u32)>,
}

impl<'a> EventLog<'a> {
    /// Takes the crypto-agile format alone, since the other has only SHA-1 digests.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Refusal> {
        let log = Self::parse_any_format(bytes)?;
        if !log.is_crypto_agile() {
            refuse!(Unsupported, "the firmware log is not in the crypto-agile format of TPM 2.0");
        }
        Ok(log)
    }

    /// Takes the SHA-1 format too. Padding of zeros or 0xff after the last record is ignored.
    pub fn parse_any_format(bytes: &'a [u8]) -> Result<Self, Refusal> {
        let mut reader = Reader::new(bytes, "the firmware log");
        let mut log = Self { sizes: None, banks: vec![Bank::Sha1], startup_locality: None, records: Vec::new() };
        let padding = padding_length(bytes);
        if padding == bytes.len() {
            refuse!(MalformedEvidence, "the firmware log is empty");
        }
        while reader.rest().len() > padding {
            log.read_record(&mut reader)?;
        }
        Ok(log)
    }

    fn read_record(&mut self, reader: &mut Reader<'a>) -> Result<(), Refusal> {
        let number = self.records.len();
        let (pcr, kind) = (reader.le32()?, reader.le32()?);
        if pcr >= PCRS && kind != kind::NO_ACTION {
            refuse!(
                MalformedEvidence,
                "record {number} of the firmware log extends register {pcr}, which does not exist"
            );
        }
        let digests = match &self.sizes {
            Some(sizes) => digests(reader, sizes)?,
            None => vec![(Bank::Sha1, reader.take(Bank::Sha1.size())?)],
        };
        let data = reader.le32_sized()?;
        self.records.push(Event { number, pcr, kind, data, digests });
        if kind != kind::NO_ACTION {
            return Ok(());
        }
        if let (0, Some(header)) = (number, data.strip_prefix(SPEC_ID)) {
            let sizes = digest_sizes(header)?;
            self.banks = sizes.keys().copied().filter_map(Bank::from_id).collect();
            self.sizes = Some(sizes);
        } else if let (0, Some([locality])) = (pcr, data.strip_prefix(STARTUP_LOCALITY)) {
            self.startup_locality = Some(*locality);
        }
        Ok(())
    }

    /// False for the older format, which has only SHA-1 digests.
    pub fn is_crypto_agile(&self) -> bool {
        self.sizes.is_some()
    }

    /// Nothing in a CCEL says what it is. But a TPM's firmware extends PCRs 0 to 7, and a CCEL has no index above 4.
    pub fn looks_like_ccel(&self) -> bool {
        let uses = |index| self.events().any(|event| event.pcr == index);
        let header_names_rtmr = self.records.iter().find(|it| !it.is_extended()).is_some_and(|it| it.pcr != 0);
        self.rtmrs().is_ok() && (header_names_rtmr || !uses(0))
    }

    /// The known algorithms among those that the header lists.
    pub fn banks(&self) -> &[Bank] {
        &self.banks
    }

    /// The records that were extended.
    pub fn events(&self) -> impl Iterator<Item = &Event<'a>> {
        self.records.iter().filter(|record| record.is_extended())
    }

    /// Every record in order, with the header and the others that only inform.
    pub fn records(&self) -> &[Event<'a>] {
        &self.records
    }

    /// The last byte of PCR 0's first value.
    pub fn startup_locality(&self) -> u8 {
        let hcrtm = self.events().any(|event| (event.pcr, event.kind) == (0, kind::EFI_HCRTM_EVENT));
        self.startup_locality.unwrap_or(if hcrtm { HCRTM_LOCALITY } else { 0 })
    }

    /// The value of each PCR that the log extends in this bank.
    pub fn replay(&self, bank: Bank) -> BTreeMap<u32, Vec<u8>> {
        let mut pcrs = BTreeMap::new();
        for event in self.events() {
            let Some(measured) = event.digest(bank) else { continue };
            let value = pcrs.entry(event.pcr).or_insert_with(|| self.initial_value(event.pcr, bank));
            *value = bank.hash(&[value, measured].concat());
        }
        pcrs
    }

    /// All PCRs of the log's banks, as they stand if the log is complete.
    pub fn predict(&self) -> Banks {
        let predict = |bank: Bank| {
            let mut pcrs: BTreeMap<_, _> = (0..PCRS).map(|pcr| (pcr, bank.resting_value(pcr))).collect();
            pcrs.extend(self.replay(bank));
            (bank, pcrs)
        };
        self.banks.iter().copied().map(predict).collect()
    }

    /// Replays the log against each quoted PCR.
    pub fn compare(&self, quoted: &Banks) -> Comparison {
        let mut comparison = Comparison::default();
        for (&bank, values) in quoted {
            let replayed = self.replay(bank);
            for (&pcr, value) in values {
                match replayed.get(&pcr) {
                    Some(replayed) if replayed != value => comparison.differing.push((bank, pcr)),
                    None if *value != bank.resting_value(pcr) => comparison.unlogged.push((bank, pcr)),
                    _ => {}
                }
            }
        }
        comparison
    }

    /// Replays the log as a CCEL. An RTMR that it does not extend has no value here.
    pub fn rtmrs(&self) -> Result<[Option<Vec<u8>>; 4], Refusal> {
        if self.banks != [Bank::Sha384] {
            refuse!(MalformedEvidence, "the log is not a CCEL, which has SHA-384 digests and no others");
        }
        if let Some(event) = self.events().find(|event| event.pcr != 0 && !RTMR_INDEXES.contains(&event.pcr)) {
            refuse!(
                MalformedEvidence,
                "the log is not a CCEL: record {} has the index {}, which is no RTMR's",
                event.number,
                event.pcr
            );
        }
        let mut values = self.replay(Bank::Sha384);
        Ok(RTMR_INDEXES.map(|index| values.remove(&index)))
    }

    fn initial_value(&self, pcr: u32, bank: Bank) -> Vec<u8> {
        let mut value = vec![0; bank.size()];
        if let (0, Some(last)) = (pcr, value.last_mut()) {
            *last = self.startup_locality();
        }
        value
    }
}

fn digest_sizes(header: &[u8]) -> Result<BTreeMap<u16, usize>, Refusal> {
    let mut header = Reader::new(header, "the firmware log's header");
    let (_class_and_version, count) = (header.take(8)?, header.le32()?);
    if !(1..=MAX_BANKS).contains(&count) {
        refuse!(MalformedEvidence, "the firmware log lists {count} hash algorithms");
    }
    let mut sizes = BTreeMap::new();
    for _ in 0..count {
        let (id, size) = (header.le16()?, usize::from(header.le16()?));
        if let Some(bank) = Bank::from_id(id).filter(|bank| bank.size() != size) {
            refuse!(MalformedEvidence, "the firmware log gives {} digests a size of {size} bytes", bank.name());
        }
        sizes.insert(id, size);
    }
    Ok(sizes)
}

fn digests<'a>(reader: &mut Reader<'a>, sizes: &BTreeMap<u16, usize>) -> Result<Vec<(Bank, &'a [u8])>, Refusal> {
    let count = reader.le32()?;
    if count > MAX_BANKS {
        refuse!(MalformedEvidence, "a record of the firmware log has {count} digests");
    }
    let mut digests = Vec::new();
    for _ in 0..count {
        let id = reader.le16()?;
        let Some(size) = sizes.get(&id) else {
            refuse!(MalformedEvidence, "the firmware log uses the undeclared algorithm {id:#06x}")
        };
        let digest = reader.take(*size)?;
        digests.extend(Bank::from_id(id).map(|bank| (bank, digest)));
    }
    Ok(digests)
}

/// Firmware may hand over its whole buffer, with zeros or 0xff after the last record.
fn padding_length(bytes: &[u8]) -> usize {
    let run = |filler| bytes.iter().rev().take_while(|byte| **byte == filler).count();
    run(0).max(run(0xff))
}
