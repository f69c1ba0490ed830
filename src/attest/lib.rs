//! Verifiers and policy. No I/O, and the caller supplies the clock.

mod anchor;
mod boot;
mod bytes;
pub mod cloud;
pub mod collateral;
mod eventlog;
mod exchange;
mod hardware_policy;
mod pki;
mod policy;
mod reader;
mod refusals;
pub mod snp;
pub mod tdx;
pub mod tpm;
mod verdict;
mod verifier;

pub use anchor::claimed_machine;
pub use boot::judge_rtmrs;
pub use bytes::{Bytes, Measurement};
pub use collateral::{Collateral, Unverified, Wanted};
pub use eventlog::{Bank, Banks, Comparison, Event, EventLog};
pub use exchange::{Binding, Challenge, Evidence, Hello, Purpose, Transcript};
pub use hardware_policy::HardwarePolicy;
pub use pki::{Certificates, Roots, issuer_url, parse_certificates, parse_revocation_list};
pub use policy::{
    AcceptedImage, Admission, Difference, Endorsement, EndorsementCa, Firmware, FirmwarePcr, OnFailure, Policy,
    Reattestation,
};
pub use refusals::{Refusal, RefusalCode};
pub use verdict::{Findings, Pristine, Replayed, Verdict};
pub use verifier::Verifier;
