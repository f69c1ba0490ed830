//! Finds the certificate that signed a report among certificates that anybody may have sent.

use std::time::SystemTime;

use ring::signature::ECDSA_P384_SHA384_FIXED;

use super::{KeyFacts, Policy, Product, Report, SigningKey, Verified, report};
use crate::pki::Chain;
use crate::{Bytes, Certificates, Collateral, Roots, Unverified, refusal, refuse};

const FETCH: &str = "run `cairn collateral fetch --node ENDPOINT`, and then `cairn policy apply`";
const FROM_HOST: &str = "AMD does not serve it, so the host must put it in its certificate table, \
                         or you add it with `cairn collateral fetch --cert FILE`";

/// Verifies a report with its VCEK or VLEK from either side, against the revocation lists of both.
/// A forged or expired certificate counts as none.
pub fn verify_snp(
    report: &[u8],
    cached: &Collateral,
    presented: &Collateral,
    roots: &Roots,
    policy: &Policy,
    now: SystemTime,
) -> Result<Verified, Unverified> {
    let both = [cached, presented];
    let keys = both.iter().flat_map(|side| side.amd_certificates.iter().take(Collateral::MAX_AMD_CERTIFICATES));
    let lists: Vec<_> = both.iter().flat_map(|it| it.amd_revocation_lists.iter().take(Collateral::MAX_LISTS)).collect();
    let (signed, signature) = report::split(report)?;
    // Only the TCBs are read differently for another product.
    let claimed = Report::parse(signed, Product::Milan)?;
    let (mut passed_over, mut contradicted) = (String::new(), false);
    let check_named = |key: KeyFacts| key.check(&Report::parse(signed, key.product)?);
    for der in keys.filter(|der| KeyFacts::read(der).and_then(check_named).is_ok()) {
        let chain = match Chain::verify("the VCEK or VLEK", std::slice::from_ref(der), &roots.amd, None, now) {
            Ok(chain) => chain,
            Err(cause) => {
                passed_over = format!(" ({cause})");
                continue;
            }
        };
        if !chain.signed(&ECDSA_P384_SHA384_FIXED, signed, &signature) {
            // Where the report names no chip, this may be another machine's key.
            contradicted |= claimed.signing_key == SigningKey::Vcek && claimed.chip_id != Bytes::ZERO;
            continue;
        }
        let current = chain.current_lists(&lists, now)?;
        if policy.require_revocation_list && !matches!(current.last(), Some(Some(_))) {
            let cause = "snp.require_revocation_list is set, and no current revocation list from AMD's root is at hand";
            return Err(Unverified::Lacking(refusal!(MissingCollateral, "{cause}; {FETCH}")));
        }
        let revocation_lists = current.into_iter().flatten().collect();
        let certificates = Certificates { chain: vec![der.clone()], revocation_lists };
        return Ok(super::verify(report, &certificates, policy, roots, now)?);
    }
    if contradicted {
        refuse!(BadSignature, "the report's signature is not that of the VCEK for its chip and TCB: it was changed");
    }
    let tcb = Report::claimed(report)?.0.reported_tcb;
    let (key, advice) = match claimed.signing_key {
        SigningKey::Vcek if claimed.chip_id != Bytes::ZERO => (format!("VCEK of chip {:.16}", claimed.chip_id), FETCH),
        SigningKey::Vcek => ("VCEK of this masked chip".into(), FROM_HOST),
        SigningKey::Vlek => ("VLEK".into(), FROM_HOST),
    };
    Err(Unverified::Lacking(refusal!(MissingCollateral, "no valid {key} at {tcb} is at hand{passed_over}; {advice}")))
}
