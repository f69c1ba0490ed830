//! TDX quotes with their collateral.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use super::case::{Case, accepted, assert_exit, assert_fields, flipped, other_root, time};

const LENIENT: &str = "tdx = { allow_debug = true, allow_sept_ve = true, tcb_statuses = ['UpToDate', 'OutOfDate'] }";

/// Holds a command to the expected result under each collateral. Returns its outputs, with all that a policy can allow.
pub fn check_quote(case: &Case, command: &str, file: &str, expected: &Value) -> Vec<Value> {
    let mut outputs = Vec::new();
    for (folder, collateral) in expected["collateral"].as_object().unwrap() {
        let line = |at: &Value| format!("{command} {file} --json --collateral {folder} --at {}", at.as_str().unwrap());
        let (valid, status) = (line(&collateral["verify_at"]), collateral["tcb_status"].as_str().unwrap());
        let lenient = case.run_with(&format!("{valid} --policy GIVEN"), LENIENT);
        match status {
            "NoMatchingTcbLevel" => assert_exit(lenient, 3, status),
            _ => {
                let got = accepted(lenient);
                assert_quote(got.get("tdx").unwrap_or(&got), expected, collateral, &case.folder);
                outputs.push(got);
            }
        }
        match (expected["quote"]["debug"] == true, status) {
            (true, _) => assert_exit(case.run(&valid), 3, "debug guest"),
            (false, "UpToDate") => assert_eq!(Some(&accepted(case.run(&valid))), outputs.last()),
            (false, _) => assert_exit(case.run(&valid), 3, status),
        }

        let changed = flipped(&case.read(file), 200);
        assert_exit(case.run_with(&valid.replace(file, "GIVEN"), changed), 3, "the TDX quote's signature");
        assert_exit(case.run_with(&format!("{valid} --root GIVEN"), other_root()), 3, "no trusted root");
        assert_exit(case.run(&line(&time(&collateral["valid_until"], 1))), 3, "expired at");
        assert_exit(case.run(&line(&time(&collateral["valid_from"], -1))), 3, "not valid before");
    }
    outputs
}

fn assert_quote(got: &Value, expected: &Value, collateral: &Value, case: &Path) {
    let quote = &expected["quote"];
    let fields = "version tee_tcb_svn mr_seam mr_signer_seam seam_attributes td_attributes xfam mr_td mr_config_id \
                  mr_owner mr_owner_config report_data debug sept_ve_disable";
    assert_fields(got, quote, fields, case);
    assert_fields(&got["rtmrs"], quote, "rtmr0 rtmr1 rtmr2 rtmr3", case);
    assert_eq!((&got["tee_tcb_svn2"], &got["mr_servicetd"]), (&quote["tee_tcb_svn2"], &quote["mr_servicetd"]));
    assert_fields(got, &expected["pck"], "fmspc ppid", case);
    let fields = "tcb_status platform_status tdx_module_status qe_status advisory_ids tcb_evaluation_data_number";
    assert_fields(got, collateral, fields, case);
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn every_quote_gives_its_expected_result_and_only_then() {
    for case in Case::with("quote.bin") {
        check_quote(&case, "tdx", "quote.bin", &case.expected);
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn the_enclaves_report_and_each_file_of_the_collateral_are_signed() {
    let case = Case::named("tdx/v4-up-to-date");
    let at = case.expected["collateral"]["collateral-2025-06"]["verify_at"].as_str().unwrap();
    let (original, copy) = (case.folder.join("collateral-2025-06"), TempDir::new().unwrap());
    let line = format!("tdx quote.bin --collateral {} --at {at}", copy.path().display());
    assert_exit(case.run(&line), 2, "tcb-info.json");
    for entry in fs::read_dir(&original).unwrap().map(Result::unwrap) {
        fs::write(copy.path().join(entry.file_name()), fs::read(entry.path()).unwrap()).unwrap();
    }
    for (file, after, cause) in [
        ("tcb-info.json", b"tcbEvaluationDataNumber\":1".as_slice(), "the signature of the TCB info"),
        ("qe-identity.json", b"tcbEvaluationDataNumber\":1", "the signature of the QE identity"),
        ("pck-crl.der", b"\x17\x0d25061", "the signature of the revocation list"),
        ("root-ca-crl.der", b"\x17\x0d2", "the signature of the revocation list"),
    ] {
        let whole = fs::read(original.join(file)).unwrap();
        let at = whole.windows(after.len()).position(|window| window == after).unwrap() + after.len();
        fs::write(copy.path().join(file), flipped(&whole, at)).unwrap();
        assert_exit(case.run(&line), 3, cause);
        fs::write(copy.path().join(file), whole).unwrap();
    }
    assert!(case.run(&line).status.success());
    let changed = flipped(&case.read("quote.bin"), 800);
    assert_exit(case.run_with(&line.replace("quote.bin", "GIVEN"), changed), 3, "the quoting enclave's report is not");
    for (at, cause) in [(4, "not a TDX quote of version 4 or 5"), (764, "certification data of type 7")] {
        assert_exit(case.run_with(&line.replace("quote.bin", "GIVEN"), flipped(&case.read("quote.bin"), at)), 3, cause);
    }
    assert_exit(case.run(&format!("{line} --report-data 00")), 3, "the report data is");
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn a_ccel_must_replay_to_the_quote() {
    let case = Case::named("tdx/v4-with-ccel-gce-cos-113");
    let folder = TempDir::new().unwrap();
    let policy = folder.path().join("policy.toml");
    fs::write(&policy, LENIENT).unwrap();
    let at = case.expected["collateral"]["collateral-2026-01"]["verify_at"].as_str().unwrap();
    let line = format!("tdx quote.bin --json --collateral collateral-2026-01 --at {at} --policy {}", policy.display());
    let run = |log: &[u8]| case.run_with(&format!("{line} --ccel GIVEN"), log);

    let log = case.read("ccel.bin");
    let log = &log[..case.expected["ccel"]["log_length"].as_u64().unwrap() as usize];
    assert_eq!(accepted(run(log))["ccel_checked"], true);
    let header = 65;
    assert_exit(run(&flipped(log, header + 14)), 3, "does not explain RTMR 0");
    assert_exit(run(&log[..header]), 3, "does not explain RTMR 0");
    let record = |index: u8| [[index, 0, 0, 0, 5, 0, 0, 0, 1, 0, 0, 0, 12, 0].as_slice(), &[1; 48], &[0; 4]].concat();
    assert_exit(run(&[log, &record(4)].concat()), 3, "does not explain RTMR 3");
    assert_exit(run(&[log, &record(5)].concat()), 3, "no RTMR's");
}
