//! The UEFI structures in events, read only to describe them.

use crate::Refusal;
use crate::reader::Reader;

const END_OF_PATH: u8 = 0x7f;
const NODE_HEADER_BYTES: usize = 4;
/// The ACPI IDs PNP0A03 and PNP0A08.
const PCI_ROOTS: [u32; 2] = [0x0a03_41d0, 0x0a08_41d0];

/// A UEFI_VARIABLE_DATA.
pub struct Variable<'a> {
    pub name: String,
    pub value: &'a [u8],
    /// Whether more bytes follow the value.
    pub padded: bool,
}

impl<'a> Variable<'a> {
    pub fn parse(data: &'a [u8]) -> Option<Self> {
        let mut reader = Reader::new(data.get(16..)?, "a variable");
        let name_length = usize::try_from(reader.le64().ok()?).ok()?.checked_mul(2)?;
        let value_length = usize::try_from(reader.le64().ok()?).ok()?;
        let (name, value) = (utf16(reader.take(name_length).ok()?), reader.take(value_length).ok()?);
        Some(Self { name, value, padded: !reader.rest().is_empty() })
    }

    /// The title of a `Boot####` entry.
    pub fn boot_option(&self) -> Option<String> {
        u16::from_str_radix(self.name.strip_prefix("Boot")?, 16).ok()?;
        Some(utf16(self.value.get(6..)?))
    }
}

/// Firmware writes UTF-16 or UTF-8, and the log does not say which.
pub fn decode_text(data: &[u8]) -> Option<String> {
    match data {
        [b' '..=b'~', 0, ..] => String::from_utf16(&units(data).collect::<Vec<_>>()).ok(),
        _ => String::from_utf8(data.to_vec()).ok(),
    }
}

/// Data that is text and nothing else.
pub fn text(data: &[u8]) -> Option<String> {
    let decoded = decode_text(data)?;
    let trimmed = decoded.trim_end_matches('\0').trim();
    let is_text = trimmed.chars().all(|c| !c.is_control() || c.is_whitespace());
    (is_text && !trimmed.is_empty()).then(|| trimmed.into())
}

/// The device path of a UEFI_IMAGE_LOAD_EVENT.
pub fn loaded_image(data: &[u8]) -> Option<String> {
    let size = u64::from_le_bytes(*data.get(8..)?.first_chunk()?);
    let mut reader = Reader::new(data.get(32..)?, "a device path");
    let mut nodes = Vec::new();
    while let Ok(Some(node)) = path_node(&mut reader) {
        nodes.push(node);
    }
    Some(if nodes.is_empty() { format!("an image of {size} bytes, loaded from memory") } else { nodes.join("/") })
}

/// A UEFI_GPT_DATA: the table's header, then the count of partitions.
pub fn partition_table(data: &[u8]) -> Option<String> {
    let (disk, count) = (*data.get(56..)?.first_chunk()?, u64::from_le_bytes(*data.get(92..)?.first_chunk()?));
    Some(format!("disk {} with {count} partitions", guid(disk)))
}

/// One node, much as the UEFI specification writes it.
fn path_node(path: &mut Reader) -> Result<Option<String>, Refusal> {
    let (kind, subtype, length) = (path.u8()?, path.u8()?, usize::from(path.le16()?));
    let Some(length) = length.checked_sub(NODE_HEADER_BYTES).filter(|_| kind != END_OF_PATH) else { return Ok(None) };
    let mut node = Reader::new(path.take(length)?, "a device path");
    Ok(Some(match (kind, subtype) {
        (1, 1) => {
            let [function, device] = node.array()?;
            format!("Pci({device:#x},{function:#x})")
        }
        (1, 4) => format!("VenHw({})", guid(node.array()?)),
        (2, 1) => match (node.le32()?, node.le32()?) {
            (id, unit) if PCI_ROOTS.contains(&id) => format!("PciRoot({unit:#x})"),
            (id, unit) => format!("Acpi({id:#x},{unit:#x})"),
        },
        (3, 2) => format!("Scsi({:#x},{:#x})", node.le16()?, node.le16()?),
        (3, 5) => format!("USB({:#x},{:#x})", node.u8()?, node.u8()?),
        (3, 11) => format!("MAC({})", hex::encode(node.take(6)?)),
        (3, 18) => format!("Sata({:#x})", node.le16()?),
        (3, 23) => format!("NVMe({:#x})", node.le32()?),
        (3, 24) => format!("Uri({})", String::from_utf8_lossy(node.rest())),
        (4, 1) => format!("HD({})", node.le32()?),
        (4, 2) => format!("CDROM({:#x})", node.le32()?),
        (4, 3) => format!("VenMedia({})", guid(node.array()?)),
        (4, 4) => utf16(node.rest()),
        (4, 6) => format!("FvFile({})", guid(node.array()?)),
        (4, 7) => format!("Fv({})", guid(node.array()?)),
        (4, 8) => {
            let _reserved = node.le32()?;
            format!("Offset({:#x},{:#x})", node.le64()?, node.le64()?)
        }
        _ => format!("Path({kind},{subtype})"),
    }))
}

/// The first three groups are little-endian.
fn guid(bytes: [u8; 16]) -> String {
    let [a, b, c, d, e, f, g, h, i, j, rest @ ..] = bytes;
    [[d, c, b, a].as_slice(), &[f, e], &[h, g], &[i, j], &rest].map(hex::encode).join("-")
}

/// The text up to the first NUL.
fn utf16(bytes: &[u8]) -> String {
    String::from_utf16_lossy(&units(bytes).take_while(|unit| *unit != 0).collect::<Vec<_>>())
}

fn units(bytes: &[u8]) -> impl Iterator<Item = u16> {
    bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes)
}
