//! TDX quotes against their collateral and the policy.

use cairn_attest::tdx::{self, Collateral, Policy, TcbStatus, Verified};
use cairn_attest::{Bytes, Refusal};
use serde_json::Value;

use crate::support::assert_refusal;
use crate::support::damage::for_any_damage;
use crate::support::vendor::tdx::{ATTRIBUTES, Intel, MR_TD};
use crate::support::vendor::{Curve, Party, now};

type Edit = fn(&mut Intel);

fn verify(policy: &Policy, edit: impl FnOnce(&mut Intel)) -> Result<Verified, Refusal> {
    let mut intel = Intel::new();
    edit(&mut intel);
    tdx::verify(&intel.quote(), &intel.collateral(), policy, &intel.root.as_roots(), now())
}

fn level(intel: &mut Intel) -> &mut Value {
    &mut intel.tcb_info["tcbLevels"][0]
}

#[test]
fn every_link_from_intel_to_the_guest_is_checked() {
    let edits: [(Edit, &str); _] = [
        (|intel| intel.quoting_key = Party::root(), "does not name the quote's key"),
        (|intel| intel.enclave_report[383] = 1, "does not name the quote's key"),
        (|intel| intel.enclave_report[16] = 1, "not made by Intel's quoting enclave"),
        (|intel| intel.enclave_report[48] = 2, "not made by Intel's quoting enclave"),
        (|intel| intel.enclave_report[128] = 1, "not made by Intel's quoting enclave"),
        (|intel| intel.enclave_report[256] = 1, "not made by Intel's quoting enclave"),
        (|intel| intel.enclave_report[258] = 3, "the quoting enclave's TCB is out of date"),
        (|intel| intel.body[0] = 3, "the TDX module's TCB is out of date"),
        (|intel| intel.body[1] = 2, "does not know the TDX module TDX_02"),
        (|intel| intel.body[2] = 4, "the platform's TCB is out of date"),
        (|intel| intel.body[..2].copy_from_slice(&[4, 0]), "the platform's TCB is out of date"),
        (|intel| intel.body[64] = 1, "module's signer or attributes"),
        (|intel| intel.body[112] = 1, "module's signer or attributes"),
        (|intel| intel.body.truncate(584), "body of the unknown type"),
        (|intel| level(intel)["tcb"]["pcesvn"] = 6.into(), "the platform's TCB is out of date"),
        (|intel| level(intel)["tcb"]["sgxtcbcomponents"][15]["svn"] = 6.into(), "the platform's TCB is out of date"),
        (|intel| intel.tcb_info["fmspc"] = "00".repeat(6).into(), "the collateral is for FMSPC"),
        (|intel| intel.tcb_info["id"] = "SGX".into(), "version 3 of \"SGX\""),
        (|intel| intel.qe_identity["id"] = "QE".into(), "version 2 of \"QE\""),
        (|intel| intel.tcb_info["nextUpdate"] = "2030-01-02T00:00:00Z".into(), "the TCB info expired"),
        (|intel| intel.qe_identity["issueDate"] = "2030-01-20T00:00:00Z".into(), "the QE identity is not valid before"),
        (|intel| intel.pck = intel.pck_ca.issue("Bare", Curve::P256, |_| {}), "does not describe a platform"),
        (|intel| intel.tcb_signer = intel.root.issue("Other", Curve::P256, |_| {}), "the collateral's signer"),
        (
            |intel| intel.tcb_signer = intel.pck_ca.issue("Intel SGX TCB Signing", Curve::P256, |_| {}),
            "the collateral's signer",
        ),
    ];
    verify(&Policy::default(), |_| {}).unwrap();
    for (edit, cause) in edits {
        assert_refusal(verify(&Policy::default(), edit), cause);
    }
}

#[test]
fn zeros_after_a_quote_are_ignored() {
    let intel = Intel::new();
    let padded = [intel.quote(), vec![0; 3000]].concat();
    let verified = tdx::verify(&padded, &intel.collateral(), &Policy::default(), &intel.root.as_roots(), now());
    assert_eq!(verified.unwrap().report.mr_td.0, MR_TD);
}

#[test]
fn each_certificate_needs_a_list_that_does_not_revoke_it() {
    let intel = Intel::new();
    let Intel { root, pck_ca, pck, tcb_signer, .. } = &intel;
    for (revocation_lists, cause) in [
        (vec![root.revoking(&[]), pck_ca.revoking(&[pck])], "\"CN=Test PCK\" in the chain"),
        (vec![root.revoking(&[pck_ca]), pck_ca.revoking(&[])], "\"CN=Test PCK CA\" in the chain"),
        (vec![root.revoking(&[tcb_signer]), pck_ca.revoking(&[])], "the TCB signing certificate is revoked"),
        (vec![root.revoking(&[])], "no revocation list from \"CN=Test PCK CA\""),
        (vec![pck_ca.revoking(&[])], "no revocation list from \"CN=Test root\""),
        (vec![], "no revocation list from"),
    ] {
        let collateral = Collateral { revocation_lists, ..intel.collateral() };
        assert_refusal(tdx::verify(&intel.quote(), &collateral, &Policy::default(), &root.as_roots(), now()), cause);
    }
}

#[test]
fn the_default_policy_refuses_what_one_setting_allows() {
    let status = |status| Policy { tcb_statuses: vec![status], ..Policy::default() };
    let debug = Policy { allow_debug: true, ..Policy::default() };
    let migration = Policy { allow_migration: true, ..Policy::default() };
    let cases: [(Edit, &str, Policy); _] = [
        (|intel| intel.body[ATTRIBUTES] = 1, "debug guest", debug.clone()),
        (|intel| intel.body[ATTRIBUTES] = 0x10, "debug guest", debug),
        (|intel| intel.body[ATTRIBUTES + 3] |= 0x20, "migratable", migration.clone()),
        (|intel| intel.body[647] = 1, "service TD", migration),
        (|intel| intel.body[ATTRIBUTES + 3] = 0, "SEPT_VE", Policy { allow_sept_ve: true, ..Policy::default() }),
        (|intel| intel.body[0] = 4, "is OutOfDate,", status(TcbStatus::OutOfDate)),
        (|intel| intel.enclave_report[258] = 4, "[TEST-SA-1]", status(TcbStatus::OutOfDate)),
        (
            |intel| level(intel)["tcbStatus"] = "SWHardeningNeeded".into(),
            "is SWHardeningNeeded,",
            status(TcbStatus::SwHardeningNeeded),
        ),
        (
            |intel| (level(intel)["tcbStatus"], intel.body[0]) = ("ConfigurationNeeded".into(), 4),
            "is OutOfDateConfigurationNeeded,",
            status(TcbStatus::OutOfDateConfigurationNeeded),
        ),
    ];
    for (edit, cause, allowing) in cases {
        assert_refusal(verify(&Policy::default(), edit), cause);
        verify(&allowing, edit).unwrap();
    }
    let revoked = |intel: &mut Intel| intel.qe_identity["tcbLevels"][0]["tcbStatus"] = "Revoked".into();
    assert_refusal(verify(&status(TcbStatus::Revoked), revoked), "has revoked this TCB");
}

#[test]
fn a_policy_pins_firmware_platform_and_evaluation() {
    let open = verify(&Policy::default(), |intel| intel.body[ATTRIBUTES + 6] = 1).unwrap();
    assert!(!open.firmware_pinned && !open.ours);

    let (measurements, machines) = (vec![Bytes(MR_TD)], vec![open.machine]);
    let policy = Policy { measurements, machines, minimum_tcb_evaluation: 20, ..Policy::default() };
    let pinned = verify(&policy, |_| {}).unwrap();
    assert!(pinned.firmware_pinned && pinned.ours);
    assert_refusal(verify(&policy, |intel| intel.body[136] = 0), "not in tdx.measurements");
    assert_refusal(verify(&policy, |intel| intel.qe_identity["tcbEvaluationDataNumber"] = 19.into()), "evaluation 19");
}

#[test]
fn no_damaged_quote_or_collateral_panics() {
    let intel = Intel::new();
    let (quote, collateral, roots) = (intel.quote(), intel.collateral(), intel.root.as_roots());
    for_any_damage(300, |part, damage| {
        let (mut quote, mut collateral) = (quote.clone(), collateral.clone());
        let parts = [&mut quote, &mut collateral.tcb_info, &mut collateral.qe_identity];
        damage(parts[part.index(parts.len())]);
        if let Ok(verified) = tdx::verify(&quote, &collateral, &Policy::default(), &roots, now()) {
            assert_eq!(verified.report.mr_td.0, MR_TD);
        }
    });
}

#[test]
fn a_pck_chain_or_a_signature_in_another_form_is_refused() {
    let intel = Intel::new();
    let verify = |quote: Vec<u8>, collateral: &Collateral| {
        tdx::verify(&quote, collateral, &Policy::default(), &intel.root.as_roots(), now())
    };
    verify(intel.quote_with_chain(|text| (text + "\0").into()), &intel.collateral()).unwrap();
    let forms: [fn(String) -> Vec<u8>; _] = [
        |text| pem::parse_many(text).unwrap().into_iter().flat_map(pem::Pem::into_contents).collect(),
        |text| "\u{feff}".encode_utf16().chain(text.encode_utf16()).flat_map(u16::to_le_bytes).collect(),
        |text| text.replace('\n', "\r\n").into(),
        |text| text.replace('\n', "\n  ").into(),
        |text| format!("# The chain\n{text}").into(),
    ];
    for form in forms {
        assert_refusal(verify(intel.quote_with_chain(form), &intel.collateral()), "PCK certificates are malformed");
    }

    let mut collateral = intel.collateral();
    let served = String::from_utf8(collateral.tcb_info).unwrap();
    let reply: Value = serde_json::from_str(&served).unwrap();
    let signature = reply["signature"].as_str().unwrap();
    collateral.tcb_info = served.replace(signature, &format!("0x{signature}")).into();
    assert_refusal(verify(intel.quote(), &collateral), "the TCB info is malformed");
}

#[test]
fn a_revocation_list_with_bytes_after_it_is_refused() {
    let intel = Intel::new();
    let mut collateral = intel.collateral();
    collateral.revocation_lists[0].push(0);
    let verified = tdx::verify(&intel.quote(), &collateral, &Policy::default(), &intel.root.as_roots(), now());
    assert_refusal(verified, "a revocation list is malformed");
}
