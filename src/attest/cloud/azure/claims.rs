//! The report that Azure's paravisor leaves in its virtual TPM: a hardware report, and claims in JSON.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use cairn_model::text;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::reader::Reader;
use crate::tpm::Key;
use crate::{Bank, Bytes, Refusal, refusal, refuse};

const SIGNATURE: [u8; 4] = *b"HCLA";
const HARDWARE_REPORT_BYTES: usize = 1184;
pub(super) const SNP: u32 = 2;
pub(super) const TDX: u32 = 4;

/// Nothing here is signed but the hardware report, and through its report data the claims.
pub(super) struct Envelope<'a> {
    /// [`SNP`] or [`TDX`].
    pub kind: u32,
    /// On TDX, a report that only its own machine can verify.
    pub hardware_report: &'a [u8],
    hash: Bank,
    claims: &'a [u8],
}

pub(super) struct Claims {
    pub attestation_key: Key,
    pub vm_id: String,
    pub vm_configuration: Map<String, Value>,
    pub user_data: Option<Bytes<64>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Written {
    keys: Vec<WebKey>,
    vm_configuration: Map<String, Value>,
    user_data: Option<String>,
}

#[derive(Deserialize)]
struct WebKey {
    kid: String,
    n: Option<String>,
    e: Option<String>,
}

impl<'a> Envelope<'a> {
    /// Bytes after the claims are ignored.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Refusal> {
        let mut reader = Reader::new(bytes, "the paravisor's report");
        if reader.array()? != SIGNATURE {
            refuse!(MalformedEvidence, "this is not the report of Azure's paravisor, which starts with HCLA");
        }
        let (_header, hardware_report) = (reader.take(28)?, reader.take(HARDWARE_REPORT_BYTES)?);
        let (_size, version, kind) = (reader.le32()?, reader.le32()?, reader.le32()?);
        let hash = match reader.le32()? {
            1 => Bank::Sha256,
            2 => Bank::Sha384,
            3 => Bank::Sha512,
            other => refuse!(Unsupported, "the paravisor's report names the unknown hash {other}"),
        };
        if version != 1 {
            refuse!(Unsupported, "the paravisor's claims have version {version}, and this release reads version 1");
        }
        Ok(Self { kind, hardware_report, hash, claims: reader.le32_sized()? })
    }

    /// The claims, if they are the ones that verified hardware reported.
    pub fn claims(&self, report_data: Bytes<64>) -> Result<Claims, Refusal> {
        let mut digest = self.hash.hash(self.claims);
        digest.resize(report_data.0.len(), 0);
        if digest != report_data.0 {
            refuse!(BadSignature, "the paravisor's claims are not the ones whose hash the hardware signed");
        }
        self.unsigned_claims()
    }

    pub fn unsigned_claims(&self) -> Result<Claims, Refusal> {
        let malformed = |cause: &str| {
            refusal!(MalformedEvidence, "the paravisor's claims are malformed: {}", text::one_line(cause))
        };
        let Written { keys, vm_configuration, user_data } =
            serde_json::from_slice(self.claims).map_err(|cause| malformed(&cause.to_string()))?;
        let attestation_key = keys.iter().find(|key| key.kid == "HCLAkPub").and_then(WebKey::rsa);
        let vm_id = vm_configuration.get("vmUniqueId").and_then(Value::as_str);
        let user_data = user_data.filter(|data| !data.is_empty()).map(|data| Bytes::from_plain_hex(&data)).transpose();
        Ok(Claims {
            attestation_key: attestation_key.ok_or_else(|| malformed("they have no RSA key HCLAkPub"))?,
            vm_id: vm_id.ok_or_else(|| malformed("they have no vmUniqueId"))?.to_ascii_lowercase(),
            user_data: user_data.map_err(|_| malformed("user-data is not 64 bytes in hex"))?,
            vm_configuration,
        })
    }
}

impl WebKey {
    fn rsa(&self) -> Option<Key> {
        let number = |text: &Option<String>| URL_SAFE_NO_PAD.decode(text.as_ref()?.trim_end_matches('=')).ok();
        Key::rsa(&number(&self.n)?, &number(&self.e)?)
    }
}
