//! The firmware's log, in the crypto-agile format of the TCG PC Client specification.
//!
//! Only the digests are authenticated, and only once their replay equals a quoted PCR.

use std::collections::BTreeMap;

use ring::digest;

use super::reader::Reader;
use super::{Refusal, refuse};

/// Records of this type inform, and were never extended.
const EV_NO_ACTION: u32 = 3;
const SPEC_ID: &[u8] = b"Spec ID Event03\0";
const STARTUP_LOCALITY: &[u8] = b"StartupLocality\0";
/// More hash algorithms than the TCG has named.
const MAX_BANKS: u32 = 16;

/// A set of PCRs that share a hash algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Bank {
    Sha1,
    Sha256,
    Sha384,
    Sha512,
}

#[derive(Debug)]
pub struct EventLog<'a> {
    banks: Vec<Bank>,
    startup_locality: u8,
    events: Vec<Event<'a>>,
}

/// A record that was extended into a PCR.
#[derive(Debug)]
pub struct Event<'a> {
    pub pcr: u32,
    pub data: &'a [u8],
    digests: Vec<(Bank, &'a [u8])>,
}

impl<'a> EventLog<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Refusal> {
        let mut reader = Reader::new(bytes, "the firmware log");
        let sizes = digest_sizes(&mut reader)?;
        let banks = sizes.keys().copied().filter_map(Bank::from_id).collect();
        let mut log = Self { banks, startup_locality: 0, events: Vec::new() };
        let padding = padding_length(bytes);
        while reader.rest().len() > padding {
            let (pcr, kind) = (reader.le32()?, reader.le32()?);
            let digests = digests(&mut reader, &sizes)?;
            let length = reader.le32()?;
            let data = reader.take(length as usize)?;
            if kind != EV_NO_ACTION {
                log.events.push(Event { pcr, data, digests });
            } else if let (0, Some([locality])) = (pcr, data.strip_prefix(STARTUP_LOCALITY)) {
                log.startup_locality = *locality;
            }
        }
        Ok(log)
    }

    pub fn banks(&self) -> &[Bank] {
        &self.banks
    }

    pub fn events(&self) -> &[Event<'a>] {
        &self.events
    }

    /// The value of each PCR that the log extends in this bank.
    pub fn replay(&self, bank: Bank) -> BTreeMap<u32, Vec<u8>> {
        let mut pcrs = BTreeMap::new();
        for event in &self.events {
            let Some(measured) = event.digest(bank) else { continue };
            let value = pcrs.entry(event.pcr).or_insert_with(|| self.initial_value(event.pcr, bank));
            *value = digest::digest(bank.algorithm(), &[value, measured].concat()).as_ref().to_vec();
        }
        pcrs
    }

    fn initial_value(&self, pcr: u32, bank: Bank) -> Vec<u8> {
        let mut value = vec![0; bank.algorithm().output_len()];
        if let (0, Some(last)) = (pcr, value.last_mut()) {
            *last = self.startup_locality;
        }
        value
    }
}

impl<'a> Event<'a> {
    pub fn digest(&self, bank: Bank) -> Option<&'a [u8]> {
        self.digests.iter().find(|(other, _)| *other == bank).map(|(_, digest)| *digest)
    }
}

impl Bank {
    pub fn name(self) -> &'static str {
        match self {
            Self::Sha1 => "sha1",
            Self::Sha256 => "sha256",
            Self::Sha384 => "sha384",
            Self::Sha512 => "sha512",
        }
    }

    fn from_id(id: u16) -> Option<Self> {
        match id {
            0x04 => Some(Self::Sha1),
            0x0b => Some(Self::Sha256),
            0x0c => Some(Self::Sha384),
            0x0d => Some(Self::Sha512),
            _ => None,
        }
    }

    fn algorithm(self) -> &'static digest::Algorithm {
        match self {
            Self::Sha1 => &digest::SHA1_FOR_LEGACY_USE_ONLY,
            Self::Sha256 => &digest::SHA256,
            Self::Sha384 => &digest::SHA384,
            Self::Sha512 => &digest::SHA512,
        }
    }
}

/// Reads the first record, which keeps the old SHA-1 layout and lists each algorithm's digest size.
fn digest_sizes(reader: &mut Reader) -> Result<BTreeMap<u16, usize>, Refusal> {
    let (_pcr, kind, _sha1) = (reader.le32()?, reader.le32()?, reader.take(20)?);
    let length = reader.le32()?;
    let (EV_NO_ACTION, Some(header)) = (kind, reader.take(length as usize)?.strip_prefix(SPEC_ID)) else {
        refuse!("the firmware log is not in the crypto-agile format of TPM 2.0");
    };
    let mut header = Reader::new(header, "the firmware log's header");
    let (_class_and_version, count) = (header.take(8)?, header.le32()?);
    if !(1..=MAX_BANKS).contains(&count) {
        refuse!("the firmware log lists {count} hash algorithms");
    }
    let mut sizes = BTreeMap::new();
    for _ in 0..count {
        let (id, size) = (header.le16()?, usize::from(header.le16()?));
        if let Some(bank) = Bank::from_id(id).filter(|bank| bank.algorithm().output_len() != size) {
            refuse!("the firmware log gives {} digests a size of {size} bytes", bank.name());
        }
        sizes.insert(id, size);
    }
    Ok(sizes)
}

fn digests<'a>(reader: &mut Reader<'a>, sizes: &BTreeMap<u16, usize>) -> Result<Vec<(Bank, &'a [u8])>, Refusal> {
    let count = reader.le32()?;
    if count > MAX_BANKS {
        refuse!("a record of the firmware log has {count} digests");
    }
    let mut digests = Vec::new();
    for _ in 0..count {
        let id = reader.le16()?;
        let Some(size) = sizes.get(&id) else { refuse!("the firmware log uses the undeclared algorithm {id:#06x}") };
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
