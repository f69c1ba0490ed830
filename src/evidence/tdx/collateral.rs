//! Intel's signed word on which platforms and enclaves are current.

use std::time::SystemTime;

use ring::signature::ECDSA_P256_SHA256_FIXED;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::tcb::{EnclaveIdentity, TcbInfo};
use crate::evidence::pki::{Chain, check_dates};
use crate::evidence::{Bytes, Refusal, Roots, refuse};
use crate::model::text;

const SIGNER: &str = "Intel SGX TCB Signing";

/// The replies of Intel's provisioning service for one kind of platform. None of it is trusted as it comes.
#[derive(Clone, Debug, Default)]
pub struct Collateral {
    /// JSON, byte for byte as served.
    pub tcb_info: Vec<u8>,
    pub qe_identity: Vec<u8>,
    /// Certificates in DER, the signer's first.
    pub tcb_signing_chain: Vec<Vec<u8>>,
    /// In DER: the root's, and that of the PCK certificate's issuer.
    pub revocation_lists: Vec<Vec<u8>>,
}

/// Collateral that is Intel's, and current.
pub(super) struct Endorsed {
    pub tcb_info: TcbInfo,
    pub enclave: EnclaveIdentity,
    /// The lower of the two. Intel raises it each time it judges TCBs anew.
    pub evaluation: u32,
}

/// What both documents have.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header {
    id: String,
    version: u32,
    issue_date: String,
    next_update: String,
    tcb_evaluation_data_number: u32,
}

struct Document {
    what: &'static str,
    /// The reply's field that holds it.
    field: &'static str,
    id: &'static str,
    version: u32,
}

const TCB_INFO: Document = Document { what: "the TCB info", field: "tcbInfo", id: "TDX", version: 3 };
const QE_IDENTITY: Document = Document { what: "the QE identity", field: "enclaveIdentity", id: "TD_QE", version: 2 };

impl Collateral {
    pub(super) fn verify(&self, roots: &Roots, now: SystemTime) -> Result<Endorsed, Refusal> {
        let signer = self.chain("the TCB signing certificate", &self.tcb_signing_chain, roots, now)?;
        // Each platform's PCK has the same root, and must not judge its own TCB.
        if signer.issuers.len() != 1 || signer.common_name() != Some(SIGNER) {
            refuse!("the collateral's signer is not \"{SIGNER}\", directly under the root");
        }
        let (tcb_info, of_platform) = TCB_INFO.open(&self.tcb_info, &signer, now)?;
        let (enclave, of_enclave) = QE_IDENTITY.open(&self.qe_identity, &signer, now)?;
        Ok(Endorsed { tcb_info, enclave, evaluation: of_platform.min(of_enclave) })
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
            refuse!("the collateral has no revocation list from \"{}\"", text::one_line(&issuer.subject().to_string()));
        }
        Ok(chain)
    }
}

impl Document {
    /// Returns the content and its evaluation number.
    fn open<T: DeserializeOwned>(&self, reply: &[u8], signer: &Chain, now: SystemTime) -> Result<(T, u32), Refusal> {
        #[derive(Deserialize)]
        struct Signed {
            signature: Bytes<64>,
        }

        let what = self.what;
        let malformed = |cause: String| Refusal(format!("{what} is malformed: {}", text::one_line(&cause)));
        let unreadable = |cause: serde_json::Error| malformed(cause.to_string());
        let Signed { signature } = serde_json::from_slice(reply).map_err(unreadable)?;
        let signed = raw_object(reply, self.field).ok_or_else(|| malformed(format!("it has no {}", self.field)))?;
        if !signer.signed(&ECDSA_P256_SHA256_FIXED, signed, &signature.0) {
            refuse!("the signature of {what} is not Intel's; keep the file byte for byte as it was served");
        }
        let header: Header = serde_json::from_slice(signed).map_err(unreadable)?;
        if header.id != self.id || header.version != self.version {
            refuse!("{what} is version {} of {:?}, not {} of {:?}", header.version, header.id, self.version, self.id);
        }
        let time = |date| OffsetDateTime::parse(date, &Rfc3339).map_err(|cause| malformed(cause.to_string()));
        let (from, until) = (time(&header.issue_date)?, time(&header.next_update)?);
        check_dates(what, from.unix_timestamp(), until.unix_timestamp(), now)?;
        Ok((serde_json::from_slice(signed).map_err(unreadable)?, header.tcb_evaluation_data_number))
    }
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
