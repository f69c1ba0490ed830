//! Revocation lists. Vendors differ in which issuers publish one, so the caller says which it needs.

use std::iter;
use std::time::SystemTime;

use cairn_model::text;
use x509_parser::prelude::{CertificateRevocationList, X509Certificate};

use super::lists::parse_list;
use super::{Chain, check_dates};
use crate::{Refusal, refuse};

/// Room for every list of one vendor.
const MAX_LISTS: usize = 8;

impl Chain<'_> {
    /// Refuses a revoked certificate, and says for each of `issuers` whether a list of its own was given.
    /// Other issuers' lists are passed over, unless there are only such.
    pub fn check_revocation(&self, lists: &[Vec<u8>], now: SystemTime) -> Result<Vec<bool>, Refusal> {
        if lists.len() > MAX_LISTS {
            refuse!(MalformedEvidence, "there are more than {MAX_LISTS} revocation lists");
        }
        let mut covered = vec![false; self.issuers.len()];
        for der in lists {
            let list = parse_list(der)?;
            let links = iter::once(&self.leaf).chain(&self.issuers).zip(&self.issuers);
            for ((certificate, issuer), covered) in links.zip(&mut covered) {
                if list.issuer().as_raw() == issuer.subject().as_raw() {
                    self.check_list(&list, certificate, issuer, now)?;
                    *covered = true;
                }
            }
        }
        if !lists.is_empty() && !covered.contains(&true) {
            refuse!(MissingCollateral, "no revocation list is from an issuer of {}", self.what);
        }
        Ok(covered)
    }

    fn check_list(
        &self,
        list: &CertificateRevocationList,
        certificate: &X509Certificate,
        issuer: &X509Certificate,
        now: SystemTime,
    ) -> Result<(), Refusal> {
        let name = format!("the revocation list of \"{}\"", text::one_line(&issuer.subject().to_string()));
        if list.verify_signature(issuer.public_key()).is_err() {
            refuse!(BadSignature, "the signature of {name} is not that issuer's");
        }
        // Such an extension makes it a delta or a part, whose silence proves nothing.
        if list.extensions().iter().any(|extension| extension.critical) {
            refuse!(MissingCollateral, "{name} has a critical extension; give the issuer's complete list");
        }
        let Some(until) = list.next_update() else { refuse!(MalformedEvidence, "{name} does not say when it expires") };
        check_dates(&name, list.last_update().timestamp(), until.timestamp(), now)?;
        self.check_not_listed(certificate, list)
    }

    pub(super) fn check_not_listed(
        &self,
        certificate: &X509Certificate,
        list: &CertificateRevocationList,
    ) -> Result<(), Refusal> {
        if list.iter_revoked_certificates().any(|revoked| *revoked.serial() == certificate.serial) {
            let subject = text::one_line(&certificate.subject().to_string());
            refuse!(Revoked, "\"{subject}\" in the chain of {} is revoked", self.what);
        }
        Ok(())
    }
}
