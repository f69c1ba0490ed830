//! The choice among the cache's items and an attester's.

use std::time::{Duration, SystemTime};

use cairn_attest::collateral::{self, PckCa};
use cairn_attest::snp::{self, Product, Tcb};
use cairn_attest::{Bytes, Collateral, Policy, Unverified, Wanted, tdx};
use prost::Message;
use rcgen::date_time_ymd;

use crate::support::assert_refusal;
use crate::support::damage::for_any_damage;
use crate::support::vendor::snp::{Amd, CHIP};
use crate::support::vendor::tdx::Intel;
use crate::support::vendor::{Party, now};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const NONE: &Collateral = &Collateral { amd_certificates: vec![], amd_revocation_lists: vec![], intel: vec![] };

#[track_caller]
fn assert_lacking<T>(outcome: Result<T, Unverified>, cause: &str) {
    let error = outcome.map(drop).expect_err(cause);
    let is_it = |text: &str| text.contains(cause) && text.contains("`cairn collateral fetch --");
    assert!(matches!(&error, Unverified::Lacking(lack) if is_it(&lack.cause)), "not {cause:?}: {error:?}");
}

#[track_caller]
fn assert_refused<T>(outcome: Result<T, Unverified>, cause: &str) {
    let error = outcome.map(drop).expect_err(cause);
    assert!(matches!(&error, Unverified::Refused(it) if it.cause.contains(cause)), "not {cause:?}: {error:?}");
}

fn check_snp(amd: &Amd, cached: &Collateral, presented: &Collateral) -> Result<snp::Verified, Unverified> {
    collateral::verify_snp(&amd.report(|_| {}), cached, presented, &amd.roots(), &snp::Policy::default(), now())
}

fn check_tdx(intel: &Intel, cached: &Collateral, presented: &Collateral) -> Result<tdx::Verified, Unverified> {
    check_tdx_at(intel, [cached, presented], now())
}

fn check_tdx_at(intel: &Intel, sides: [&Collateral; 2], at: SystemTime) -> Result<tdx::Verified, Unverified> {
    collateral::verify_tdx(&intel.quote(), sides[0], sides[1], &intel.root.as_roots(), &tdx::Policy::default(), at)
}

/// A list of one day in January 2030.
fn list_of_day(issuer: &Party, revoked: &[&Party], day: u8) -> Vec<u8> {
    issuer.revocation_list(revoked, |list| {
        (list.this_update, list.next_update) = (date_time_ymd(2030, 1, day), date_time_ymd(2030, 1, day + 1));
    })
}

fn joined(first: &Collateral, second: &Collateral) -> Collateral {
    Collateral::decode([first.encode_to_vec(), second.encode_to_vec()].concat().as_slice()).unwrap()
}

#[test]
fn a_vcek_counts_from_either_side_and_a_forged_one_from_neither() {
    let (amd, forger) = (Amd::new(), Amd::new());
    let (good, mut forged) = (amd.collateral(), forger.collateral());
    forged.amd_certificates.push(b"junk".into());
    forged.amd_revocation_lists = vec![forger.ark.revoking(&[&amd.ask]), b"junk".into()];
    for (cached, presented) in [(&good, NONE), (NONE, &good), (&good, &forged), (NONE, &joined(&forged, &good))] {
        check_snp(&amd, cached, presented).unwrap();
    }
    assert_lacking(check_snp(&amd, NONE, NONE), "no valid VCEK of chip c1c1");
    let verify = |report: &[u8], presented: &Collateral, at| {
        collateral::verify_snp(report, NONE, presented, &amd.roots(), &snp::Policy::default(), at)
    };
    assert_lacking(verify(&forger.report(|_| {}), &forged, now()), "no trusted root");
    assert_refused(verify(&forger.report(|_| {}), &good, now()), "it was changed");
    assert_lacking(verify(&amd.report(|_| {}), &good, now() + 400 * DAY), "expired at");
    assert_lacking(verify(&amd.report(|report| report[0x1a0] = 0), &good, now()), "chip 00c1");
    assert_refused(verify(&amd.report(|report| report[0x0a] |= 8), &good, now()), "debug guest");
    verify(&amd.report(|report| report[0x1a0..0x1e0].fill(0)), &good, now()).unwrap();
}

#[test]
fn an_older_list_hides_no_revocation() {
    let amd = Amd::new();
    let with = |list| Collateral { amd_revocation_lists: vec![list], ..amd.collateral() };
    let clean = with(amd.ark.revoking(&[]));
    for day in [5, 15] {
        assert_refused(check_snp(&amd, &with(list_of_day(&amd.ark, &[&amd.ask], day)), &clean), "is revoked");
    }
    let (expired, strict) =
        (with(list_of_day(&amd.ark, &[], 5)), snp::Policy { require_revocation_list: true, ..Default::default() });
    check_snp(&amd, &expired, NONE).unwrap();
    let verify =
        |presented| collateral::verify_snp(&amd.report(|_| {}), &expired, presented, &amd.roots(), &strict, now());
    assert_lacking(verify(NONE), "no current revocation list");
    verify(&clean).unwrap();

    // The list is known from the set for another kind of platform.
    let mut intel = Intel::new();
    let clean = intel.items();
    intel.tcb_info["fmspc"] = "0e".repeat(6).into();
    for (issuer, revoked) in
        [(&intel.pck_ca, &intel.pck), (&intel.root, &intel.pck_ca), (&intel.root, &intel.tcb_signer)]
    {
        let mut cached = intel.items();
        cached.intel[0].revocation_lists = vec![list_of_day(issuer, &[revoked], 5)];
        assert!(check_tdx(&intel, &cached, &clean).unwrap_err().to_string().contains("is revoked"));
    }
}

#[test]
fn an_older_evaluation_hides_no_downgrade() {
    for in_tcb_info in [true, false] {
        let mut intel = Intel::new();
        let kind = intel.items();
        let mut edition = |until: &str| {
            let document = if in_tcb_info { &mut intel.tcb_info } else { &mut intel.qe_identity };
            document["tcbLevels"][0]["tcbStatus"] = "OutOfDate".into();
            document["tcbEvaluationDataNumber"] = 21.into();
            (document["issueDate"], document["nextUpdate"]) = ("2029-12-01T00:00:00Z".into(), until.into());
            intel.items()
        };
        let (harsh, expired) = (edition("2030-02-01T00:00:00Z"), edition("2030-01-02T00:00:00Z"));
        assert_refused(check_tdx(&intel, &harsh, &kind), "OutOfDate");
        assert_refused(check_tdx(&intel, &kind, &harsh), "OutOfDate");
        assert_lacking(check_tdx(&intel, &expired, &kind), "the one at hand is older");
        assert_refused(check_tdx(&intel, &expired, &joined(&kind, &harsh)), "OutOfDate");
        check_tdx(&intel, &kind, &expired).unwrap();
    }
}

#[test]
fn intels_word_counts_from_either_side_and_a_forged_one_from_neither() {
    let (mut intel, mut forger) = (Intel::new(), Intel::new());
    forger.tcb_info["tcbEvaluationDataNumber"] = 99.into();
    let (good, mut forged) = (intel.items(), forger.items());
    let under_true_chain = tdx::Collateral { tcb_info: forged.intel[0].tcb_info.clone(), ..intel.collateral() };
    forged.intel.extend([under_true_chain, tdx::Collateral::default()]);
    forged.intel[0].revocation_lists.push(forger.pck_ca.revoking(&[&intel.pck]));
    for (cached, presented) in [(&good, NONE), (NONE, &good), (&good, &forged), (&forged, &good)] {
        check_tdx(&intel, cached, presented).unwrap();
    }
    assert_lacking(check_tdx(&intel, NONE, NONE), "--fmspc 0f0f0f0f0f0f");
    assert_lacking(check_tdx(&intel, NONE, &forged), "is not Intel's");
    assert_lacking(check_tdx_at(&intel, [&good, NONE], now() + 30 * DAY), "until 2030-02-01");
    let mut listless = good.clone();
    listless.intel[0].revocation_lists.pop();
    assert_lacking(check_tdx(&intel, &listless, NONE), "revocation list of \"Test PCK CA\"");
    for_any_damage(30, |_, damage| {
        let mut bytes = good.encode_to_vec();
        damage(&mut bytes);
        check_tdx(&intel, &good, &Collateral::decode(bytes.as_slice()).unwrap_or_default()).unwrap();
    });

    intel.tcb_info["fmspc"] = "0e".repeat(6).into();
    intel.tcb_info["tcbEvaluationDataNumber"] = 21.into();
    assert_lacking(check_tdx(&intel, &intel.items(), NONE), "the TCB info is missing");
    check_tdx(&intel, &intel.items(), &good).unwrap();
}

#[test]
fn merging_keeps_the_newer_in_either_order_and_a_policy_keeps_it_all() {
    let (amd, mut intel) = (Amd::new(), Intel::new());
    let mut of_day = |day: u8| {
        let written = format!("2030-01-{day:02}T00:00:00Z");
        (intel.tcb_info["issueDate"], intel.qe_identity["issueDate"]) = (written.clone().into(), written.into());
        let revocation_lists = vec![list_of_day(&intel.root, &[], day), list_of_day(&intel.pck_ca, &[], day)];
        let intel = vec![tdx::Collateral { revocation_lists, ..intel.collateral() }];
        Collateral { intel, amd_revocation_lists: vec![list_of_day(&amd.ark, &[], day)], ..amd.collateral() }
    };
    let (old, new) = (of_day(2), of_day(3));
    for (mut held, other) in [(old.clone(), new.clone()), (new.clone(), old)] {
        held.merge(other);
        assert_eq!(held, new);
    }
    let intels = Wanted::Intel { fmspc: Bytes([0x0f; 6]), ca: PckCa::Platform };
    assert_eq!(new.wanted(), [Wanted::AmdList { product: Product::Milan }, intels.clone()]);
    assert_eq!(Wanted::of_tdx(&intel.quote()), Ok(intels));

    let mut policy = Policy { collateral: new, ..Policy::default() };
    for kind in 0..20 {
        intel.tcb_info["fmspc"] = format!("{kind:012}").into();
        policy.collateral.merge(intel.items());
    }
    assert_eq!(policy.collateral.intel.len(), Collateral::MAX_INTEL_SETS);
    assert_eq!(Policy::parse(policy.to_toml().as_bytes()).as_ref(), Ok(&policy));
    policy.collateral.intel.push(intel.collateral());
    assert!(Policy::parse(policy.to_toml().as_bytes()).unwrap_err().0.contains("more than 16 entries"));
}

#[test]
fn a_report_says_which_vcek_it_wants() {
    let amd = Amd::new();
    let wanted = |cpuid: [u8; 2]| Wanted::of_snp(&amd.report(|report| report[0x188..0x18a].copy_from_slice(&cpuid)));
    let vcek = |products: &[Product]| {
        Ok(Wanted::Vcek { products: products.into(), chip: CHIP.into(), tcb: Tcb { snp: 30, ..Tcb::default() } })
    };
    assert_eq!(wanted([0x19, 0x01]), vcek(&[Product::Milan]));
    assert_eq!(wanted([0x19, 0xa0]), vcek(&[Product::Genoa]));
    assert_eq!(wanted([0, 0]), vcek(&[Product::Milan, Product::Genoa]));
    assert_refusal(wanted([0x1b, 0]), "does not know");
    assert_refusal(Wanted::of_snp(&amd.report(|report| report[0x1a0..0x1e0].fill(0))), "masks the chip");
}

#[test]
fn the_hosts_table_gives_its_key_and_list_but_no_issuer() {
    let amd = Amd::new();
    let table = amd.certificate_table();
    let found = Collateral::from_certificate_table(&table).unwrap();
    assert_eq!((&found.amd_certificates, found.amd_revocation_lists.len()), (&vec![amd.vcek.der.clone()], 1));
    assert!(Collateral::from_certificate_table(&[]).unwrap().is_empty());
    assert!(Collateral::from_certificate_table(&table[..200]).unwrap_err().0.contains("past the table's end"));
    assert!(Collateral::default().add_amd_certificate(&amd.ark.der).is_err());
    for_any_damage(100, |_, damage| {
        let mut entries = table[..120].to_vec();
        damage(&mut entries);
        drop(Collateral::from_certificate_table(&[&entries, &table[120..]].concat()));
    });
}
