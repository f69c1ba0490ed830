//! The certificates that a SEV-SNP host hands to its guests, as AMD's GHCB specification lays them out.

use cairn_model::Invalid;

use super::Collateral;
use crate::Refusal;
use crate::reader::Reader;

/// GUIDs, in the order in which they are written.
const VCEK: u128 = 0x63da758d_e664_4564_adc5_f4b93be8accd;
const VLEK: u128 = 0xa8074bc2_a25a_483e_aae6_39c045a0b8a1;
const REVOCATION_LIST: u128 = 0x92f81bc3_5811_4d3d_97ff_d19f88dc67ea;
const MAX_ENTRIES: usize = 32;

impl Collateral {
    /// Takes the VCEK or VLEK and any revocation list, and never an issuer. A host may leave the table empty.
    pub fn from_certificate_table(auxblob: &[u8]) -> Result<Self, Invalid> {
        let (mut found, mut reader) = (Self::default(), Reader::new(auxblob, "the host's certificate table"));
        if auxblob.iter().all(|byte| *byte == 0) {
            return Ok(found);
        }
        for _ in 0..=MAX_ENTRIES {
            let (guid, offset, length) = entry(&mut reader).map_err(|refusal| Invalid(refusal.cause))?;
            let content = auxblob.get(offset..).and_then(|rest| rest.get(..length));
            let content = content.ok_or_else(|| Invalid("it points past the table's end".into()));
            let taken = match guid {
                0 => return Ok(found),
                _ if length == 0 => Ok(()),
                VCEK | VLEK => content.and_then(|content| found.add_amd_certificate(content)),
                REVOCATION_LIST => content.and_then(|content| found.add_amd_revocation_list(content)),
                _ => Ok(()),
            };
            taken.map_err(|cause| Invalid(format!("entry {guid:032x} of the host's certificate table: {cause}")))?;
        }
        Err(Invalid(format!("the host's certificate table has more than {MAX_ENTRIES} entries")))
    }
}

fn entry(reader: &mut Reader) -> Result<(u128, usize, usize), Refusal> {
    Ok((u128::from_be_bytes(reader.array()?), reader.le32()? as usize, reader.le32()? as usize))
}
