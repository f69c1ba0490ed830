//! AMD SEV-SNP attestation reports.

pub(super) mod choose;
mod policy;
mod report;
mod tcb;

use std::fmt;
use std::time::SystemTime;

use cairn_model::{Digest, MachineId, text};
use ring::signature::ECDSA_P384_SHA384_FIXED;
use serde::Serialize;

use super::pki::{self, Chain, der_value};
use super::{Bytes, Certificates, Refusal, Roots, refusal, refuse};
pub use policy::Policy;
pub use report::Report;
pub(super) use report::SigningKey;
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

/// What a VCEK or VLEK says of itself. AMD certified it only if the certificate's chain holds.
pub(super) struct KeyFacts {
    pub product: Product,
    pub tcb: Tcb,
    pub chip: Option<Vec<u8>>,
    provider: Option<String>,
    pub public_key: Vec<u8>,
    /// Unix times.
    pub issued: i64,
    pub expires: i64,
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
    let endorsed = KeyFacts::read(chain.leaf.as_raw())?;
    let report = Report::parse(signed, endorsed.product)?;
    endorsed.check(&report)?;
    policy.judge(&report, endorsed.product)?;

    let machine = endorsed.chip.map(|chip| MachineId(Digest::of_parts("cairn sev-snp chip", &[&chip]).0));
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

impl KeyFacts {
    pub fn read(der: &[u8]) -> Result<Self, Refusal> {
        let Some(certificate) = pki::certificate(der) else {
            refuse!(MalformedEvidence, "the VCEK or VLEK is malformed")
        };
        let extension = |arc: &str| pki::extension(&certificate, &format!("{AMD}.{arc}"));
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
        Ok(Self {
            product,
            tcb,
            chip: extension("4").map(<[u8]>::to_vec),
            provider: string("5"),
            public_key: certificate.public_key().raw.to_vec(),
            issued: certificate.validity().not_before.timestamp(),
            expires: certificate.validity().not_after.timestamp(),
        })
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
        let (chip, claimed) = match (report.signing_key, &self.chip, &self.provider) {
            (SigningKey::Vcek, Some(chip), None) => (chip, report.chip_id),
            (SigningKey::Vlek, None, Some(_)) => return Ok(()),
            (named, ..) => {
                let named = if named == SigningKey::Vcek { "VCEK" } else { "VLEK" };
                refuse!(UntrustedCertificate, "the report names a {named} as its signer, and the certificate is none")
            }
        };
        if claimed != Bytes::ZERO && claimed.0[..self.product.chip_bytes()] != chip[..] {
            let chip = hex::encode(chip);
            refuse!(UntrustedCertificate, "the VCEK is for the chip {chip}, and the report claims {claimed}");
        }
        Ok(())
    }
}

impl fmt::Display for KeyFacts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { product, tcb, .. } = self;
        match &self.chip {
            Some(chip) => write!(f, "the VCEK of {product:?} chip {:.16} at {tcb}", hex::encode(chip)),
            None => write!(f, "the {product:?} VLEK of {} at {tcb}", self.provider.as_deref().unwrap_or("nobody")),
        }
    }
}
