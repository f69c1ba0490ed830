//! Intel's signed word on which platforms and enclaves are current.

use std::fmt;
use std::time::SystemTime;

use cairn_model::text;
use ring::signature::ECDSA_P256_SHA256_FIXED;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::Platform;
use crate::collateral::encoding;
use crate::pki::{
    Chain, ListFacts, check_dates, check_list_signature, common_name, date, keep_newer_list, system_time,
};
use crate::{Bytes, Refusal, Roots, refusal, refuse};

const SIGNER: &str = "Intel SGX TCB Signing";
const SIGNER_IN_WORDS: &str = "the TCB signing certificate";

/// The replies of Intel's provisioning service for one kind of platform. None of it is trusted as it comes.
#[derive(Clone, PartialEq, Eq, prost::Message, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Collateral {
    /// JSON, byte for byte as served.
    #[prost(bytes = "vec", tag = "1")]
    #[serde(with = "encoding::one")]
    pub tcb_info: Vec<u8>,
    /// JSON, byte for byte as served.
    #[prost(bytes = "vec", tag = "2")]
    #[serde(with = "encoding::one")]
    pub qe_identity: Vec<u8>,
    /// Certificates in DER, the signer's first.
    #[prost(bytes = "vec", repeated, tag = "3")]
    #[serde(with = "encoding::many")]
    pub tcb_signing_chain: Vec<Vec<u8>>,
    /// In DER: the root's, and that of the PCK certificate's issuer.
    #[prost(bytes = "vec", repeated, tag = "4")]
    #[serde(with = "encoding::many")]
    pub revocation_lists: Vec<Vec<u8>>,
}

/// Orders documents. Intel serves an older, kinder evaluation beside the newest, so the date comes second.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Edition {
    /// Intel raises it each time it judges TCBs anew.
    pub evaluation: u32,
    /// Unix time.
    pub issued: i64,
}

/// What both documents have, and the platform that a TCB info is for.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header {
    id: String,
    version: u32,
    #[serde(deserialize_with = "written_time")]
    issue_date: i64,
    #[serde(deserialize_with = "written_time")]
    next_update: i64,
    tcb_evaluation_data_number: u32,
    fmspc: Option<Bytes<6>>,
    pce_id: Option<Bytes<2>>,
}

pub(super) struct Document {
    pub what: &'static str,
    reply: fn(&Collateral) -> &[u8],
    /// The reply's field that holds it.
    field: &'static str,
    id: &'static str,
    version: u32,
}

pub(super) const TCB_INFO: Document =
    Document { what: "the TCB info", reply: |set| &set.tcb_info, field: "tcbInfo", id: "TDX", version: 3 };
pub(super) const QE_IDENTITY: Document = Document {
    what: "the QE identity",
    reply: |set| &set.qe_identity,
    field: "enclaveIdentity",
    id: "TD_QE",
    version: 2,
};

impl Collateral {
    /// Unverified.
    pub fn fmspc(&self) -> Option<Bytes<6>> {
        TCB_INFO.header(self).ok()?.fmspc
    }

    /// The Unix time at which the first of its parts expires, by their own word.
    pub(crate) fn expires(&self) -> Option<i64> {
        let documents = [TCB_INFO.header(self).ok()?.next_update, QE_IDENTITY.header(self).ok()?.next_update];
        self.revocation_lists.iter().filter_map(|der| Some(ListFacts::read(der)?.expires)).chain(documents).min()
    }

    /// Takes each part of a set for the same FMSPC that is newer, by its own word.
    pub(crate) fn merge(&mut self, other: Self) {
        let edition = |document: &Document, set: &Self| document.header(set).ok().map(|header| header.edition());
        let [tcb_info, qe_identity] = [TCB_INFO, QE_IDENTITY].map(|it| edition(&it, &other) > edition(&it, self));
        // A set has one signer, so under a new one both documents change together.
        let same_signer = self.tcb_signing_chain.first() == other.tcb_signing_chain.first();
        if (same_signer && qe_identity) || (!same_signer && tcb_info) {
            self.qe_identity = other.qe_identity;
        }
        if tcb_info {
            (self.tcb_info, self.tcb_signing_chain) = (other.tcb_info, other.tcb_signing_chain);
        }
        for der in other.revocation_lists {
            keep_newer_list(&mut self.revocation_lists, der);
        }
    }

    /// The issuer of a revocation list must be the root, or be in the signing chain.
    pub(crate) fn check_signatures(&self, roots: &Roots, now: SystemTime) -> Result<(), Refusal> {
        let lists: Vec<_> = self.revocation_lists.iter().collect();
        for document in [TCB_INFO, QE_IDENTITY] {
            document.authenticate(self, &lists, roots, now)?;
        }
        lists.iter().try_for_each(|der| check_list_signature(der, &roots.intel, &self.tcb_signing_chain))
    }

    /// A chain to Intel's root, with a revocation list from every issuer.
    pub(super) fn chain<'a>(
        &self,
        what: &'static str,
        sent: &'a [Vec<u8>],
        roots: &'a Roots,
        now: SystemTime,
    ) -> Result<Chain<'a>, Refusal> {
        let chain = Chain::verify(what, sent, &roots.intel, None, now)?;
        let covered = chain.check_revocation(&self.revocation_lists, now)?;
        if let Some((issuer, _)) = chain.issuers.iter().zip(covered).find(|(_, covered)| !covered) {
            let issuer = text::one_line(&issuer.subject().to_string());
            refuse!(MissingCollateral, "the collateral has no revocation list from \"{issuer}\"");
        }
        Ok(chain)
    }
}

impl Document {
    /// Returns the content and its evaluation number, if it is Intel's and current.
    pub fn open<T: DeserializeOwned>(
        &self,
        set: &Collateral,
        roots: &Roots,
        now: SystemTime,
    ) -> Result<(T, u32), Refusal> {
        let signer = set.chain(SIGNER_IN_WORDS, &set.tcb_signing_chain, roots, now)?;
        let header = self.check_signature(set, &signer)?;
        check_dates(self.what, header.issue_date, header.next_update, now)?;
        Ok((self.parse(self.signed(set)?)?, header.tcb_evaluation_data_number))
    }

    /// Checks that it is Intel's, however old. Returns also when it or its signer expires.
    pub fn authenticate(
        &self,
        set: &Collateral,
        lists: &[&Vec<u8>],
        roots: &Roots,
        now: SystemTime,
    ) -> Result<(Edition, i64), Refusal> {
        let at = |time| Chain::verify(SIGNER_IN_WORDS, &set.tcb_signing_chain, &roots.intel, None, time);
        let signer = at(now).or_else(|_| at(system_time(self.header(set)?.issue_date)))?;
        signer.current_lists(lists, now)?;
        let header = self.check_signature(set, &signer)?;
        Ok((header.edition(), header.next_update.min(signer.leaf.validity().not_after.timestamp())))
    }

    /// Unverified.
    fn header(&self, set: &Collateral) -> Result<Header, Refusal> {
        self.parse(self.signed(set)?)
    }

    /// By its own word. A QE identity is for every platform.
    pub fn is_for(&self, set: &Collateral, platform: &Platform) -> bool {
        self.header(set).is_ok_and(|Header { fmspc, pce_id, .. }| {
            fmspc.is_none_or(|fmspc| fmspc == platform.fmspc) && pce_id.is_none_or(|id| id == platform.pce_id)
        })
    }

    fn check_signature(&self, set: &Collateral, signer: &Chain) -> Result<Header, Refusal> {
        #[derive(Deserialize)]
        struct Signed {
            signature: String,
        }

        // Each platform's PCK has the same root, and must not judge its own TCB.
        if signer.issuers.len() != 1 || common_name(signer.leaf.subject()) != SIGNER {
            refuse!(UntrustedCertificate, "the collateral's signer is not \"{SIGNER}\", directly under the root");
        }
        let (what, Signed { signature }) = (self.what, self.parse((self.reply)(set))?);
        let signature = Bytes::<64>::from_plain_hex(&signature).map_err(|cause| self.malformed(&cause.to_string()))?;
        if !signer.signed(&ECDSA_P256_SHA256_FIXED, self.signed(set)?, &signature.0) {
            refuse!(
                BadSignature,
                "the signature of {what} is not Intel's; keep the file byte for byte as it was served"
            );
        }
        let header = self.header(set)?;
        let Header { id, version, .. } = &header;
        if id != self.id || *version != self.version {
            refuse!(Unsupported, "{what} is version {version} of {id:?}, not {} of {:?}", self.version, self.id);
        }
        Ok(header)
    }

    fn signed<'a>(&self, set: &'a Collateral) -> Result<&'a [u8], Refusal> {
        raw_object((self.reply)(set), self.field).ok_or_else(|| self.malformed(&format!("it has no {}", self.field)))
    }

    fn parse<T: DeserializeOwned>(&self, json: &[u8]) -> Result<T, Refusal> {
        serde_json::from_slice(json).map_err(|cause| self.malformed(&cause.to_string()))
    }

    fn malformed(&self, cause: &str) -> Refusal {
        refusal!(MalformedEvidence, "{} is malformed: {}", self.what, text::one_line(cause))
    }
}

impl Header {
    fn edition(&self) -> Edition {
        Edition { evaluation: self.tcb_evaluation_data_number, issued: self.issue_date }
    }
}

impl fmt::Display for Edition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "evaluation {} and {}", self.evaluation, date(self.issued))
    }
}

fn written_time<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<i64, D::Error> {
    let time = OffsetDateTime::parse(&String::deserialize(deserializer)?, &Rfc3339);
    time.map(OffsetDateTime::unix_timestamp).map_err(serde::de::Error::custom)
}

/// The bytes of the object after a field's name. Only they are verified and only they are read, so nothing around
/// them can mislead.
fn raw_object<'a>(reply: &'a [u8], field: &str) -> Option<&'a [u8]> {
    let after = &reply[reply.windows(field.len()).position(|window| window == field.as_bytes())?..];
    let object = &after[after.iter().position(|byte| *byte == b'{')?..];
    let mut values = serde_json::Deserializer::from_slice(object).into_iter::<IgnoredAny>();
    values.next()?.ok()?;
    object.get(..values.byte_offset())
}
