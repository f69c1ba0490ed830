//! Firmware logs and CCELs.

use std::fs;

use cairn_attest::{Bank, EventLog};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::case::{Case, accepted, assert_exit, assert_fields, evidence, flipped};
use crate::support::assert_refusal;
use crate::support::damage::for_any_damage;

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn every_log_replays_to_its_expected_registers() {
    for (file, part, fields) in
        [("eventlog.bin", "eventlog", "format startup_locality pcrs"), ("ccel.bin", "ccel", "format rtmrs")]
    {
        for case in Case::with(file) {
            let expected = case.expected.get(part).unwrap_or(&case.expected);
            let got = accepted(case.run(&format!("eventlog {file} --json")));
            assert_fields(&got, expected, fields, &case.folder);

            let events = got["events"].as_array().unwrap();
            let count = |field: &str, value: Value| events.iter().filter(|event| event[field] == value).count();
            assert_eq!(events.len(), expected["records_including_header"], "{:?}", case.folder);
            assert_eq!(count("register", Value::Null), expected["no_action_records"], "{:?}", case.folder);
            assert_eq!(count("data_matches", json!(false)), 0, "{:?}", case.folder);

            let described = |text: &str| count("description", json!(text)) > 0;
            let secure_boot = &expected["secure_boot_variable"];
            assert_eq!(described("SecureBoot: 01"), secure_boot == true, "{:?}", case.folder);
        }
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn events_are_described_and_changed_data_is_pointed_out() {
    let case = Case::named("tdx/v4-with-ccel-gce-cos-113");
    let listed = |log: &[u8]| String::from_utf8(case.run_with("eventlog GIVEN", log).stdout).unwrap();
    let log = case.read("ccel.bin");
    let text = listed(&log);
    for line in [
        "rtmr0  EV_EFI_HANDOFF_TABLES2  TdxTable\n",
        "rtmr1  EV_EFI_ACTION  Calling EFI Application from Boot Option\n",
        "rtmr1  EV_EFI_BOOT_SERVICES_APPLICATION  PciRoot(0x0)/Pci(",
        "/HD(12)/\\EFI\\BOOT\\BOOTX64.EFI\n",
        "rtmr2  EV_IPL  kernel_cmdline: /syslinux/vmlinuz.A ",
        "rtmrs.rtmr2: 4969684dc873",
    ] {
        assert!(text.contains(line), "no {line:?} in {text}");
    }
    for data in [b"vmlinuz.A init=".as_slice(), b"Calling EFI", b"B\0o\0o\0t\0\0", b"EFI PART"] {
        let at = log.windows(data.len()).rposition(|window| window == data).unwrap();
        assert_eq!(listed(&flipped(&log, at)).matches("DOES NOT MATCH").count(), 1, "{data:?}");
    }
    assert!(accepted(case.run("eventlog ccel.bin --kind tpm --json"))["pcrs"]["sha384"]["1"].is_string());
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn a_damaged_log_is_described_in_safe_lines_or_refused() {
    for (name, file) in [
        ("tpm-eventlog/fedora-37-systemd-boot", "eventlog.bin"),
        ("tpm-eventlog/gce-debian-10-sha1-format", "eventlog.bin"),
        ("tdx/ccel-only-ovmf", "ccel.bin"),
    ] {
        let case = Case::named(name);
        let log = &case.read(file)[..case.expected["log_length"].as_u64().unwrap() as usize];
        for_any_damage(300, |_, damage| {
            let mut log = log.to_vec();
            damage(&mut log);
            let Ok(log) = EventLog::parse_any_format(&log) else { return };
            let _ = (log.looks_like_ccel(), log.compare(&log.predict()));
            for record in log.records() {
                let (_, description) = (record.data_matches(), record.description());
                assert!(description.chars().count() <= 203 && !description.contains(char::is_control));
            }
        });
    }
}

/// A record of the SHA-1 format.
fn record(pcr: u32, kind: u32, data: &[u8]) -> Vec<u8> {
    let length = u32::try_from(data.len()).unwrap();
    [&pcr.to_le_bytes(), &kind.to_le_bytes(), &Bank::Sha1.hash(data)[..], &length.to_le_bytes(), data].concat()
}

#[test]
fn a_log_of_sha1_digests_is_listed_but_admits_no_node() {
    let hcrtm = record(0, 0x8000_0010, b"HCRTM");
    let log = EventLog::parse_any_format(&hcrtm).unwrap();
    let extended = Bank::Sha1.hash(&[&[0; 19], [4].as_slice(), &Bank::Sha1.hash(b"HCRTM")].concat());
    assert_eq!(log.replay(Bank::Sha1), [(0, extended)].into());
    assert_refusal(EventLog::parse(&hcrtm), "not in the crypto-agile format");
}

#[test]
fn a_file_that_is_no_log_is_bad_input() {
    let folder = TempDir::new().unwrap();
    let whole = record(4, 5, b"text");
    let header = |count: u8, size: u8| {
        record(0, 3, &[b"Spec ID Event03\0".as_slice(), &[0; 8], &[count, 0, 0, 0, 0x0b, 0, size, 0]].concat())
    };
    for (bytes, options, cause) in [
        (b"".as_slice(), "", "is empty"),
        (&[0; 64], "", "is empty"),
        (b"version: 1\nevents:\n- EventNum: 0\n  PCRIndex: 0\n", "", "this is text"),
        (&[0x81; 64], "", "does not exist"),
        (&whole[..whole.len() - 1], "", "cut short"),
        (&header(0, 32), "", "lists 0 hash algorithms"),
        (&header(1, 20), "", "a size of 20 bytes"),
        (&[&header(1, 32), [4, 0, 0, 0, 5, 0, 0, 0, 17, 0, 0, 0].as_slice()].concat(), "", "has 17 digests"),
        (&whole, " --kind ccel", "not a CCEL"),
    ] {
        fs::write(folder.path().join("log"), bytes).unwrap();
        assert_exit(evidence(folder.path(), &format!("eventlog log{options}")), 2, cause);
    }
    assert_exit(evidence(folder.path(), "eventlog absent"), 2, "cannot read absent");
}
