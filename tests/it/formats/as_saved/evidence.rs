//! Evidence that was saved as hex, base64 or JSON is bad input, and never gets a verdict.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use cairn_channel::archive::{self, Visit};
use serde_json::json;

use super::{Desk, POLICY, base64_lines, encodings, filled};
use crate::cli::{assert_bad_input, json};
use crate::support::vendor::snp::Amd;
use crate::support::vendor::tdx::Intel;

const AT: &str = "--at 2030-01-15";
const ADVICE: &str = "decode hex with `xxd -r -p` and base64 with `base64 -d`, or take a field out with `jq -r`";

fn encoded(bytes: &[u8]) -> Vec<Vec<u8>> {
    let spaced: Vec<_> = bytes.iter().map(|byte| format!("{byte:02X}")).collect();
    vec![
        format!("0x{}\n", hex::encode(bytes)).into(),
        spaced.join(" ").into(),
        BASE64_URL_SAFE_NO_PAD.encode(bytes).into(),
        encodings(&base64_lines(bytes)).remove(1),
        json!({ "quote": BASE64_STANDARD.encode(bytes) }).to_string().into(),
        json!(bytes).to_string().into(),
    ]
}

/// With a SEV-SNP report, a TDX quote and its collateral, which pass as they are.
fn desk() -> (Desk, Vec<u8>) {
    let (desk, amd, intel) = (Desk::workspace(), Amd::new(), Intel::new());
    let (collateral, report) = (intel.collateral(), amd.report(|_| {}));
    desk.write("report", &report);
    desk.write("vcek", &amd.vcek.der);
    desk.write("quote", intel.quote());
    desk.write("roots", [amd.ark.der.as_slice(), &amd.ask.der, &intel.root.der].concat());
    desk.write("tcb-info.json", &collateral.tcb_info);
    desk.write("qe-identity.json", &collateral.qe_identity);
    desk.write("tcb-signing-chain.der", collateral.tcb_signing_chain.concat());
    desk.write("root-ca-crl.der", &collateral.revocation_lists[0]);
    desk.write("pck-crl.der", &collateral.revocation_lists[1]);
    json(desk.run(&format!("evidence snp report --cert vcek --root roots {AT}")));
    json(desk.run(&format!("evidence tdx quote --collateral . --root roots {AT}")));
    (desk, report)
}

#[test]
fn every_input_that_was_saved_as_text_is_refused_with_the_way_back() {
    let (desk, report) = desk();
    desk.write("key", &crate::support::vendor::Party::root().der);
    let mut forms = encoded(&report);
    forms.push(b"00000000: 0300 0000 0000 0000  ........\n".into());
    let is_text = format!("this is text, and not binary evidence; {ADVICE}");
    let mut forms: Vec<_> = forms.into_iter().map(|form| (form, is_text.as_str())).collect();
    forms.push((Vec::new(), "the file is empty"));
    for (form, cause) in forms {
        desk.write("given", form);
        for line in [
            "evidence eventlog given",
            "evidence quote given --signature report --key key",
            "evidence quote report --signature given --key key",
            "evidence quote report --signature report --key key --eventlog given",
            "evidence snp given --cert vcek",
            "evidence tdx given --collateral .",
            "evidence tdx quote --collateral . --ccel given",
            "evidence azure given --cert vcek",
            "evidence azure report --td-quote given --collateral .",
            "evidence nitro given",
            // The mirrors are on this machine, so that a broken check calls nobody else.
            "collateral fetch --snp given --amd-url http://127.0.0.1:1",
            "collateral fetch --tdx given --intel-url http://127.0.0.1:1",
        ] {
            assert_bad_input(desk.run(line), &format!("given: {cause}"));
        }
    }
}

#[test]
fn so_do_certificates_collateral_and_saved_evidence() {
    let (desk, report) = desk();
    desk.write("policy.toml", filled(POLICY));
    for form in encoded(&report) {
        desk.write("given", form);
        for line in [
            "evidence snp report --cert given",
            "evidence snp report --cert vcek --crl given",
            "evidence gcp given",
            "evidence quote report --signature report --key given",
        ] {
            assert_bad_input(desk.run(line), ADVICE);
        }
    }
    for form in encoded(&archive::write(&[Visit::default()]).unwrap()) {
        desk.write("given", form);
        assert_bad_input(desk.run("verify --saved given"), ADVICE);
    }
    let tcb_info = desk.read("tcb-info.json");
    for form in [hex::encode(&tcb_info), base64_lines(tcb_info.as_bytes()), json!(tcb_info).to_string()] {
        desk.write("tcb-info.json", form);
        let output = desk.run(&format!("evidence tdx quote --collateral . --root roots {AT}"));
        assert_bad_input(output, &format!("tcb-info.json: this is not a JSON object; {ADVICE}"));
    }
}
