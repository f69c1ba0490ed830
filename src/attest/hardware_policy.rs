//! What the owner accepts of confidential hardware and of the clouds.

use cairn_model::{Assurance, Platform};
use serde::{Deserialize, Serialize};

use super::cloud::{aws, azure, gcp, nitro};
use super::pki::listed_certificates;
use super::{Measurement, Refusal, Roots, snp, tdx};

/// The table `[hardware]` of a policy. The default accepts no platform but endorsed TPMs.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct HardwarePolicy {
    /// Besides TPMs that the policy endorses.
    pub platforms: Vec<Platform>,
    /// Refuses a machine that gives no report of its processor's.
    pub require_report: bool,
    /// Gives `confidential` without a pin on the register that takes the host's ACPI tables.
    pub allow_any_acpi: bool,
    /// PEM text. If there are any, they replace every vendor's roots.
    pub roots: Vec<String>,
    /// PEM text. They only help to build a chain.
    pub intermediates: Vec<String>,
    /// SEV-SNP guests whose TPM runs in an SVSM.
    pub svsm: Svsm,
    /// Every SEV-SNP report.
    pub snp: snp::Policy,
    /// Every TDX quote.
    pub tdx: tdx::Policy,
    /// Azure's paravisors and subscriptions.
    pub azure: azure::Policy,
    /// Google's projects.
    pub gcp: gcp::Policy,
    /// Single EC2 instances.
    pub nitro: nitro::Policy,
    /// AWS's accounts.
    pub aws: aws::Policy,
}

/// These stand apart from `snp.measurements`: under ordinary firmware, the guest itself runs at VMPL 0.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Svsm {
    /// The launch measurements of the accepted SVSMs.
    pub measurements: Vec<Measurement>,
}

impl HardwarePolicy {
    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }

    /// The most that a node of any listed platform can prove. A policy asks for that, unless it names less.
    pub fn best_assurance(&self) -> Assurance {
        self.platforms.iter().copied().map(Platform::best_assurance).max().unwrap_or(Assurance::Tpm)
    }

    /// The vendors' roots or those listed, with the listed intermediates. Fails if an entry is no certificate.
    pub fn trusted_roots(&self) -> Result<Roots, Refusal> {
        let named = listed_certificates("hardware.roots", &self.roots)?;
        let roots = if self.roots.is_empty() { Roots::built_in() } else { Roots::only(&named) };
        Ok(roots.with_intermediates(listed_certificates("hardware.intermediates", &self.intermediates)?))
    }

    /// Reads every certificate now. A verifier reads those of a cloud only when one of its nodes calls.
    pub fn check_certificates(&self) -> Result<(), Refusal> {
        listed_certificates("hardware.aws.certificates", &self.aws.certificates)?;
        listed_certificates("hardware.azure.certificates", &self.azure.certificates)?;
        self.trusted_roots().map(drop)
    }

    /// For looking at evidence, not for admitting nodes: it refuses only a debug guest, and a TCB that its
    /// vendor's signed word calls out of date.
    pub fn for_inspection() -> Self {
        use tdx::TcbStatus::{ConfigurationAndSwHardeningNeeded, ConfigurationNeeded, SwHardeningNeeded, UpToDate};

        let mut policy = Self::default();
        policy.snp.allow_migration = true;
        policy.snp.minimum_tcb = snp::MinimumTcb::NONE;
        policy.tdx.allow_migration = true;
        policy.tdx.allow_sept_ve = true;
        policy.tdx.tcb_statuses =
            vec![UpToDate, SwHardeningNeeded, ConfigurationNeeded, ConfigurationAndSwHardeningNeeded];
        policy
    }
}
