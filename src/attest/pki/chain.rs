//! A path from a certificate to a vendor's root.

use std::time::{Duration, SystemTime};

use cairn_model::text;
use ring::signature::{UnparsedPublicKey, VerificationAlgorithm};
use rustls_pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm, UnixTime,
};
use webpki::ring::RSA_PSS_2048_8192_SHA384_LEGACY_KEY as RSA_PSS_SHA384;
use webpki::{EndEntityCert, KeyUsage};
use x509_parser::prelude::X509Certificate;

use super::{certificate, check_dates, date, unix_time};
use crate::{Refusal, RefusalCode, refusal, refuse};

/// The longest chain, AWS's, has five.
const MAX_CERTIFICATES: usize = 8;
/// anyExtendedKeyUsage, 2.5.29.37.0.
const ANY_USAGE: &[u8] = &[0x55, 0x1d, 0x25, 0x00];

/// Certificates whose signatures, constraints and dates hold.
pub struct Chain<'a> {
    /// Names the leaf in refusals.
    pub(super) what: &'static str,
    pub leaf: X509Certificate<'a>,
    /// The last is the root.
    pub issuers: Vec<X509Certificate<'a>>,
}

impl<'a> Chain<'a> {
    /// `sent` starts with the leaf. A certificate that limits its use must allow `usage`.
    pub fn verify(
        what: &'static str,
        sent: &'a [Vec<u8>],
        vendor: &'a [Vec<u8>],
        usage: Option<&'static [u8]>,
        now: SystemTime,
    ) -> Result<Self, Refusal> {
        Self::verify_under(what, sent, vendor, is_root, usage, now)
    }

    /// Like [`Self::verify`], but `is_anchor` says which of the trusted certificates end a chain.
    pub fn verify_under(
        what: &'static str,
        sent: &'a [Vec<u8>],
        trusted: &'a [Vec<u8>],
        is_anchor: fn(&[u8]) -> bool,
        usage: Option<&'static [u8]>,
        now: SystemTime,
    ) -> Result<Self, Refusal> {
        let Some((leaf, sent_issuers)) = sent.split_first() else { refuse!(MissingCollateral, "{what} is missing") };
        if sent.len() > MAX_CERTIFICATES {
            refuse!(MalformedEvidence, "{what} comes with more than {MAX_CERTIFICATES} certificates");
        }
        let malformed = || refusal!(MalformedEvidence, "{what} or one of its issuers is malformed");
        let parse = |der: &'a [u8]| certificate(der).ok_or_else(malformed);
        let borrowed = |der: &'a Vec<u8>| CertificateDer::from(der.as_slice());
        let (leaf_der, leaf) = (borrowed(leaf), parse(leaf)?);
        let roots: Vec<_> = trusted.iter().filter(|der| is_anchor(der)).map(borrowed).collect();
        let intermediates: Vec<_> =
            trusted.iter().chain(sent_issuers).filter(|der| !is_root(der)).map(borrowed).collect();

        let explained = |error| explain(what, &leaf, error);
        let anchors = roots.iter().map(webpki::anchor_from_trusted_cert).collect::<Result<Vec<_>, _>>();
        let anchors = anchors.map_err(explained)?;
        let end = EndEntityCert::try_from(&leaf_der).map_err(explained)?;
        let algorithms = [webpki::ALL_VERIFICATION_ALGS, &[&AmdPss]].concat();
        let time = UnixTime::since_unix_epoch(Duration::from_secs(unix_time(now).unsigned_abs()));
        let usage = KeyUsage::required_if_present(usage.unwrap_or(ANY_USAGE));
        let path = end.verify_for_usage(&algorithms, &anchors, &intermediates, time, usage, None, None);
        let path = path.map_err(explained)?;

        let lost = || explained(webpki::Error::UnknownIssuer);
        let root = roots.iter().zip(&anchors).find(|(_, anchor)| *anchor == path.anchor()).ok_or_else(lost)?.0;
        let mut issuers = Vec::new();
        for used in path.intermediate_certificates().map(|issuer| issuer.der()).chain([root.clone()]) {
            let der = trusted.iter().chain(sent_issuers).find(|der| der[..] == used[..]).ok_or_else(lost)?;
            issuers.push(parse(der)?);
        }
        // webpki takes a root without its dates.
        if let Some(dates) = issuers.last().map(|root| root.validity()) {
            let (from, until) = (dates.not_before.timestamp(), dates.not_after.timestamp());
            check_dates(&format!("the root of {what}"), from, until, now)?;
        }
        Ok(Self { what, leaf, issuers })
    }

    /// Whether the leaf's key made this signature.
    pub fn signed(&self, algorithm: &'static dyn VerificationAlgorithm, message: &[u8], signature: &[u8]) -> bool {
        let key = &self.leaf.public_key().subject_public_key.data;
        UnparsedPublicKey::new(algorithm, key).verify(message, signature).is_ok()
    }
}

pub(super) fn is_root(der: &[u8]) -> bool {
    certificate(der).is_some_and(|it| it.subject().as_raw() == it.issuer().as_raw())
}

fn explain(what: &str, leaf: &X509Certificate, error: webpki::Error) -> Refusal {
    let shown = |time: UnixTime| date(time.as_secs().try_into().unwrap_or(i64::MAX));
    let issuer = text::one_line(&leaf.issuer().to_string());
    let cause = match &error {
        webpki::Error::CertExpired { time, not_after } => {
            format!("{what} or an issuer of it expired at {}, and the time is {}", shown(*not_after), shown(*time))
        }
        webpki::Error::CertNotValidYet { time, not_before: from } => {
            format!("{what} or an issuer of it is not valid before {}, and the time is {}", shown(*from), shown(*time))
        }
        webpki::Error::UnknownIssuer => {
            format!("{what}, issued by \"{issuer}\", leads to no trusted root; an intermediate may be missing")
        }
        other => format!("{what}, issued by \"{issuer}\", leads to no trusted root ({other})"),
    };
    Refusal::new(date_code(&error).unwrap_or(RefusalCode::UntrustedCertificate), cause)
}

/// The code for a path that fails only by its dates.
pub fn date_code(error: &webpki::Error) -> Option<RefusalCode> {
    match error {
        webpki::Error::CertExpired { .. } => Some(RefusalCode::Expired),
        webpki::Error::CertNotValidYet { .. } => Some(RefusalCode::NotYetValid),
        _ => None,
    }
}

/// RSA-PSS with SHA-384 as most of AMD's certificates name it. They spell out the default trailer field, and
/// webpki matches the name byte for byte.
#[derive(Debug)]
struct AmdPss;

impl SignatureVerificationAlgorithm for AmdPss {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        RSA_PSS_SHA384.verify_signature(key, message, signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        RSA_PSS_SHA384.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        // One line each: RSASSA-PSS; SHA-384; MGF1; with SHA-384; a salt of 48 bytes and trailer field 1.
        AlgorithmIdentifier::from_slice(
            b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x0a\x30\x39\
              \xa0\x0f\x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x02\x05\x00\
              \xa1\x1c\x30\x1a\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x08\
              \x30\x0d\x06\x09\x60\x86\x48\x01\x65\x03\x04\x02\x02\x05\x00\
              \xa2\x03\x02\x01\x30\xa3\x03\x02\x01\x01",
        )
    }
}
