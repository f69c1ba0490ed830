//! One record of a log, and what its data says.

use cairn_model::text;

use super::uefi::{self, Variable};
use super::{Bank, kind};
use crate::reader::Reader;

/// GRUB logs these before a text, and hashes the text alone. Distributions' patches differ.
const GRUB_PREFIXES: [&[u8]; 5] =
    [b"grub_cmd: ", b"kernel_cmdline: ", b"module_cmdline: ", b"grub_cmd ", b"grub_kernel_cmdline "];
/// Data that is not text is shown in hex up to this length.
const SHORT_DATA: usize = 16;

/// One record of an [`EventLog`](super::EventLog).
#[derive(Debug)]
pub struct Event<'a> {
    /// Its place in the log, from 0.
    pub number: usize,
    /// In a CCEL, one more than the RTMR's number.
    pub pcr: u32,
    /// The log's own claim, unless [`Self::data_matches`].
    pub data: &'a [u8],
    pub(super) kind: u32,
    pub(super) digests: Vec<(Bank, &'a [u8])>,
}

impl<'a> Event<'a> {
    /// What was extended in this bank, if the record has it.
    pub fn digest(&self, bank: Bank) -> Option<&'a [u8]> {
        self.digests.iter().find(|(other, _)| *other == bank).map(|(_, digest)| *digest)
    }

    /// False for a record that only informs.
    pub fn is_extended(&self) -> bool {
        self.kind != kind::NO_ACTION
    }

    /// Such as `EV_SEPARATOR`. No digest covers the type.
    pub fn type_name(&self) -> String {
        kind::name(self.kind)
    }

    /// One short line that a terminal may show: a variable's name, a device path, a text.
    /// It is the log's own claim, unless [`Self::data_matches`].
    pub fn description(&self) -> String {
        let decoded = self.decode().or_else(|| uefi::text(self.data));
        text::one_line(&decoded.unwrap_or_else(|| summary(self.data)))
    }

    /// Whether the digests are those of the data. `None` where they stand for something else, such as a file.
    pub fn data_matches(&self) -> Option<bool> {
        if !self.is_extended() || self.digests.is_empty() {
            return None;
        }
        let hashed = |bytes: &[u8]| self.digests.iter().all(|(bank, digest)| bank.hash(bytes) == *digest);
        if hashed(self.data) {
            return Some(true);
        }
        match self.kind {
            // For this type, much firmware hashes the value without the name.
            kind::EFI_VARIABLE_BOOT => Some(Variable::parse(self.data).is_some_and(|variable| hashed(variable.value))),
            // Old releases of shim log a byte of padding more than they hash.
            kind::EFI_VARIABLE_AUTHORITY => {
                let padded = Variable::parse(self.data).is_some_and(|variable| variable.padded);
                Some(padded && self.data.split_last().is_some_and(|(_, shorter)| hashed(shorter)))
            }
            kind::IPL => {
                let logged = GRUB_PREFIXES.iter().find_map(|prefix| self.data.strip_prefix(*prefix))?;
                Some(hashed(logged) || logged.strip_suffix(&[0]).is_some_and(hashed))
            }
            kind::SEPARATOR
            | kind::ACTION
            | kind::S_CRTM_VERSION
            | kind::OMIT_BOOT_DEVICE_EVENTS
            | kind::EFI_ACTION
            | kind::EFI_GPT_EVENT
            | kind::EFI_VARIABLE_DRIVER_CONFIG
            | kind::EFI_VARIABLE_BOOT2 => Some(false),
            _ => None,
        }
    }

    fn decode(&self) -> Option<String> {
        let mut reader = Reader::new(self.data, "an event");
        match self.kind {
            kind::EFI_VARIABLE_DRIVER_CONFIG
            | kind::EFI_VARIABLE_BOOT
            | kind::EFI_VARIABLE_BOOT2
            | kind::EFI_VARIABLE_AUTHORITY => {
                let variable = Variable::parse(self.data)?;
                let value = variable.boot_option().unwrap_or_else(|| summary(variable.value));
                Some(format!("{}: {value}", variable.name))
            }
            kind::EFI_BOOT_SERVICES_APPLICATION
            | kind::EFI_BOOT_SERVICES_DRIVER
            | kind::EFI_RUNTIME_SERVICES_DRIVER => uefi::loaded_image(self.data),
            kind::EFI_GPT_EVENT | kind::EFI_GPT_EVENT2 => uefi::partition_table(self.data),
            kind::EFI_PLATFORM_FIRMWARE_BLOB => {
                let (address, length) = (reader.le64().ok()?, reader.le64().ok()?);
                Some(format!("{length} bytes of firmware at {address:#x}"))
            }
            kind::EFI_PLATFORM_FIRMWARE_BLOB2 | kind::EFI_HANDOFF_TABLES2 | kind::POST_CODE2 => {
                let length = reader.u8().ok()?;
                uefi::text(reader.take(length.into()).ok()?)
            }
            kind::EVENT_TAG => {
                let (_tag, content) = (reader.le32().ok()?, reader.le32_sized().ok()?);
                uefi::text(content)
            }
            // These start with a signature of 16 bytes.
            kind::NO_ACTION | kind::NONHOST_INFO => uefi::text(reader.take(16).ok()?),
            _ => None,
        }
    }
}

fn summary(data: &[u8]) -> String {
    match data.len() {
        0 => "empty".into(),
        1..=SHORT_DATA => hex::encode(data),
        length => format!("{length} bytes"),
    }
}
