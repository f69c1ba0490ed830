//! Intel TDX quotes.

pub(super) mod choose;
mod collateral;
mod policy;
mod quote;
mod tcb;

use std::time::SystemTime;

use cairn_model::{Digest, MachineId};
use serde::Serialize;

use super::{Bytes, EventLog, Measurement, Refusal, Roots, refuse};
pub use collateral::Collateral;
use collateral::{QE_IDENTITY, TCB_INFO};
pub use policy::Policy;
use quote::Platform;
pub(super) use quote::Quote;
pub use quote::Report;
pub use tcb::{Assessment, TcbStatus};

/// The firmware leaves this register to the guest, whose events need not be in the CCEL.
const GUEST_RTMR: usize = 3;

/// A quote that Intel's hardware signed and the policy accepts.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verified {
    /// What was signed. The caller must compare its report data with its own.
    #[serde(flatten)]
    pub report: Report,
    /// Intel's judgement of the platform, by the collateral that was given.
    #[serde(flatten)]
    pub tcb: Assessment,
    tcb_evaluation_data_number: u32,
    fmspc: Bytes<6>,
    ppid: Bytes<16>,
    /// The platform, which all guests of a host share.
    pub machine: MachineId,
    /// Whether the policy lists the platform.
    pub ours: bool,
    /// Whether the policy lists the MRTD. If not, unknown firmware wrote the RTMRs, and they prove nothing.
    pub firmware_pinned: bool,
}

/// Accepts a quote that leads to Intel's root, if its collateral is current at `now` and the policy agrees.
pub fn verify(
    quote: &[u8],
    collateral: &Collateral,
    policy: &Policy,
    roots: &Roots,
    now: SystemTime,
) -> Result<Verified, Refusal> {
    verify_with(&Quote::parse(quote)?, [collateral; 2], policy, roots, now)
}

/// Takes the TCB info from one set and the QE identity from another.
fn verify_with(
    quote: &Quote,
    [of_platform, of_enclave]: [&Collateral; 2],
    policy: &Policy,
    roots: &Roots,
    now: SystemTime,
) -> Result<Verified, Refusal> {
    let pck = of_platform.chain("the PCK certificate", &quote.pck_chain, roots, now)?;
    quote.check_signatures(&pck)?;
    let platform = Platform::of(&pck.leaf)?;
    let (tcb_info, platform_evaluation) = TCB_INFO.open(of_platform, roots, now)?;
    let (enclave, enclave_evaluation) = QE_IDENTITY.open(of_enclave, roots, now)?;
    let evaluation = platform_evaluation.min(enclave_evaluation);
    let tcb = Assessment::new(&tcb_info, &enclave, &platform, quote)?;
    policy.judge(&quote.report, &tcb, evaluation)?;

    let machine = MachineId(Digest::of_parts("cairn tdx platform", &[&platform.ppid.0]).0);
    Ok(Verified {
        report: quote.report.clone(),
        tcb,
        tcb_evaluation_data_number: evaluation,
        fmspc: platform.fmspc,
        ppid: platform.ppid,
        machine,
        ours: policy.machines.contains(&machine),
        firmware_pinned: policy.measurements.contains(&quote.report.mr_td),
    })
}

/// The guest that a quote says it is of, unverified: its platform, and what the host gave it at launch.
pub(super) fn claimed_guest(quote: &[u8]) -> Result<MachineId, Refusal> {
    let quote = Quote::parse(quote)?;
    let (platform, _) = quote.claimed_platform()?;
    Ok(MachineId(Digest::of_parts("cairn tdx guest", &[&platform.ppid.0, &quote.report.mr_config_id.0]).0))
}

impl Verified {
    /// Checks that a CCEL replays to RTMRs 0 to 2, and to RTMR 3 if it has records for that.
    pub fn check_log(&self, ccel: &EventLog) -> Result<(), Refusal> {
        for (number, (replayed, quoted)) in ccel.rtmrs()?.into_iter().zip(self.report.rtmrs).enumerate() {
            if number == GUEST_RTMR && replayed.is_none() {
                continue;
            }
            let replayed = replayed.unwrap_or_else(|| Measurement::ZERO.0.to_vec());
            if replayed != quoted.0 {
                refuse!(
                    LogMismatch,
                    "the CCEL does not explain RTMR {number}: it gives {}, not {quoted}",
                    hex::encode(replayed)
                );
            }
        }
        Ok(())
    }
}
