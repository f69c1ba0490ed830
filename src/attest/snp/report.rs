//! The attestation report, as AMD's SEV-SNP firmware ABI lays it out. Later versions fill reserved bytes.

use serde::Serialize;

use super::{Product, Tcb};
use crate::reader::Reader;
use crate::{Bytes, Measurement, Refusal, refuse};

const REPORT_BYTES: usize = 1184;
const SIGNED_BYTES: usize = 0x2a0;
const ECDSA_P384_SHA384: u32 = 1;
/// Bits of the guest policy.
const SMT: u64 = 1 << 16;
const MIGRATION_AGENT: u64 = 1 << 18;
const DEBUG: u64 = 1 << 19;

/// The signed fields of a report. Serialising it shows all of them.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// At least 2. A later version than this release knows is read as far as it is known.
    pub version: u32,
    pub(crate) guest_svn: u32,
    pub(crate) guest_policy: u64,
    pub(crate) debug: bool,
    pub(crate) migration_agent: bool,
    pub(crate) smt_allowed: bool,
    pub(crate) family_id: Bytes<16>,
    pub(crate) image_id: Bytes<16>,
    pub(crate) vmpl: u32,
    pub(crate) platform_info: u64,
    pub(crate) signing_key: SigningKey,
    /// What the guest asked to have signed.
    pub report_data: Bytes<64>,
    /// Of the guest's memory at launch.
    pub measurement: Measurement,
    /// What the host gave the guest at launch.
    pub host_data: Bytes<32>,
    /// Zero without an ID block.
    pub(crate) id_key_digest: Measurement,
    pub(crate) author_key_digest: Measurement,
    /// Names the guest until it is powered off.
    pub(crate) report_id: Bytes<32>,
    /// Zero if the host masks it.
    pub chip_id: Bytes<64>,
    pub(crate) current_tcb: Tcb,
    /// The one that the signing key was derived for.
    pub reported_tcb: Tcb,
    pub(crate) committed_tcb: Tcb,
    pub(crate) launch_tcb: Tcb,
    pub(crate) current_firmware: String,
    /// From version 3.
    pub(crate) cpuid: Option<Cpuid>,
    /// From version 5.
    pub(crate) launch_mit_vector: Option<u64>,
    pub(crate) current_mit_vector: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum SigningKey {
    /// One chip's.
    Vcek,
    /// Shared by a cloud provider's machines.
    Vlek,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Cpuid {
    pub family: u8,
    pub model: u8,
    pub stepping: u8,
}

/// The signed bytes as they came, and the signature as big-endian r and s.
pub(super) fn split(bytes: &[u8]) -> Result<(&[u8], Vec<u8>), Refusal> {
    if bytes.len() < REPORT_BYTES {
        refuse!(MalformedEvidence, "the SEV-SNP report is cut short: it has {} bytes, not {REPORT_BYTES}", bytes.len());
    }
    let mut reader = Reader::new(bytes, "the SEV-SNP report");
    let (signed, mut signature) = (reader.take(SIGNED_BYTES)?, Vec::new());
    for _ in ["r", "s"] {
        signature.extend(reader.take(48)?.iter().rev());
        if reader.array()? != [0; 24] {
            refuse!(MalformedEvidence, "the SEV-SNP report's signature is too long for P-384");
        }
    }
    Ok((signed, signature))
}

impl Report {
    pub(super) fn parse(signed: &[u8], product: Product) -> Result<Self, Refusal> {
        let report = Reader::new(signed, "the SEV-SNP report");
        let version @ 2.. = report.at(0).le32()? else {
            refuse!(Unsupported, "the SEV-SNP report is older than version 2")
        };
        if report.at(0x34).le32()? != ECDSA_P384_SHA384 {
            refuse!(Unsupported, "the SEV-SNP report names another algorithm than ECDSA with P-384");
        }
        let guest_policy = report.at(0x08).le64()?;
        let [family, model, stepping] = report.at(0x188).array()?;
        let [build, minor, major] = report.at(0x1e8).array()?;
        Ok(Self {
            version,
            guest_svn: report.at(0x04).le32()?,
            guest_policy,
            debug: guest_policy & DEBUG != 0,
            migration_agent: guest_policy & MIGRATION_AGENT != 0,
            smt_allowed: guest_policy & SMT != 0,
            family_id: report.at(0x10).bytes()?,
            image_id: report.at(0x20).bytes()?,
            vmpl: report.at(0x30).le32()?,
            current_tcb: product.tcb(report.at(0x38).array()?),
            platform_info: report.at(0x40).le64()?,
            signing_key: match report.at(0x48).le64()? >> 2 & 7 {
                0 => SigningKey::Vcek,
                1 => SigningKey::Vlek,
                _ => refuse!(MalformedEvidence, "the SEV-SNP report names neither a VCEK nor a VLEK as its signer"),
            },
            report_data: report.at(0x50).bytes()?,
            measurement: report.at(0x90).bytes()?,
            host_data: report.at(0xc0).bytes()?,
            id_key_digest: report.at(0xe0).bytes()?,
            author_key_digest: report.at(0x110).bytes()?,
            report_id: report.at(0x140).bytes()?,
            reported_tcb: product.tcb(report.at(0x180).array()?),
            cpuid: (version >= 3).then_some(Cpuid { family, model, stepping }),
            chip_id: report.at(0x1a0).bytes()?,
            committed_tcb: product.tcb(report.at(0x1e0).array()?),
            current_firmware: format!("{major}.{minor}.{build}"),
            launch_tcb: product.tcb(report.at(0x1f0).array()?),
            launch_mit_vector: (version >= 5).then_some(report.at(0x1f8).le64()?),
            current_mit_vector: (version >= 5).then_some(report.at(0x200).le64()?),
        })
    }

    /// A report that is only parsed, and the products that it may be from. It is read as the first one's.
    pub(crate) fn claimed(bytes: &[u8]) -> Result<(Self, &'static [Product]), Refusal> {
        let (signed, _) = split(bytes)?;
        let Self { cpuid, chip_id: Bytes(chip), .. } = Self::parse(signed, Product::Milan)?;
        let (start, rest) = chip.split_at(Product::Turin.chip_bytes());
        let is_short = start.iter().any(|byte| *byte != 0) && rest.iter().all(|byte| *byte == 0);
        let products: &[Product] = match cpuid {
            Some(Cpuid { family: 0x19, model: ..0x10, .. }) => &[Product::Milan],
            Some(Cpuid { family: 0x19, .. }) => &[Product::Genoa],
            Some(Cpuid { family: 0x1a, model: ..0x20, .. }) => &[Product::Turin],
            None | Some(Cpuid { family: 0, .. }) if is_short => &[Product::Turin],
            None | Some(Cpuid { family: 0, .. }) => &[Product::Milan, Product::Genoa],
            Some(Cpuid { family, model, .. }) => refuse!(
                Unsupported,
                "this release does not know AMD's processors of family {family:#x} and model {model:#x}"
            ),
        };
        Ok((Self::parse(signed, products[0])?, products))
    }
}
