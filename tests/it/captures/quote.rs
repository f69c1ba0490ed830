//! TPM quotes: RSA and P-256, and each bank.

use cairn_attest::tpm::{AnyQuote, Key, Quote};
use serde_json::{Value, json};

use super::case::{Case, accepted, assert_exit, assert_fields, flipped};
use crate::support::assert_refusal;
use crate::support::damage::for_any_damage;

/// Each quote's file name without its ending, and what is expected of it.
fn quotes(case: &Case) -> Vec<(String, &Value)> {
    match case.expected["tpm_quotes"].as_object() {
        Some(banks) => banks.iter().map(|(bank, expected)| (format!("tpm-quote-{bank}"), expected)).collect(),
        None => vec![("tpm-quote".into(), &case.expected["tpm_quote"])],
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn every_quote_gives_its_expected_result() {
    for case in Case::with("pcrs.json") {
        for (name, expected) in quotes(&case) {
            let log = case.expected.get("eventlog");
            let line = format!(
                "quote {name}.attest --signature {name}.sig --key ak-public.pem --pcrs pcrs.json --json --nonce={}{}",
                expected["nonce"].as_str().unwrap(),
                log.map_or("", |_| " --eventlog eventlog.bin"),
            );
            let output = case.run(&line);
            let warned = String::from_utf8_lossy(&output.stderr).contains("SHA-1");
            let got = accepted(output);
            assert_fields(&got, expected, "nonce pcr_selection pcr_digest", &case.folder);
            let hash = expected["signature_scheme"].as_str().unwrap().split_once('-').unwrap().1;
            assert_eq!(got["signature_hash"], hash);

            let bank = expected["pcr_selection"].as_object().unwrap().keys().next().unwrap();
            assert_eq!(got["pcrs"], json!({ bank: case.json("pcrs.json")[bank] }));
            assert_eq!(warned, bank == "sha1");
            if let Some(log) = log {
                let mut unlogged = log["quoted_pcrs_extended_but_not_in_log"].as_array().unwrap().clone();
                unlogged.retain(|pcr| pcr.as_str().unwrap().starts_with(bank));
                assert_eq!(got["extended_but_not_in_log"], json!(unlogged));
            }
        }
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn a_quote_with_any_byte_changed_is_refused() {
    for case in Case::with("pcrs.json") {
        let key = Key::parse(&case.read("ak-public.pem")).unwrap();
        for (name, _) in quotes(&case) {
            let (attest, signature) = (case.read(&format!("{name}.attest")), case.read(&format!("{name}.sig")));
            AnyQuote::verify(&key, &attest, &signature).unwrap();
            for at in 0..attest.len() {
                assert_refusal(AnyQuote::verify(&key, &flipped(&attest, at), &signature), "signature");
            }
        }
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn only_sha256_quotes_could_admit_a_node() {
    for (name, file, cause) in [
        ("tpm-quote/gce-windows-rsa-sha1", "tpm-quote", Some("signed with sha1")),
        ("gcp/cos-85-rsa-no-nonce", "tpm-quote-sha1", Some("the SHA-256 bank alone")),
        ("gcp/cos-85-rsa-no-nonce", "tpm-quote-sha256", None),
    ] {
        let case = Case::named(name);
        let key = Key::parse(&case.read("ak-public.tpmt")).unwrap();
        let (attest, signature) = (case.read(&format!("{file}.attest")), case.read(&format!("{file}.sig")));
        let outcome = Quote::verify(&key, &attest, &signature);
        match cause {
            Some(cause) => assert_refusal(outcome, cause),
            None => assert!(outcome.is_ok()),
        }
    }
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn other_values_nonces_keys_and_logs_are_refused() {
    let case = Case::named("tpm-quote/gce-windows-rsa-sha1");
    let quote = "quote tpm-quote.attest --signature tpm-quote.sig --json";
    let line = |options: &str| format!("{quote} --key ak-public.pem {options}");
    assert_eq!(accepted(case.run(&line("--eventlog eventlog.bin")))["pcrs"], case.json("pcrs.json"));

    let mut pcrs = case.json("pcrs.json");
    pcrs["sha1"]["7"] = json!("00".repeat(20));
    assert_exit(case.run_with(&line("--pcrs GIVEN"), pcrs.to_string()), 3, "not the ones that the TPM quoted");
    assert_exit(case.run_with(&line("--pcrs GIVEN"), "{}"), 3, "no sha1 value for the quoted PCR 0");
    assert_exit(case.run_with(&line("--pcrs GIVEN"), r#"{"sha1": {"0": "00"}}"#), 2, "40 hexadecimal digits");
    assert_exit(case.run(&line("--nonce 00")), 3, "includes the nonce");

    let log = flipped(&case.read("eventlog.bin"), 8);
    assert_exit(case.run_with(&line("--pcrs pcrs.json --eventlog GIVEN"), &log), 3, "value of PCR sha1:0");
    assert_exit(case.run_with(&line("--eventlog GIVEN"), &log), 3, "the log alone does not explain");
    let other = "--pcrs pcrs.json --eventlog ../../tpm-eventlog/fedora-37-systemd-boot/eventlog.bin";
    assert_exit(case.run(&line(other)), 3, "no digests for the banks");

    assert_exit(case.run(&format!("{quote} --key ../../gcp/cos-85-rsa-no-nonce/ak-cert.pem")), 3, "signature");
    assert_exit(case.run(&format!("{quote} --key pcrs.json")), 2, "not an RSA or P-256 key");
}

#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn a_key_is_the_same_in_every_form_and_no_damage_panics() {
    let case = Case::named("gcp/cos-85-rsa-no-nonce");
    let der = |file| pem::parse(case.read(file)).unwrap().into_contents();
    let area = case.read("ak-public.tpmt");
    let sized = [&(area.len() as u16).to_be_bytes(), area.as_slice()].concat();
    let forms = [area, sized, der("ak-public.pem"), der("ak-cert.pem"), case.read("ak-cert.pem")];
    let key = Key::parse(&case.read("ak-public.pem"));
    assert!(key.is_ok() && forms.iter().all(|form| Key::parse(form) == key));
    for_any_damage(1000, |form, damage| {
        let mut form = form.get(&forms).clone();
        damage(&mut form);
        let _ = Key::parse(&form);
    });
}
