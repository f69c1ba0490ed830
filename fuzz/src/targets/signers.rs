//! Vendors and a TPM that sign whatever the fuzzer made, so that it reaches the checks behind a signature.

use std::sync::{LazyLock, Mutex, PoisonError};

use cairn_attest::tpm::Key;
use rcgen::KeyUsagePurpose::DigitalSignature;

use crate::support::vendor::tdx::Intel;
use crate::support::vendor::{Party, der, extension, in_the_present};

pub static CLOUD_ROOT: LazyLock<Party> = LazyLock::new(|| in_the_present(Party::root));
static ATTESTATION_KEY: LazyLock<Party> = LazyLock::new(Party::root);

/// Google's, for [`attestation_key`].
pub static KEY_CERTIFICATE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let named = [der(12, b"zone"), der(2, &[7]), der(12, b"project"), der(2, &[1]), der(12, b"name")].concat();
    let production = der(0xa0, &der(0x30, &der(0xa1, &der(1, &[0xff]))));
    let instance = extension("1.3.6.1.4.1.11129.2.1.21", der(0x30, &[named, production].concat()));
    in_the_present(|| {
        CLOUD_ROOT.certify(&attestation_key(), |params| {
            params.key_usages = vec![DigitalSignature];
            params.custom_extensions = vec![instance];
        })
    })
});

/// Lends a TDX platform, and undoes the changes to what it signs.
pub fn with_intel<T>(work: impl FnOnce(&mut Intel) -> T) -> T {
    static INTEL: LazyLock<Mutex<Intel>> = LazyLock::new(|| Mutex::new(in_the_present(Intel::new)));
    let mut guard = INTEL.lock().unwrap_or_else(PoisonError::into_inner);
    let intel: &mut Intel = &mut guard;
    let before = (intel.body.clone(), intel.enclave_report.clone(), intel.tcb_info.clone(), intel.qe_identity.clone());
    let outcome = in_the_present(|| work(&mut *intel));
    (intel.body, intel.enclave_report, intel.tcb_info, intel.qe_identity) = before;
    outcome
}

pub fn attestation_key() -> Key {
    Key::P256 { point: ATTESTATION_KEY.public_key().to_vec() }
}

/// A TPMS_ATTEST over the first 16 PCRs of the SHA-256 bank.
pub fn attest(value: &[u8], pcr_digest: &[u8]) -> Vec<u8> {
    let selection = vec![0, 0, 0, 1, 0, 0x0b, 3, 0xff, 0xff, 0];
    [b"\xffTCG\x80\x18".to_vec(), sized(&[]), sized(value), vec![0; 25], selection, sized(pcr_digest)].concat()
}

/// A TPMT_SIGNATURE.
pub fn tpm_signature(message: &[u8]) -> Vec<u8> {
    let pair = ATTESTATION_KEY.sign(message);
    [vec![0, 0x18, 0, 0x0b], sized(&pair[..32]), sized(&pair[32..])].concat()
}

/// A TPM2B.
pub fn sized(bytes: &[u8]) -> Vec<u8> {
    [u16::try_from(bytes.len()).unwrap().to_be_bytes().as_slice(), bytes].concat()
}
