//! AMD SEV-SNP attestation reports.

mod choose;
mod policy;
mod report;
mod tcb;

use std::time::SystemTime;

use cairn_model::{Digest, MachineId, text};
use ring::signature::ECDSA_P384_SHA384_FIXED;
use serde::Serialize;
use x509_parser::prelude::X509Certificate;

use super::pki::{self, Chain, der_value};
use super::{Bytes, Certificates, Refusal, Roots, refusal, refuse};
pub(super) use choose::{Claimed, KeyFacts, choose};
pub use policy::Policy;
pub use report::Report;
pub(super) use report::{Cpuid, SigningKey};
pub use tcb::{MinimumTcb, Product, Tcb};

/// AMD's extensions lie under this OID.
const AMD: &str = "1.3.6.1.4.1.3704.1";

/// A report that AMD's hardware signed and the policy accepts. It covers the launch and has no register to extend,
/// so by itself it gives no assurance.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verified {
    /// What was signed. The caller must compare its report data with its own.
    #[serde(flatten)]
    pub report: Report,
    /// As the certificate names it.
    pub product: Product,
    /// The chip, which all guests of a host share. A VLEK names none.
    pub machine: Option<MachineId>,
    /// The cloud provider that holds the VLEK.
    pub provider: Option<String>,
    /// Whether the policy lists the chip.
    pub ours: bool,
    /// Whether the policy lists the launch measurement. If not, any software could have asked for the report.
    pub firmware_pinned: bool,
    revocation_checked: bool,
}

/// What AMD certified about a VCEK or VLEK.
struct Endorsed<'a> {
    product: Product,
    tcb: Tcb,
    chip: Option<&'a [u8]>,
    provider: Option<String>,
}

/// `certificates` starts with the VCEK or VLEK. Bytes after the report are ignored.
pub fn verify(
    report: &[u8],
    certificates: &Certificates,
    policy: &Policy,
    roots: &Roots,
    now: SystemTime,
) -> Result<Verified, Refusal> {
    let (signed, signature) = report::split(report)?;
    let chain = Chain::verify("the VCEK or VLEK", &certificates.chain, &roots.amd, None, now)?;
    // AMD's root revokes its intermediates. A VCEK is retired by raising the minimum TCB.
    let revocation_checked = chain.check_revocation(&certificates.revocation_lists, now)?.last() == Some(&true);
    if policy.require_revocation_list && !revocation_checked {
        refuse!(
            MissingCollateral,
            "snp.require_revocation_list is set, and there is no revocation list from AMD's root"
        );
    }
    if !chain.signed(&ECDSA_P384_SHA384_FIXED, signed, &signature) {
        refuse!(
            BadSignature,
            "the report's signature is not the certificate's: it was changed, or is from another chip or TCB"
        );
    }
    let endorsed = Endorsed::read(&chain.leaf)?;
    let report = Report::parse(signed, endorsed.product)?;
    endorsed.check(&report)?;
    policy.judge(&report, endorsed.product)?;

    let machine = endorsed.chip.map(|chip| MachineId(Digest::of_parts("cairn sev-snp chip", &[chip]).0));
    Ok(Verified {
        product: endorsed.product,
        machine,
        provider: endorsed.provider,
        ours: machine.is_some_and(|machine| policy.machines.contains(&machine)),
        firmware_pinned: policy.measurements.contains(&report.measurement),
        revocation_checked,
        report,
    })
}

/// The guest that a report says it is of, unverified: its chip, and what the host gave it at launch.
pub(super) fn claimed_guest(report: &[u8]) -> Result<MachineId, Refusal> {
    // Only the TCBs are read differently for another product.
    let Report { chip_id, host_data, .. } = Report::parse(report::split(report)?.0, Product::Milan)?;
    Ok(MachineId(Digest::of_parts("cairn sev-snp guest", &[&chip_id.0, &host_data.0]).0))
}

impl<'a> Endorsed<'a> {
    fn read(certificate: &X509Certificate<'a>) -> Result<Self, Refusal> {
        let extension = |arc: &str| pki::extension(certificate, &format!("{AMD}.{arc}"));
        let string = |arc| der_value(extension(arc)?)?.as_any_str().ok();
        let level = |arc| {
            let level = extension(arc).and_then(der_value).and_then(|value| value.as_u8().ok());
            level.ok_or_else(|| refusal!(UntrustedCertificate, "the certificate lacks the patch level {AMD}.{arc}"))
        };
        let Some(name) = string("2") else {
            refuse!(UntrustedCertificate, "the certificate is not a VCEK or VLEK: it names no product")
        };
        let Some(product) = Product::from_name(&name) else {
            refuse!(Unsupported, "this release cannot read the TCB of \"{}\" processors", text::one_line(&name));
        };
        let fmc = if product == Product::Turin { level("3.9")? } else { 0 };
        let tcb =
            Tcb { fmc, bootloader: level("3.1")?, tee: level("3.2")?, snp: level("3.3")?, microcode: level("3.8")? };
        Ok(Self { product, tcb, chip: extension("4"), provider: string("5") })
    }

    fn check(&self, report: &Report) -> Result<(), Refusal> {
        // Otherwise a key taken from old firmware could sign reports that claim new firmware.
        if self.tcb != report.reported_tcb {
            refuse!(
                UntrustedCertificate,
                "the certificate is for the TCB {}, and the report claims {}",
                self.tcb,
                report.reported_tcb
            );
        }
        match (report.signing_key, self.chip, &self.provider) {
            (SigningKey::Vcek, Some(chip), None) => {
                if report.chip_id != Bytes::ZERO && report.chip_id.0[..self.product.chip_bytes()] != *chip {
                    refuse!(
                        UntrustedCertificate,
                        "the VCEK is for the chip {}, and the report claims {}",
                        hex::encode(chip),
                        report.chip_id
                    );
                }
                Ok(())
            }
            (SigningKey::Vlek, None, Some(_)) => Ok(()),
            (SigningKey::Vcek, ..) => {
                refuse!(UntrustedCertificate, "the report names a VCEK as its signer, and the certificate is none")
            }
            (SigningKey::Vlek, ..) => {
                refuse!(UntrustedCertificate, "the report names a VLEK as its signer, and the certificate is none")
            }
        }
    }
}
