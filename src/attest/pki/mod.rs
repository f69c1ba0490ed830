//! The vendors' certificates: their roots, the chains to them, and revocation.

mod chain;
mod lists;
mod pkcs7;

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

pub use cairn_model::der::certificates as parse_certificates;
use cairn_model::{Invalid, der};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;
use x509_parser::asn1_rs::{Any, FromDer};
use x509_parser::oid_registry::OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS;
use x509_parser::prelude::{GeneralName, ParsedExtension, X509Certificate, X509Name};

use super::{Refusal, refusal, refuse};
pub(super) use chain::{Chain, date_code};
pub(super) use lists::{ListFacts, check_list_signature, keep_newer, keep_newer_list};
pub(super) use pkcs7::SignedData;

/// What vouches for a key, all in DER. None of it is trusted.
#[derive(Clone, Debug, Default)]
pub struct Certificates {
    /// The key's own certificate, then its issuers in any order.
    pub chain: Vec<Vec<u8>>,
    /// Of any of those issuers.
    pub revocation_lists: Vec<Vec<u8>>,
}

/// Each vendor's certificates in DER. The self-issued ones are trusted; the others only help to build a chain.
#[derive(Clone, Debug)]
pub struct Roots {
    pub(super) amd: Vec<Vec<u8>>,
    pub(super) intel: Vec<Vec<u8>>,
    pub(super) azure: Vec<Vec<u8>>,
    pub(super) google: Vec<Vec<u8>>,
    pub(super) aws: Vec<Vec<u8>>,
}

impl Roots {
    /// The roots and intermediates of AMD, Intel, Microsoft, Google and AWS that this release ships.
    pub fn built_in() -> Self {
        static PARSED: LazyLock<Roots> = LazyLock::new(|| Roots {
            amd: parse_certificates(include_bytes!("roots/amd.pem")).unwrap_or_default(),
            intel: parse_certificates(include_bytes!("roots/intel.pem")).unwrap_or_default(),
            azure: parse_certificates(include_bytes!("roots/azure.pem")).unwrap_or_default(),
            google: parse_certificates(include_bytes!("roots/google.pem")).unwrap_or_default(),
            aws: parse_certificates(include_bytes!("roots/aws.pem")).unwrap_or_default(),
        });
        PARSED.clone()
    }

    /// A root among them is left out.
    pub(crate) fn with_intermediates(mut self, mut certificates: Vec<Vec<u8>>) -> Self {
        certificates.retain(|der| !chain::is_root(der));
        for vendor in [&mut self.amd, &mut self.intel, &mut self.azure, &mut self.google, &mut self.aws] {
            vendor.extend(certificates.clone());
        }
        self
    }

    /// Trusts these in the place of every vendor's.
    pub fn only(certificates: &[Vec<u8>]) -> Self {
        let [amd, intel, azure, google, aws] = std::array::from_fn(|_| certificates.to_vec());
        Self { amd, intel, azure, google, aws }
    }
}

/// The certificates under a key of the policy. Each entry is PEM text, which may be indented.
pub(super) fn listed_certificates(key: &str, entries: &[String]) -> Result<Vec<Vec<u8>>, Refusal> {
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

pub(super) fn to_pem(certificate: &[u8]) -> String {
    let unix = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&pem::Pem::new("CERTIFICATE", certificate), unix)
}

/// Where a certificate says that its issuer's is, unverified.
pub fn issuer_url(der: &[u8]) -> Option<String> {
    certificate(der)?.extensions().iter().find_map(|extension| {
        let ParsedExtension::AuthorityInfoAccess(access) = extension.parsed_extension() else { return None };
        match access.iter().find(|way| way.access_method == OID_PKIX_ACCESS_DESCRIPTOR_CA_ISSUERS)?.access_location {
            GeneralName::URI(url) => Some(url.to_owned()),
            _ => None,
        }
    })
}

/// Bytes after the certificate are ignored.
pub(super) fn certificate(der: &[u8]) -> Option<X509Certificate<'_>> {
    x509_parser::parse_x509_certificate(der).ok().map(|(_, certificate)| certificate)
}

/// Takes Unix times, and includes both.
pub(super) fn check_dates(what: &str, from: i64, until: i64, now: SystemTime) -> Result<(), Refusal> {
    let now = unix_time(now);
    if now < from {
        refuse!(NotYetValid, "{what} is not valid before {}, and the time is {}", date(from), date(now));
    }
    if now > until {
        refuse!(Expired, "{what} expired at {}, and the time is {}", date(until), date(now));
    }
    Ok(())
}

pub(super) fn unix_time(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs().try_into().unwrap_or(i64::MAX)
}

pub(super) fn system_time(unix_time: i64) -> SystemTime {
    let since = Duration::from_secs(unix_time.try_into().unwrap_or_default());
    SystemTime::UNIX_EPOCH.checked_add(since).unwrap_or(SystemTime::UNIX_EPOCH)
}

pub(super) fn date(unix_time: i64) -> String {
    let date = OffsetDateTime::from_unix_timestamp(unix_time).ok().and_then(|date| date.format(&Rfc3339).ok());
    date.unwrap_or_else(|| format!("Unix time {unix_time}"))
}

/// The content of the extension with this dotted OID.
pub(super) fn extension<'a>(certificate: &X509Certificate<'a>, oid: &str) -> Option<&'a [u8]> {
    let found = certificate.extensions().iter().find(|extension| extension.oid.to_id_string() == oid);
    found.map(|extension| extension.value)
}

/// Empty if there is none.
pub(super) fn common_name<'a>(name: &'a X509Name) -> &'a str {
    name.iter_common_name().next().and_then(|name| name.as_str().ok()).unwrap_or_default()
}

/// The DER values that follow one another in these bytes, such as a sequence's content.
pub(super) fn der_values(mut bytes: &[u8]) -> Option<Vec<Any<'_>>> {
    let mut values = Vec::new();
    while !bytes.is_empty() {
        let (rest, value) = Any::from_der(bytes).ok()?;
        values.push(value);
        bytes = rest;
    }
    Some(values)
}

/// The one DER value in these bytes.
pub(super) fn der_value(bytes: &[u8]) -> Option<Any<'_>> {
    Any::from_der(bytes).ok().filter(|(rest, _)| rest.is_empty()).map(|(_, value)| value)
}

#[cfg(test)]
mod tests {
    use cairn_model::Digest;

    use super::*;

    /// A change to a root shows in a review only as base64, so it must be made in the manual too.
    #[test]
    fn the_manual_lists_the_fingerprint_of_each_root() {
        let Roots { amd, intel, azure, google, aws } = Roots::built_in();
        let mut roots = [amd, intel, azure, google, aws].concat();
        roots.retain(|der| chain::is_root(der));
        assert_eq!(roots.len(), 8);
        for fingerprint in roots.iter().map(Digest::of) {
            assert!(
                include_str!("../../../docs/reference/evidence.md").contains(&fingerprint.to_string()),
                "{fingerprint}"
            );
        }
    }
}
