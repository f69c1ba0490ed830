//! EC2's signed identity document, which says whose account an instance is in.

use cairn_model::text;
use serde::{Deserialize, Serialize};

use crate::pki::{SignedData, certificate, listed_certificates};
use crate::{Refusal, refusal, refuse};

const WHAT: &str = "the instance identity document";

/// The section `aws`: the owner's accounts, and whose word on them counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Instances of these accounts count as ours.
    pub accounts: Vec<String>,
    /// PEM text: AWS's RSA-2048 certificate of each region in use.
    pub certificates: Vec<String>,
}

/// What AWS signed about an instance. Whoever has read the document once can show it, so it says nothing of a
/// machine until that machine proves the same instance ID.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verified {
    /// Such as `i-0123456789abcdef0`.
    pub instance_id: String,
    /// Twelve digits, with no hyphens.
    pub account: String,
    region: String,
    /// Whether the policy lists the account.
    pub ours: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Written {
    instance_id: String,
    account_id: String,
    region: String,
}

/// Accepts the bytes that `instance-identity/rsa2048` serves in base64, if a listed certificate signed them.
pub fn verify(document: &[u8], policy: &Policy) -> Result<Verified, Refusal> {
    let document = SignedData::parse(WHAT, document)?;
    let signed_by = |der: &Vec<u8>| document.signed_by(&certificate(der)?);
    let Some(content) = listed_certificates("aws.certificates", &policy.certificates)?.iter().find_map(signed_by)
    else {
        refuse!(
            UntrustedCertificate,
            "no certificate in aws.certificates signed {WHAT}; add AWS's RSA-2048 certificate for its region"
        );
    };
    let Written { instance_id, account_id: account, region } = serde_json::from_slice(content)
        .map_err(|cause| refusal!(MalformedEvidence, "{WHAT} is malformed: {}", text::one_line(&cause.to_string())))?;
    // AWS's console shows an account with hyphens.
    let ours = policy.accounts.iter().any(|listed| listed.trim().replace('-', "") == account);
    Ok(Verified { instance_id, account, region, ours })
}
