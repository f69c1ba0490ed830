//! Certificates as PEM or DER, wherever one is given.

use super::{Desk, base64_lines, encodings};
use crate::cli::{assert_bad_input, json};
use crate::support::vendor::Party;
use crate::support::vendor::snp::{Amd, REPORT_DATA};
use crate::support::vendor::tdx::Intel;

/// When the vendors' stand-ins are valid.
const AT: &str = "--at 2030-01-15";

fn pem_of(label: &str, der: &[u8]) -> String {
    format!("-----BEGIN {label}-----\n{}-----END {label}-----\n", base64_lines(der))
}

/// The forms that fit in a TOML string.
fn pasted(der: &[u8]) -> [String; 5] {
    let pem = pem_of("CERTIFICATE", der);
    [
        format!("subject=CN=Ours\n{pem}"),
        pem.replace('\n', " \n\u{a0} "),
        pem.replace('\n', "\n\n"),
        pem.replace('\n', " "),
        base64_lines(der),
    ]
}

fn saved(der: &[u8]) -> Vec<Vec<u8>> {
    let mut all = encodings(&pem_of("CERTIFICATE", der));
    all.extend(pasted(der).map(String::into_bytes));
    all.push(der.to_vec());
    all
}

#[test]
fn a_ca_is_the_same_in_a_flag_and_in_the_settings() {
    let (desk, ca) = (Desk::new(), Party::root().der);
    let cluster = "name = 'a'\nkubernetes.version = 'v1.37.3'\nsettings.ca_files = ['ca']";
    for (number, form) in saved(&ca).into_iter().enumerate() {
        desk.write("ca", &form);
        json(desk.run(&format!("new w{number} --endorsement-ca ca")));
        let policy = json(desk.run(&format!("config check w{number}/policy.toml")));
        assert_eq!(policy["endorsement"]["cas"][0]["certificate"], pem_of("CERTIFICATE", &ca));

        desk.understood(cluster);
        let mut settings = cairn_model::ClusterFile::parse(cluster.as_bytes()).unwrap().settings;
        settings.load(|_| Ok(form.clone())).unwrap();
        assert_eq!(pem::parse(settings.files.get("ca")).unwrap().into_contents(), ca);
    }
}

#[test]
fn a_policy_takes_a_pasted_certificate_and_names_a_bad_one() {
    let (desk, ca) = (Desk::new(), Party::root().der);
    for (key, entry) in [
        ("endorsement.cas", "{ certificate = '''PASTED''' }"),
        ("hardware.roots", "'''PASTED'''"),
        ("hardware.intermediates", "'''PASTED'''"),
        ("hardware.aws.certificates", "'''PASTED'''"),
        ("hardware.azure.certificates", "'''PASTED'''"),
    ] {
        let policy = |pasted: &str| format!("version = 1\n{key} = [{}]", entry.replace("PASTED", pasted));
        for form in pasted(&ca) {
            desk.understood(policy(&form));
        }
        assert_bad_input(desk.check(policy("ca.pem")), &format!("entry 1 of {key}: this is not a certificate"));
    }
}

#[test]
fn a_report_verifies_with_its_certificate_and_data_in_any_form() {
    let (desk, amd) = (Desk::new(), Amd::new());
    desk.write("report", amd.report(|report| report[REPORT_DATA..][..2].copy_from_slice(&[0xab, 0xcd])));
    desk.write("roots", [amd.ark.der.as_slice(), amd.ask.der.as_slice()].concat());
    let spellings = ["abcd", "0XABCD", "AB:cd"].into_iter().cycle();
    for (form, data) in saved(&amd.vcek.der).into_iter().zip(spellings) {
        desk.write("vcek", form);
        let line = format!("evidence snp report --cert vcek --root roots {AT} --report-data {data}");
        assert_eq!(json(desk.run(&line))["measurement"], "4d".repeat(48));
    }
}

#[test]
fn a_collateral_folder_survives_an_editor_and_a_change_of_form() {
    let (desk, intel) = (Desk::new(), Intel::new());
    let collateral = intel.collateral();
    desk.write("quote", intel.quote());
    desk.write("root", &intel.root.der);
    desk.write("tcb-signing-chain.der", collateral.tcb_signing_chain.concat());
    desk.write("root-ca-crl.pem", pem_of("X509 CRL", &collateral.revocation_lists[0]));
    desk.write("pck-crl.der", &collateral.revocation_lists[1]);
    let forms = |json: &[u8]| encodings(&format!("{}\n", str::from_utf8(json).unwrap()));
    for (tcb_info, qe_identity) in forms(&collateral.tcb_info).into_iter().zip(forms(&collateral.qe_identity)) {
        desk.write("tcb-info.json", tcb_info);
        desk.write("qe-identity.json", qe_identity);
        let verified = json(desk.run(&format!("evidence tdx quote --collateral . --root root {AT}")));
        assert_eq!(verified["tcb_status"], "UpToDate");
    }
}
