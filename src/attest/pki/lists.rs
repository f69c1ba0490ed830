//! Revocation lists. Anybody may have sent them, and vendors differ in which issuers publish one.

use std::iter;
use std::time::SystemTime;

use cairn_model::text;
use x509_parser::prelude::{CertificateRevocationList, X509Certificate};

use super::{Chain, certificate, check_dates, common_name, der_value, der_values, unix_time};
use crate::{Refusal, refuse};

/// Room for every list of one vendor.
const MAX_LISTS: usize = 8;

/// What a list says of itself, unverified.
pub struct ListFacts {
    /// The common name.
    pub issuer: String,
    /// Unix times.
    pub issued: i64,
    pub expires: i64,
}

impl ListFacts {
    pub fn read(der: &[u8]) -> Option<Self> {
        Self::of(&parse_list(der).ok()?)
    }

    fn of(list: &CertificateRevocationList) -> Option<Self> {
        let (issued, expires) = (list.last_update().timestamp(), list.next_update()?.timestamp());
        Some(Self { issuer: common_name(list.issuer()).into(), issued, expires })
    }
}

impl Chain<'_> {
    /// For each of `issuers`, the newest of its complete lists that are valid now. Forged lists are passed over.
    /// A certificate that any true list names is refused, however old that list is.
    pub fn current_lists(&self, lists: &[&Vec<u8>], now: SystemTime) -> Result<Vec<Option<Vec<u8>>>, Refusal> {
        let lists: Vec<_> = lists.iter().filter_map(|der| parse_list(der).ok()).collect();
        let is_current = |list: &&CertificateRevocationList| {
            let is_complete = !list.extensions().iter().any(|extension| extension.critical);
            is_complete && ListFacts::of(list).is_some_and(|it| (it.issued..=it.expires).contains(&unix_time(now)))
        };
        let mut current = Vec::new();
        for (certificate, issuer) in iter::once(&self.leaf).chain(&self.issuers).zip(&self.issuers) {
            let own: Vec<_> = lists.iter().filter(|list| is_from(list, issuer)).collect();
            own.iter().try_for_each(|list| self.check_not_listed(certificate, list))?;
            let newest = own.into_iter().filter(is_current).max_by_key(|list| list.last_update().timestamp());
            current.push(newest.map(|list| list.as_raw().to_vec()));
        }
        Ok(current)
    }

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

    fn check_not_listed(&self, certificate: &X509Certificate, list: &CertificateRevocationList) -> Result<(), Refusal> {
        if list.iter_revoked_certificates().any(|revoked| *revoked.serial() == certificate.serial) {
            let subject = text::one_line(&certificate.subject().to_string());
            refuse!(Revoked, "\"{subject}\" in the chain of {} is revoked", self.what);
        }
        Ok(())
    }
}

fn parse_list(der: &[u8]) -> Result<CertificateRevocationList<'_>, Refusal> {
    match x509_parser::parse_x509_crl(der) {
        Ok((_, list)) if has_exact_envelope(der) == Some(true) => Ok(list),
        _ => refuse!(MalformedEvidence, "a revocation list is malformed"),
    }
}

/// Whether the bytes that the signature does not cover are as RFC 5280 has them. The parser lets them vary.
fn has_exact_envelope(der: &[u8]) -> Option<bool> {
    const SEQUENCE: u8 = 0x30;
    const BIT_STRING: u8 = 0x03;
    let [signed, algorithm, signature] = <[_; 3]>::try_from(der_values(der_value(der)?.data)?).ok()?;
    let is_whole_bytes = signature.header.raw_tag() == Some(&[BIT_STRING]) && signature.data.starts_with(&[0]);
    Some(der.starts_with(&[SEQUENCE]) && der_values(signed.data)?.contains(&algorithm) && is_whole_bytes)
}

/// Refuses a list unless one of the vendor's certificates signed it, or a CA in `sent` that one of those issued.
pub fn check_list_signature(der: &[u8], vendor: &[Vec<u8>], sent: &[Vec<u8>]) -> Result<(), Refusal> {
    let list = parse_list(der)?;
    let [vendor, sent] = [vendor, sent].map(|all| Vec::from_iter(all.iter().filter_map(|der| certificate(der))));
    let is_vendors = |ca: &&X509Certificate| {
        ca.is_ca() && vendor.iter().any(|issuer| ca.verify_signature(Some(issuer.public_key())).is_ok())
    };
    if !vendor.iter().chain(sent.iter().filter(is_vendors)).any(|issuer| is_from(&list, issuer)) {
        let issuer = text::one_line(common_name(list.issuer()));
        refuse!(UntrustedCertificate, "the revocation list of \"{issuer}\" leads to no trusted root");
    }
    Ok(())
}

/// Holds one list for each issuer, by the lists' own word.
pub fn keep_newer_list(lists: &mut Vec<Vec<u8>>, der: Vec<u8>) {
    keep_newer(lists, der, |der| ListFacts::read(der).map(|list| (list.issuer, list.issued)));
}

/// Holds one item for each subject. `facts` reads an item's subject, and when it was issued.
pub fn keep_newer<S: Eq>(items: &mut Vec<Vec<u8>>, der: Vec<u8>, facts: fn(&[u8]) -> Option<(S, i64)>) {
    let Some((subject, issued)) = facts(&der) else { return };
    let same = |held: &Vec<u8>| facts(held).filter(|(other, _)| *other == subject);
    match items.iter_mut().find_map(|held| Some((same(held)?.1, held))) {
        Some((earlier, held)) if earlier < issued => *held = der,
        Some(_) => {}
        None => items.push(der),
    }
}

fn is_from(list: &CertificateRevocationList, issuer: &X509Certificate) -> bool {
    list.issuer().as_raw() == issuer.subject().as_raw() && list.verify_signature(issuer.public_key()).is_ok()
}
