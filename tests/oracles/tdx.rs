//! TDX quotes, beside `dcap-qvl`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, SystemTime};

use cairn_attest::{HardwarePolicy, Refusal, RefusalCode, Roots, parse_certificates, tdx};
use dcap_qvl::QuoteCollateralV3;
use dcap_qvl::verify::{QuoteVerifier, VerifiedReport};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::captures::{self, Capture, flips};

/// One quote with one edition of its collateral.
#[derive(Clone)]
struct Case {
    name: String,
    quote: Vec<u8>,
    collateral: tdx::Collateral,
    signers: String,
    at: SystemTime,
}

impl Case {
    fn all() -> Vec<Self> {
        Capture::with(&["quote.bin", "td-quote.bin"]).iter().flat_map(Self::of).collect()
    }

    fn named(name: &str) -> Self {
        Self::of(&Capture::named(name)).pop().unwrap()
    }

    fn of(capture: &Capture) -> Vec<Self> {
        let expected = capture.expected.get("tdx").unwrap_or(&capture.expected);
        let edition = |(folder, facts): (&String, &Value)| {
            let file = |name| capture.file(&format!("{folder}/{name}")).unwrap();
            Self {
                name: format!("{}/{folder}", capture.name),
                quote: capture.file("quote.bin").or_else(|| capture.file("td-quote.bin")).unwrap(),
                collateral: tdx::Collateral {
                    tcb_info: file("tcb-info.json"),
                    qe_identity: file("qe-identity.json"),
                    tcb_signing_chain: parse_certificates(&file("tcb-signing-chain.pem")).unwrap(),
                    revocation_lists: vec![file("root-ca-crl.der"), file("pck-crl.der")],
                },
                signers: String::from_utf8(file("tcb-signing-chain.pem")).unwrap(),
                at: captures::time(&facts["verify_at"]),
            }
        };
        expected["collateral"].as_object().unwrap().iter().map(edition).collect()
    }

    fn ours_under(&self, policy: &tdx::Policy) -> Result<tdx::Verified, Refusal> {
        tdx::verify(&self.quote, &self.collateral, policy, &Roots::built_in(), self.at)
    }

    /// Under the policy that `dcap-qvl` has built in, with debug guests allowed.
    fn ours(&self) -> Result<tdx::Verified, Refusal> {
        let mut policy =
            tdx::Policy { allow_debug: true, allow_sept_ve: false, ..HardwarePolicy::for_inspection().tdx };
        policy.tcb_statuses.extend([tdx::TcbStatus::OutOfDate, tdx::TcbStatus::OutOfDateConfigurationNeeded]);
        self.ours_under(&policy)
    }

    fn theirs(&self) -> Result<VerifiedReport, String> {
        let (tcb_info, tcb_info_signature) = split(&self.collateral.tcb_info, "tcbInfo").ok_or("no TCB info")?;
        let (qe_identity, qe_identity_signature) =
            split(&self.collateral.qe_identity, "enclaveIdentity").ok_or("no QE identity")?;
        let collateral = QuoteCollateralV3 {
            pck_crl_issuer_chain: String::new(),
            root_ca_crl: self.collateral.revocation_lists[0].clone(),
            pck_crl: self.collateral.revocation_lists[1].clone(),
            tcb_info_issuer_chain: self.signers.clone(),
            tcb_info,
            tcb_info_signature,
            qe_identity_issuer_chain: self.signers.clone(),
            qe_identity,
            qe_identity_signature,
            pck_certificate_chain: None,
        };
        let now = self.at.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs();
        let verifier = QuoteVerifier::new_prod().allow_debug(true).allow_service_td(true);
        verifier.verify(&self.quote, &collateral, now).map_err(|cause| format!("{cause:#}"))
    }

    /// Where the PCK chain begins.
    fn certificates(&self) -> usize {
        self.quote.windows(10).position(|window| window == b"-----BEGIN").unwrap()
    }

    /// Fields that nothing signs: the signature's length, the type of its certification data, and the chain's length.
    fn framing(&self) -> [Range<usize>; 3] {
        let body_of_v5 = u32::from_le_bytes(*self.quote[50..].first_chunk().unwrap()) as usize;
        let signed = if self.quote[0] == 4 { 48 + 584 } else { 54 + body_of_v5 };
        [signed..signed + 4, signed + 132..signed + 134, self.certificates() - 4..self.certificates()]
    }

    #[track_caller]
    fn assert_same(&self, change: &str) {
        match (self.ours(), self.theirs()) {
            (Ok(ours), Ok(theirs)) => {
                let ours = json!(ours);
                for (name, value) in fields(&theirs).as_object().unwrap() {
                    assert_eq!(&ours[name], value, "{name} of {} {change}", self.name);
                }
            }
            (Err(_), Err(_)) => {}
            (ours, theirs) => panic!("{} {change}: ours {:?}, theirs {:?}", self.name, ours.err(), theirs.err()),
        }
    }
}

/// A reply of Intel's as `dcap-qvl` takes it: the signed text, and the signature.
fn split(reply: &[u8], field: &str) -> Option<(String, Vec<u8>)> {
    let parts: BTreeMap<String, &RawValue> = serde_json::from_slice(reply).ok()?;
    let signature: String = serde_json::from_str(parts.get("signature")?.get()).ok()?;
    Some((parts.get(field)?.get().into(), hex::decode(signature).ok()?))
}

/// Their result, under our names.
fn fields(verified: &VerifiedReport) -> Value {
    let (report, later) = (verified.report.as_td10().unwrap(), verified.report.as_td15());
    let rtmrs = [report.rt_mr0, report.rt_mr1, report.rt_mr2, report.rt_mr3].map(hex::encode);
    json!({
        "tcb_status": verified.status,
        "qe_status": verified.qe_status.status,
        "advisory_ids": BTreeSet::from_iter(&verified.advisory_ids),
        "ppid": hex::encode(&verified.ppid),
        "tee_tcb_svn": hex::encode(report.tee_tcb_svn),
        "mr_seam": hex::encode(report.mr_seam),
        "mr_signer_seam": hex::encode(report.mr_signer_seam),
        "seam_attributes": hex::encode(report.seam_attributes),
        "td_attributes": hex::encode(report.td_attributes),
        "xfam": hex::encode(report.xfam),
        "mr_td": hex::encode(report.mr_td),
        "mr_config_id": hex::encode(report.mr_config_id),
        "mr_owner": hex::encode(report.mr_owner),
        "mr_owner_config": hex::encode(report.mr_owner_config),
        "rtmrs": { "rtmr0": rtmrs[0], "rtmr1": rtmrs[1], "rtmr2": rtmrs[2], "rtmr3": rtmrs[3] },
        "report_data": hex::encode(report.report_data),
        "tee_tcb_svn2": later.map(|report| hex::encode(report.tee_tcb_svn2)),
        "mr_servicetd": later.map(|report| hex::encode(report.mr_service_td)),
    })
}

fn accepted() -> Vec<Case> {
    let cases: Vec<_> = Case::all().into_iter().filter(|case| case.ours().is_ok()).collect();
    assert!(cases.len() >= 5);
    cases
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn every_capture_gets_the_same_verdict_and_fields_at_any_time() {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 60 * 60);
    for case in Case::all() {
        case.assert_same("as captured");
        Case { at: case.at + YEAR, ..case.clone() }.assert_same("a year later");
        Case { at: case.at - YEAR, ..case }.assert_same("a year earlier");
    }
}

/// The framing and the certificates have tests of their own.
#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn a_changed_quote_gets_the_same_verdict() {
    for case in accepted() {
        let certificates = case.certificates();
        for (offset, start) in flips(&case.name, &case.quote[..certificates], 100) {
            if case.framing().iter().any(|field| field.contains(&offset)) {
                continue;
            }
            let quote = [&start, &case.quote[certificates..]].concat();
            Case { quote, ..case.clone() }.assert_same(&format!("at {offset:#x}"));
        }
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn changed_certificates_in_a_quote_get_the_same_verdict() {
    for case in accepted() {
        let marks: Vec<_> = (0..case.quote.len()).filter(|at| case.quote[*at..].starts_with(b"-----BEGIN")).collect();
        // The root comes last, and neither verifier uses that copy of it.
        let used = marks[0]..marks[2];
        for (offset, text) in flips(&case.name, &case.quote[used.clone()], 50) {
            let mut changed = case.clone();
            changed.quote[used.clone()].copy_from_slice(&text);
            changed.assert_same(&format!("at {offset:#x} of its certificates"));
        }
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn changed_collateral_gets_the_same_verdict() {
    type Part = fn(&mut tdx::Collateral) -> &mut Vec<u8>;
    let parts: [(&str, Part); 4] = [
        ("the TCB info", |set| &mut set.tcb_info),
        ("the QE identity", |set| &mut set.qe_identity),
        ("the root's list", |set| &mut set.revocation_lists[0]),
        ("the PCK CA's list", |set| &mut set.revocation_lists[1]),
    ];
    for mut case in accepted() {
        for (name, part) in parts {
            for (offset, bytes) in flips(&case.name, part(&mut case.collateral), 20) {
                let mut changed = case.clone();
                *part(&mut changed.collateral) = bytes;
                changed.assert_same(&format!("at {offset:#x} of {name}"));
            }
        }
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn dcap_qvl_returns_ok_for_an_out_of_date_tcb() {
    let case = Case::named("tdx/v4-with-ccel-gce-cos-113");
    assert_eq!(case.theirs().unwrap().status, "OutOfDate");
    assert_eq!(case.ours_under(&tdx::Policy::default()).unwrap_err().code, RefusalCode::OldTcb);
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn dcap_qvl_always_refuses_a_clear_sept_ve_disable() {
    let case = Case::named("azure/tdx-out-of-date");
    assert!(case.theirs().unwrap_err().contains("SEPT_VE_DISABLE"));
    assert_eq!(case.ours().unwrap_err().code, RefusalCode::UnsafeGuest);
    let tcb_statuses = vec![tdx::TcbStatus::OutOfDate];
    case.ours_under(&tdx::Policy { allow_sept_ve: true, tcb_statuses, ..tdx::Policy::default() }).unwrap();
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn dcap_qvl_ignores_a_certification_type_and_bytes_that_a_length_leaves_over() {
    let case = Case::named("tdx/v4-up-to-date");
    for (field, bit) in case.framing().into_iter().zip([1, 1, 2]) {
        let mut changed = case.clone();
        changed.quote[field.start] ^= bit;
        changed.theirs().unwrap();
        changed.ours().unwrap_err();
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn both_refuse_a_revocation_list_with_any_change_to_its_unsigned_framing() {
    let case = Case::named("tdx/v4-up-to-date");
    let list = &case.collateral.revocation_lists[0];
    let (_, parsed) = x509_parser::parse_x509_crl(list).unwrap();
    let between = 4 + parsed.tbs_cert_list.as_ref().len()..list.len() - parsed.signature_value.data.len();
    for (offset, bit) in (0..4).chain(between).flat_map(|offset| (0..8).map(move |bit| (offset, bit))) {
        let mut changed = case.clone();
        changed.collateral.revocation_lists[0][offset] ^= 1 << bit;
        assert!(changed.ours().is_err() && changed.theirs().is_err(), "bit {bit} at {offset:#x}");
    }
}
