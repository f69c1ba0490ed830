//! Certificates and revocation lists as vendors and TPMs hand them out.

use crate::{Refusal, refusal};
pub use cairn_model::der::certificates as parse_certificates;
use cairn_model::{Invalid, der};
use x509_parser::oid_registry::OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS;
use x509_parser::prelude::{GeneralName, ParsedExtension};

/// The certificates under a key of the policy. Each entry is PEM text, which may be indented.
pub fn listed_certificates(key: &str, entries: &[String]) -> Result<Vec<Vec<u8>>, Refusal> {
    let mut certificates = Vec::new();
    for (number, entry) in (1..).zip(entries) {
        let parsed = parse_certificates(entry.as_bytes());
        certificates.extend(parsed.map_err(|cause| refusal!(InvalidPolicy, "entry {number} of {key}: {cause}"))?);
    }
    Ok(certificates)
}

/// Takes a user's or a vendor's file in DER or PEM, and returns DER.
pub fn parse_revocation_list(bytes: &[u8]) -> Result<Vec<u8>, Invalid> {
    if let Ok((_, list)) = x509_parser::parse_x509_crl(bytes) {
        return Ok(list.as_raw().to_vec());
    }
    let one = <[_; 1]>::try_from(der::labelled(bytes, "X509 CRL"));
    one.map(|[list]| list).map_err(|_| Invalid("this is not one revocation list in PEM or DER form".into()))
}

pub fn to_pem(certificate: &[u8]) -> String {
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new("CERTIFICATE", certificate), unix)
}

/// Where a certificate says that its issuer's is, unverified.
pub fn issuer_url(certificate: &[u8]) -> Option<String> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    certificate.extensions().iter().find_map(|extension| {
        let ParsedExtension::AuthorityInfoAccess(access) = extension.parsed_extension() else { return None };
        match access.iter().find(|way| way.access_method == OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS)?.access_location {
            GeneralName::URI(url) => Some(url.to_owned()),
            _ => None,
        }
    })
}
