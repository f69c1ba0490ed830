//! Chains and revocation lists, which all verifiers share, seen through SEV-SNP's.

use cairn_attest::{Certificates, Refusal, Roots, snp};
use rcgen::{CrlDistributionPoint, CrlIssuingDistributionPoint, date_time_ymd};
use serde_json::json;

use crate::support::assert_refusal;
use crate::support::damage::for_any_damage;
use crate::support::vendor::snp::Amd;
use crate::support::vendor::{Curve, Party, make_ca, now};

fn verify(amd: &Amd, certificates: &Certificates, roots: &Roots) -> Result<snp::Verified, Refusal> {
    snp::verify(&amd.report(|_| {}), certificates, &snp::Policy::default(), roots, now())
}

#[test]
fn a_root_that_the_attester_sends_is_no_root() {
    let amd = Amd::new();
    let mut sent = amd.certificates();
    sent.chain.push(amd.ark.der.clone());
    verify(&amd, &sent, &amd.ark.as_roots()).unwrap();
    assert_refusal(verify(&amd, &sent, &Roots::built_in()), "no trusted root");
    assert_refusal(verify(&amd, &sent, &Party::root().as_roots()), "no trusted root");
    assert_refusal(verify(&amd, &Certificates::default(), &amd.ark.as_roots()), "is missing");
    sent.chain.resize(9, amd.ask.der.clone());
    assert_refusal(verify(&amd, &sent, &amd.ark.as_roots()), "more than 8 certificates");
}

#[test]
fn an_issuer_must_be_a_ca_and_a_root_in_date() {
    let mut amd = Amd::new();
    let expired = Party::new("Test root", Curve::P256, None, |params| {
        make_ca(params);
        params.not_after = date_time_ymd(2030, 1, 1);
    });
    let leaf = expired.issue("Leaf", Curve::P384, |_| {});
    let sent = Certificates { chain: vec![leaf.der], ..Certificates::default() };
    assert_refusal(verify(&amd, &sent, &expired.as_roots()), "the root of the VCEK or VLEK expired at 2030-01-01");

    amd.ask = amd.ark.issue("No CA", Curve::P256, |_| {});
    amd.vcek = amd.ask.issue("Leaf", Curve::P384, |_| {});
    assert_refusal(verify(&amd, &amd.certificates(), &amd.ark.as_roots()), "EndEntityUsedAsCa");
}

#[test]
fn a_revocation_list_must_be_the_issuers_whole_and_current() {
    let amd = Amd::new();
    let Amd { ark, ask, vcek } = &amd;
    let with = |revocation_lists: Vec<Vec<u8>>| {
        let policy = snp::Policy { require_revocation_list: true, ..snp::Policy::default() };
        let sent = Certificates { revocation_lists, ..amd.certificates() };
        snp::verify(&amd.report(|_| {}), &sent, &policy, &ark.as_roots(), now())
    };
    let (other, clean) = (ark.ca("Other"), ark.revoking(&[]));
    let verified = with(vec![other.revoking(&[vcek]), ark.revoking(&[&other])]).unwrap();
    assert_eq!(json!(verified)["revocation_checked"], true);

    let part = CrlDistributionPoint { uris: vec!["http://crl.invalid/1".into()] };
    let part = Some(CrlIssuingDistributionPoint { distribution_point: part, scope: None });
    for (lists, cause) in [
        (vec![clean.clone(), ark.revoking(&[ask])], "\"CN=Test ASK\" in the chain of the VCEK or VLEK is revoked"),
        (vec![ask.revoking(&[vcek]), clean.clone()], "\"CN=SEV-VCEK\" in the chain"),
        (vec![], "no revocation list from AMD's root"),
        (vec![ask.revoking(&[])], "no revocation list from AMD's root"),
        (vec![other.revoking(&[])], "no revocation list is from an issuer"),
        (vec![Party::root().revoking(&[])], "is not that issuer's"),
        (vec![ark.revocation_list(&[], |list| list.next_update = date_time_ymd(2030, 1, 2))], "expired at"),
        (vec![ark.revocation_list(&[], |list| list.this_update = date_time_ymd(2030, 1, 20))], "not valid before"),
        (vec![ark.revocation_list(&[], |list| list.issuing_distribution_point = part)], "complete list"),
        (vec![clean; 9], "more than 8"),
    ] {
        assert_refusal(with(lists), cause);
    }
}

#[test]
fn a_damaged_certificate_is_refused_and_no_damaged_list_hides_a_revocation() {
    let amd = Amd::new();
    let (report, roots, policy) = (amd.report(|_| {}), amd.ark.as_roots(), snp::Policy::default());
    let revoked = amd.ark.revoking(&[&amd.ask]);
    for_any_damage(300, |part, damage| {
        let mut sent = amd.certificates();
        match part.index(3) {
            2 => {
                sent.revocation_lists.push(revoked.clone());
                damage(&mut sent.revocation_lists[0]);
            }
            certificate => damage(&mut sent.chain[certificate]),
        }
        let whole = sent.chain == amd.certificates().chain && sent.revocation_lists.is_empty();
        assert_eq!(snp::verify(&report, &sent, &policy, &roots, now()).is_ok(), whole);
    });
}
