//! Finds Intel's newest word on a quote among sets that anybody may have sent.

use std::time::SystemTime;

use cairn_model::text;

use super::collateral::{Document, Edition, QE_IDENTITY, TCB_INFO};
use super::{Collateral, Platform, Policy, Quote, Verified, verify_with};
use crate::pki::{Chain, certificate, common_name, date, system_time, unix_time};
use crate::{self as evidence, Roots, Unverified, refusal};

struct Search<'a> {
    /// Each with whether it is the cache's.
    sets: Vec<(bool, &'a Collateral)>,
    /// A list speaks for its issuer, whichever set it came in.
    lists: Vec<&'a Vec<u8>>,
    platform: &'a Platform,
    roots: &'a Roots,
    now: SystemTime,
}

/// Verifies a quote with the newest of Intel's current words, if that is no older than any in the cache.
pub fn verify_tdx(
    quote: &[u8],
    cached: &evidence::Collateral,
    presented: &evidence::Collateral,
    roots: &Roots,
    policy: &Policy,
    now: SystemTime,
) -> Result<Verified, Unverified> {
    let quote = Quote::parse(quote)?;
    let at = |time| Chain::verify("the PCK certificate", &quote.pck_chain, &roots.intel, None, time);
    let pck = at(now).map_err(|refusal| {
        let leaf = quote.pck_chain.first().and_then(|der| certificate(der));
        // A wrong clock says nothing against the machine.
        match leaf.is_some_and(|leaf| at(system_time(leaf.validity().not_before.timestamp())).is_ok()) {
            true => Unverified::Lacking(refusal),
            false => refusal.into(),
        }
    })?;
    quote.check_signatures(&pck)?;
    let platform = Platform::of(&pck.leaf)?;
    let (mut sets, mut lists) = (Vec::new(), Vec::new());
    for (is_cached, side) in [(true, cached), (false, presented)] {
        for set in side.intel.iter().take(evidence::Collateral::MAX_INTEL_SETS) {
            sets.push((is_cached, set));
            lists.extend(set.revocation_lists.iter().take(evidence::Collateral::MAX_LISTS));
        }
    }
    lists.sort();
    lists.dedup();
    let current = pck.current_lists(&lists, now)?;

    let search = Search { sets, lists, platform: &platform, roots, now };
    let chosen = [search.newest(&TCB_INFO)?, search.newest(&QE_IDENTITY)?];
    let mut revocation_lists = Vec::new();
    for (list, issuer) in current.into_iter().zip(&pck.issuers) {
        let issuer = text::one_line(common_name(issuer.subject()));
        let missing = || search.lacking(format!("no current revocation list of \"{issuer}\" is at hand"));
        revocation_lists.push(list.ok_or_else(missing)?);
    }
    let chosen = chosen.map(|set| Collateral { revocation_lists: revocation_lists.clone(), ..set.clone() });
    Ok(verify_with(&quote, chosen.each_ref(), policy, roots, now)?)
}

impl<'a> Search<'a> {
    fn newest(&self, document: &Document) -> Result<&'a Collateral, Unverified> {
        let (what, now) = (document.what, unix_time(self.now));
        let (mut known, mut newest) = (None::<Edition>, None::<(Edition, &Collateral)>);
        let mut passed_over = String::new();
        for &(is_cached, set) in self.sets.iter().filter(|(_, set)| document.is_for(set, self.platform)) {
            let (edition, until) = match document.authenticate(set, &self.lists, self.roots, self.now) {
                Ok(authentic) => authentic,
                Err(cause) => {
                    passed_over = format!(" ({cause})");
                    continue;
                }
            };
            // What the cache has seen stays known after it expires.
            known = known.max(is_cached.then_some(edition));
            if !(edition.issued..=until).contains(&now) {
                passed_over = format!(" (one is valid from {} until {})", date(edition.issued), date(until));
            } else if newest.is_none_or(|(newest, _)| edition > newest) {
                newest = Some((edition, set));
            }
        }
        match (newest, known) {
            (Some((edition, _)), Some(known)) if edition < known => Err(self.lacking(format!(
                "{what} in the policy, of {known}, is not current, and the one at hand is older: of {edition}"
            ))),
            (Some((_, set)), _) => Ok(set),
            (None, _) => Err(self.lacking(format!("{what} is missing or not current{passed_over}"))),
        }
    }

    fn lacking(&self, cause: String) -> Unverified {
        let fmspc = self.platform.fmspc;
        Unverified::Lacking(refusal!(
            MissingCollateral,
            "{cause}; run `cairn collateral fetch --fmspc {fmspc}`, and then `cairn policy apply`"
        ))
    }
}
