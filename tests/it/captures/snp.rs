//! SEV-SNP reports, bare and inside Azure's.

use std::path::Path;

use cairn_attest::{Certificates, HardwarePolicy, Roots, parse_certificates, snp};
use serde_json::{Value, json};

use super::case::{Case, accepted, assert_exit, assert_fields, flipped, other_root, system_time, time};
use crate::support::assert_refusal;

fn certificate(case: &Case) -> &'static str {
    if case.folder.join("vlek.pem").exists() { "vlek.pem" } else { "vcek.pem" }
}

fn line(case: &Case, at: &Value) -> String {
    format!("snp report.bin --json --cert {} --at {}", certificate(case), at.as_str().unwrap())
}

pub fn assert_report(got: &Value, expected: &Value, case: &Path) {
    let (report, certificate) = (&expected["report"], &expected["certificate"]);
    let fields = "version guest_svn family_id image_id vmpl signing_key report_data measurement host_data \
                  id_key_digest author_key_digest report_id chip_id current_firmware";
    assert_fields(got, report, fields, case);
    assert_fields(got, &report["policy"], "debug smt_allowed", case);
    for name in ["current_tcb", "reported_tcb", "committed_tcb", "launch_tcb"] {
        assert_fields(&got[name], &report[name], "bootloader tee snp microcode", case);
        assert_eq!(got[name]["fmc"], report[name]["fmc"].as_u64().unwrap_or(0), "{case:?}");
    }
    let in_hex = |field: &str| json!(got[field].as_u64().map(|number| format!("{number:#x}")));
    for field in ["platform_info", "launch_mit_vector", "current_mit_vector"] {
        assert_eq!(in_hex(field), report[field], "{field} of {case:?}");
    }
    assert_eq!(in_hex("guest_policy"), report["policy"]["raw"], "{case:?}");
    assert_eq!((&got["cpuid"], &got["provider"]), (&report["cpuid"], &certificate["csp_id"]), "{case:?}");
    assert_eq!(got["machine"].is_null(), certificate["hw_id"].is_null(), "{case:?}");
    let product = certificate["product_name"].as_str().unwrap().to_lowercase();
    assert!(product.starts_with(got["product"].as_str().unwrap()), "{case:?}");
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn every_report_gives_its_expected_result_and_only_then() {
    for case in Case::with("report.bin") {
        let (expected, dates) = (&case.expected, &case.expected["certificate"]);
        let valid = line(&case, &expected["checks"]["verify_at"]);
        let got = if expected["report"]["policy"]["debug"] == true {
            assert_exit(case.run(&valid), 3, "debug guest");
            case.run_with(&format!("{valid} --policy GIVEN"), "snp = { allow_debug = true, minimum_tcb.milan = {} }")
        } else {
            case.run(&valid)
        };
        assert_report(&accepted(got), expected, &case.folder);

        let changed = flipped(&case.read("report.bin"), 0x90);
        assert_exit(case.run_with(&valid.replace("report.bin", "GIVEN"), changed), 3, "the report's signature");
        assert_exit(case.run_with(&format!("{valid} --root GIVEN"), other_root()), 3, "no trusted root");
        assert_exit(case.run(&line(&case, &time(&dates["not_after"], 1))), 3, "expired at");
        assert_exit(case.run(&line(&case, &time(&dates["not_before"], -1))), 3, "not valid before");
    }
}

/// A library that verifies a report as it would write it again lets these pass.
#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn reserved_bytes_are_signed_too() {
    let case = Case::named("sev-snp/milan-v3");
    let sent = Certificates { chain: parse_certificates(&case.read("vcek.pem")).unwrap(), ..Certificates::default() };
    let (report, policy, roots) = (case.read("report.bin"), HardwarePolicy::default().snp, Roots::built_in());
    let now = system_time(&case.expected["checks"]["verify_at"]);
    let verify = |report: &[u8]| snp::verify(report, &sent, &policy, &roots, now);
    verify(&[report.as_slice(), &[0; 100]].concat()).unwrap();
    for at in [0x0f, 0x3a, 0x4c, 0x18b, 0x19f, 0x1eb, 0x1f8, 0x29f, 0x2a0] {
        assert_refusal(verify(&flipped(&report, at)), "the report's signature");
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn the_command_reads_what_people_have_and_names_what_is_wrong() {
    let case = Case::named("sev-snp/milan-v2");
    let valid = line(&case, &case.expected["checks"]["verify_at"]);
    let output = case.run(&valid);
    assert!(String::from_utf8_lossy(&output.stderr).contains("would refuse this by default: the reported TCB"));
    let got = accepted(output);

    let pem = case.read("vcek.pem");
    let windows = format!("\u{feff}{}", String::from_utf8_lossy(&pem).replace('\n', "\r\n"));
    for form in [pem::parse(&pem).unwrap().into_contents(), windows.into_bytes()] {
        assert_eq!(accepted(case.run_with(&valid.replace("vcek.pem", "GIVEN"), form)), got);
    }
    for at in ["2026-01-01", "1767225600", "2026-01-01T01:00:00+01:00"] {
        assert_eq!(accepted(case.run(&line(&case, &json!(at)))), got);
    }
    accepted(case.run(&format!("{valid} --report-data {}", got["report_data"].as_str().unwrap())));
    let text = String::from_utf8(case.run(&valid.replace(" --json", "")).stdout).unwrap();
    assert!(text.contains(&format!("\nmeasurement: {}\n", got["measurement"].as_str().unwrap())), "{text}");

    assert_exit(case.run(&format!("{valid} --report-data 00")), 3, "the report data is");
    assert_exit(case.run(&format!("{valid} --report-data 0")), 2, "hexadecimal");
    assert_exit(case.run_with(&valid.replace("report.bin", "GIVEN"), [0; 100]), 3, "it has 100 bytes, not 1184");
    assert_exit(case.run_with(&format!("{valid} --policy GIVEN"), ""), 3, "out of date");
    assert_exit(case.run_with(&format!("{valid} --policy GIVEN"), "snp.debug = true"), 2, "unknown field `debug`");
    assert_exit(case.run(&format!("{valid} --crl vcek.pem")), 2, "not one revocation list");
    assert_exit(case.run(&valid.replace("vcek.pem", "report.bin")), 2, "not a certificate");
    assert_exit(case.run(&line(&case, &json!("yesterday"))), 2, "give a time");
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn json_tells_refusals_apart_by_their_codes() {
    let case = Case::named("sev-snp/milan-v3");
    let valid = line(&case, &case.expected["checks"]["verify_at"]);
    let under = |policy: &str| case.run_with(&format!("{valid} --policy GIVEN"), policy);
    let debug = Case::named("sev-snp/milan-v2-debug-policy");
    for (output, code) in [
        (under("snp.minimum_tcb.milan.snp = 255"), "old-tcb"),
        (under(&format!("snp.measurements = ['{}']", "00".repeat(48))), "unknown-firmware"),
        (under("snp.require_revocation_list = true"), "missing-collateral"),
        (case.run(&line(&case, &time(&case.expected["certificate"]["not_after"], 1))), "expired"),
        (case.run_with(&format!("{valid} --root GIVEN"), other_root()), "untrusted-certificate"),
        (debug.run(&line(&debug, &debug.expected["checks"]["verify_at"])), "debug-guest"),
    ] {
        let error = &serde_json::from_slice::<Value>(&output.stdout).unwrap()["error"];
        assert_eq!(error["code"], code);
        assert_exit(output, 3, error["message"].as_str().unwrap());
    }
}
