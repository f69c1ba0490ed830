//! TPM quotes, signatures and public areas, and TDX quotes with their collateral.

use std::hint::black_box;
use std::time::SystemTime;

use cairn_attest::tpm::{AnyQuote, AttestationKey, EndorsementKey, Key, Quote};
use cairn_attest::{Bank, Banks, Wanted, tdx};
use cairn_model::Digest;
use serde_json::Value;

use super::signers::{attest, attestation_key, sized, tpm_signature, with_intel};
use super::{Parser, Target};
use crate::support::vendor::tdx::Intel;

const ENCLAVE_REPORT_BYTES: usize = 384;
const MODULUS: [u8; 256] = [0xc5; 256];

pub const TARGET: Target = Target {
    name: "quote",
    parsers: &[
        Parser {
            run: signed_quote,
            seeds: || vec![resting()],
            captures: &["tpm-quote.attest", "tpm-quote-sha384.attest"],
        },
        Parser { run: signature, seeds: || vec![tpm_signature(&resting())], captures: &["tpm-quote.sig"] },
        Parser { run: public_area, seeds: public_areas, captures: &["ak-public.tpmt", "ak-public.pem"] },
        Parser {
            run: tdx_quote,
            seeds: || vec![with_intel(|intel| intel.quote())],
            captures: &["quote.bin", "td-quote.bin"],
        },
        Parser { run: signed_tdx_reports, seeds: tdx_reports, captures: &[] },
        Parser { run: signed_tdx_collateral, seeds: tdx_collateral, captures: &[] },
    ],
};

/// A quote of PCRs that nothing has extended.
fn resting() -> Vec<u8> {
    attest(b"nonce", &Digest::of([0_u8; 16 * 32]).0)
}

fn signed_quote(input: &[u8]) -> bool {
    let (key, signature) = (attestation_key(), tpm_signature(input));
    let Ok(quote) = AnyQuote::verify(&key, input, &signature) else { return false };
    let banks: Banks = [Bank::Sha1, Bank::Sha256, Bank::Sha384, Bank::Sha512]
        .map(|bank| (bank, (0..24).map(|pcr| (pcr, bank.resting_value(pcr))).collect()))
        .into();
    let is_covered = quote.pcrs(&banks).is_ok();
    let admits = Quote::verify(&key, input, &signature).and_then(|quote| quote.pcrs(&banks[&Bank::Sha256])).is_ok();
    assert!(is_covered || !admits);
    admits
}

fn signature(input: &[u8]) -> bool {
    let (quote, nobodys) = (resting(), Key::Rsa { modulus: MODULUS.to_vec(), exponent: 65537 });
    assert!(AnyQuote::verify(&nobodys, &quote, input).is_err());
    AnyQuote::verify(&attestation_key(), &quote, input).is_ok()
}

fn public_area(input: &[u8]) -> bool {
    black_box((Key::parse(input).is_ok(), EndorsementKey::parse(input).is_ok()));
    AttestationKey::parse(input).is_ok()
}

fn public_areas() -> Vec<Vec<u8>> {
    // Its type, SHA-256, a restricted signing key's attributes, no policy, no cipher, and its scheme with SHA-256.
    let start = |kind: u8, scheme: u8| vec![0, kind, 0, 0x0b, 0, 5, 0, 0x72, 0, 0, 0, 0x10, 0, scheme, 0, 0x0b];
    vec![
        [start(0x01, 0x14), vec![8, 0, 0, 0, 0, 0], sized(&MODULUS)].concat(),
        [start(0x23, 0x18), vec![0, 3, 0, 0x10], sized(&[1; 32]), sized(&[2; 31])].concat(),
    ]
}

fn tdx_quote(input: &[u8]) -> bool {
    Wanted::of_tdx(input).is_ok() && with_intel(|intel| verifies(intel, input))
}

/// The quoting enclave's report, and then the guest's.
fn signed_tdx_reports(input: &[u8]) -> bool {
    let Some((enclave, guest)) = input.split_at_checked(ENCLAVE_REPORT_BYTES) else { return false };
    with_intel(|intel| {
        // The rest names the quoting key, which each process makes anew.
        intel.enclave_report[..320].copy_from_slice(&enclave[..320]);
        intel.body = guest.to_vec();
        verifies(intel, &intel.quote())
    })
}

fn tdx_reports() -> Vec<Vec<u8>> {
    vec![with_intel(|intel| [intel.enclave_report.clone(), intel.body.clone()].concat())]
}

/// The TCB info and the QE identity, in a JSON array.
fn signed_tdx_collateral(input: &[u8]) -> bool {
    let Ok((tcb_info, qe_identity)) = serde_json::from_slice::<(Value, Value)>(input) else { return false };
    with_intel(|intel| {
        (intel.tcb_info, intel.qe_identity) = (tcb_info, qe_identity);
        verifies(intel, &intel.quote())
    })
}

fn tdx_collateral() -> Vec<Vec<u8>> {
    vec![with_intel(|intel| serde_json::to_vec(&[&intel.tcb_info, &intel.qe_identity]).unwrap())]
}

fn verifies(intel: &Intel, quote: &[u8]) -> bool {
    tdx::verify(quote, &intel.collateral(), &tdx::Policy::default(), &intel.root.as_roots(), SystemTime::now()).is_ok()
}
