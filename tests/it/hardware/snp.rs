//! SEV-SNP reports against their certificate and the policy.

use cairn_attest::snp::{self, Policy, Verified};
use cairn_attest::{Bytes, HardwarePolicy, Refusal};
use cairn_model::text;

use crate::support::assert_refusal;
use crate::support::damage::for_any_damage;
use crate::support::vendor::now;
use crate::support::vendor::snp::{Amd, MEASUREMENT, SNP_LEVELS, VMPL};

fn verify(amd: &Amd, policy: &Policy, edit: impl FnOnce(&mut Vec<u8>)) -> Result<Verified, Refusal> {
    snp::verify(&amd.report(edit), &amd.certificates(), policy, &amd.ark.as_roots(), now())
}

fn policy(toml: &str) -> Policy {
    text::parse_toml::<HardwarePolicy>(format!("[snp]\n{toml}").as_bytes()).unwrap().snp
}

#[test]
fn a_report_must_agree_with_its_certificate() {
    let amd = Amd::new();
    for (at, byte, cause) in [
        (0, 1, "older than version 2"),
        (0x34, 2, "another algorithm"),
        (0x48, 1 << 2, "names a VLEK as its signer"),
        (0x48, 7 << 2, "neither a VCEK nor a VLEK"),
        (SNP_LEVELS[1], 31, "the certificate is for the TCB"),
        (0x1df, 0, "the VCEK is for the chip"),
    ] {
        assert_refusal(verify(&amd, &Policy::default(), |report| report[at] = byte), cause);
    }
    assert_refusal(verify(&Amd::of_product("Future"), &Policy::default(), |_| {}), "cannot read the TCB of \"Future\"");

    let mut long = amd.report(|_| {});
    long[0x2a0 + 48] = 1;
    assert_refusal(snp::verify(&long, &amd.certificates(), &Policy::default(), &amd.ark.as_roots(), now()), "too long");
}

#[test]
fn a_newer_version_unknown_bits_and_a_masked_chip_are_accepted() {
    let amd = Amd::new();
    let newer = verify(&amd, &Policy::default(), |report| {
        (report[0], report[0x47], report[0x188], report[0x290]) = (9, 0x80, 0xee, 1);
        report[0x1a0..0x1e0].fill(0);
    });
    let newer = newer.unwrap();
    assert_eq!(newer.report.version, 9);
    assert!(newer.machine.is_some());
    assert_eq!(newer.machine, verify(&amd, &Policy::default(), |_| {}).unwrap().machine);
}

#[test]
fn zeros_after_a_report_are_ignored() {
    let amd = Amd::new();
    let padded = [amd.report(|_| {}), vec![0; 3000]].concat();
    let verified = snp::verify(&padded, &amd.certificates(), &Policy::default(), &amd.ark.as_roots(), now());
    assert_eq!(verified.unwrap().report.measurement, Bytes(MEASUREMENT));
}

#[test]
fn the_default_policy_refuses_what_one_setting_allows() {
    let amd = Amd::new();
    for (at, byte, cause, setting) in [
        (0x0a, 3 | 8, "debug guest", "allow_debug = true"),
        (0x0a, 3 | 4, "migration agent", "allow_migration = true"),
        (VMPL, 4, "VMPL 4", "max_vmpl = 4"),
        (SNP_LEVELS[0], 23, "the current TCB is out of date", "minimum_tcb.milan.snp = 23"),
        (SNP_LEVELS[2], 23, "the committed TCB is out of date", "minimum_tcb.milan.snp = 23"),
        (SNP_LEVELS[3], 23, "the launch TCB is out of date", "minimum_tcb.milan.snp = 23"),
    ] {
        assert_refusal(verify(&amd, &policy(""), |report| report[at] = byte), cause);
        verify(&amd, &policy(setting), |report| report[at] = byte).unwrap();
    }
    assert_refusal(verify(&amd, &policy("minimum_tcb.milan.microcode = 1"), |_| {}), "the reported TCB is out of date");
}

#[test]
fn only_a_listed_measurement_is_pinned_and_only_a_listed_chip_ours() {
    let amd = Amd::new();
    let open = verify(&amd, &Policy::default(), |_| {}).unwrap();
    assert!(!open.firmware_pinned && !open.ours);

    let listed = format!("measurements = ['{}']\nmachines = ['{}']", Bytes(MEASUREMENT), open.machine.unwrap());
    let pinned = verify(&amd, &policy(&listed), |_| {}).unwrap();
    assert!(pinned.firmware_pinned && pinned.ours);
    assert_refusal(verify(&amd, &policy(&listed), |report| report[0x90] = 0), "not in snp.measurements");
}

#[test]
fn no_signed_report_panics() {
    let amd = Amd::new();
    for_any_damage(40, |_, damage| drop(verify(&amd, &Policy::default(), damage)));
}
