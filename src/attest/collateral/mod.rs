//! What vendors sign about their hardware, as it travels with evidence and rests in a policy.

pub(super) mod encoding;
mod items;
mod wanted;

use std::time::SystemTime;

use cairn_model::Invalid;
use serde::{Deserialize, Serialize};

use super::cloud::azure;
use super::pki::{ListFacts, keep_newer, keep_newer_list};
use super::reader::Reader;
pub use super::snp::choose::verify_snp;
pub use super::tdx::choose::verify_tdx;
use super::{HardwarePolicy, Refusal, Roots, parse_certificates, parse_revocation_list, snp, tdx};
pub use items::Item;
pub use wanted::{PckCa, Wanted};

/// GUIDs of a host's certificate table, in the order in which they are written.
const VCEK: u128 = 0x63da758d_e664_4564_adc5_f4b93be8accd;
const VLEK: u128 = 0xa8074bc2_a25a_483e_aae6_39c045a0b8a1;
const REVOCATION_LIST: u128 = 0x92f81bc3_5811_4d3d_97ff_d19f88dc67ea;
const MAX_ENTRIES: usize = 32;

/// Public items, none of which is trusted for being here.
#[derive(Clone, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Collateral {
    /// VCEKs and VLEKs in DER.
    #[prost(bytes = "vec", repeated, tag = "1")]
    #[serde(with = "encoding::many", skip_serializing_if = "Vec::is_empty")]
    pub amd_certificates: Vec<Vec<u8>>,
    /// In DER, one for each of AMD's roots.
    #[prost(bytes = "vec", repeated, tag = "2")]
    #[serde(with = "encoding::many", skip_serializing_if = "Vec::is_empty")]
    pub amd_revocation_lists: Vec<Vec<u8>>,
    /// One set for each FMSPC.
    #[prost(message, repeated, tag = "3")]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub intel: Vec<tdx::Collateral>,
}

/// Why hardware's evidence did not pass.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unverified {
    /// The evidence was judged, and is not accepted.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// No current item of the vendor's is at hand, so nothing is known against the machine.
    #[error(transparent)]
    Lacking(Refusal),
}

impl From<Unverified> for Refusal {
    fn from(unverified: Unverified) -> Self {
        let (Unverified::Refused(refusal) | Unverified::Lacking(refusal)) = unverified;
        refusal
    }
}

/// Verifies the report of Azure's paravisor by [`verify_snp`] or [`verify_tdx`]. On SEV-SNP, `quote` is not read.
pub fn verify_azure(
    report: &[u8],
    quote: &[u8],
    cached: &Collateral,
    presented: &Collateral,
    roots: &Roots,
    policy: &HardwarePolicy,
    now: SystemTime,
) -> Result<azure::Verified, Unverified> {
    azure::verify_by(
        report,
        policy,
        |report, policy| verify_snp(report, cached, presented, roots, policy, now),
        |policy| verify_tdx(quote, cached, presented, roots, policy, now),
    )
}

impl Collateral {
    /// A full cache of either vendor's takes under half of a policy's bytes.
    pub(crate) const MAX_AMD_CERTIFICATES: usize = 256;
    /// A verifier looks at no more of Intel's sets.
    pub const MAX_INTEL_SETS: usize = 16;
    /// Of AMD's, and in each of Intel's sets.
    pub const MAX_LISTS: usize = 8;
    /// The longest certificate, list or document.
    pub const MAX_ITEM_BYTES: usize = 64 * 1024;
    /// A host that has been updated has had a few keys.
    const MAX_PRESENTED: usize = 3;

    /// Reads the certificates that a SEV-SNP host hands to its guests, as AMD's GHCB specification lays them out.
    /// Takes the VCEK or VLEK and any revocation list, and never an issuer. A host may leave the table empty.
    pub fn from_certificate_table(auxblob: &[u8]) -> Result<Self, Invalid> {
        let (mut found, mut reader) = (Self::default(), Reader::new(auxblob, "the host's certificate table"));
        if auxblob.iter().all(|byte| *byte == 0) {
            return Ok(found);
        }
        for _ in 0..=MAX_ENTRIES {
            let (guid, offset, length) = table_entry(&mut reader).map_err(|refusal| Invalid(refusal.cause))?;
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

    /// Whether it has no item of either vendor's.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// The last few items. One machine needs no more, and each that a peer sends costs a verification.
    pub(super) fn for_one_machine(&self) -> Self {
        fn last<T: Clone>(items: &[T]) -> Vec<T> {
            items.rchunks(Collateral::MAX_PRESENTED).next().unwrap_or_default().to_vec()
        }
        Self {
            amd_certificates: last(&self.amd_certificates),
            amd_revocation_lists: last(&self.amd_revocation_lists),
            intel: last(&self.intel),
        }
    }

    /// Keeps the newer of two items for the same thing, and past a limit drops what came first.
    ///
    /// It believes the items' dates, so [`Self::check_signatures`] must pass on a stranger's before they meet a cache.
    pub fn merge(&mut self, other: Self) {
        for der in other.amd_certificates {
            self.keep_newer_key(der);
        }
        for der in other.amd_revocation_lists {
            keep_newer_list(&mut self.amd_revocation_lists, der);
        }
        for set in other.intel {
            let Some(fmspc) = set.fmspc() else { continue };
            match self.intel.iter_mut().find(|held| held.fmspc() == Some(fmspc)) {
                Some(held) => held.merge(set),
                None => self.intel.push(set),
            }
        }
        self.trim();
    }

    /// Takes a VCEK or VLEK in DER or PEM, and passes over any issuers that come with it.
    pub fn add_amd_certificate(&mut self, der: impl AsRef<[u8]>) -> Result<(), Invalid> {
        let key = parse_certificates(bounded(der.as_ref())?)?.into_iter().find(|der| snp::KeyFacts::read(der).is_ok());
        self.keep_newer_key(key.ok_or_else(|| Invalid("this certificate is not a VCEK or VLEK".into()))?);
        self.trim();
        Ok(())
    }

    /// Takes a list in DER or PEM, unverified, and keeps the newest of each issuer.
    pub fn add_amd_revocation_list(&mut self, der: impl AsRef<[u8]>) -> Result<(), Invalid> {
        let list = parse_revocation_list(bounded(der.as_ref())?)?;
        if ListFacts::read(&list).is_none() {
            return Err(Invalid("this revocation list is malformed, or does not say when it expires".into()));
        }
        keep_newer_list(&mut self.amd_revocation_lists, list);
        self.trim();
        Ok(())
    }

    /// Refuses more items than a verifier looks at.
    pub(crate) fn check_bounds(&self) -> Result<(), Invalid> {
        let lists =
            self.intel.iter().map(|set| ("intel.revocation_lists", set.revocation_lists.len(), Self::MAX_LISTS));
        let counts = [
            ("amd_certificates", self.amd_certificates.len(), Self::MAX_AMD_CERTIFICATES),
            ("amd_revocation_lists", self.amd_revocation_lists.len(), Self::MAX_LISTS),
            ("intel", self.intel.len(), Self::MAX_INTEL_SETS),
        ];
        match counts.into_iter().chain(lists).find(|(_, count, limit)| count > limit) {
            Some((key, _, limit)) => {
                Err(Invalid(format!("collateral.{key} has more than {limit} entries; delete some")))
            }
            None => Ok(()),
        }
    }

    fn keep_newer_key(&mut self, der: Vec<u8>) {
        let facts = |der: &[u8]| snp::KeyFacts::read(der).ok().map(|key| (key.public_key, key.issued));
        keep_newer(&mut self.amd_certificates, der, facts);
    }

    fn trim(&mut self) {
        keep_last(&mut self.amd_certificates, Self::MAX_AMD_CERTIFICATES);
        keep_last(&mut self.amd_revocation_lists, Self::MAX_LISTS);
        keep_last(&mut self.intel, Self::MAX_INTEL_SETS);
        self.intel.iter_mut().for_each(|set| keep_last(&mut set.revocation_lists, Self::MAX_LISTS));
    }
}

fn table_entry(reader: &mut Reader) -> Result<(u128, usize, usize), Refusal> {
    Ok((u128::from_be_bytes(reader.array()?), reader.le32()? as usize, reader.le32()? as usize))
}

fn bounded(item: &[u8]) -> Result<&[u8], Invalid> {
    if item.len() > Collateral::MAX_ITEM_BYTES {
        return Err(Invalid(format!("an item of collateral has at most {} bytes", Collateral::MAX_ITEM_BYTES)));
    }
    Ok(item)
}

fn keep_last<T>(items: &mut Vec<T>, limit: usize) {
    items.drain(..items.len().saturating_sub(limit));
}
