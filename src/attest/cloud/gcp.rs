//! Google's certificate for the attestation key of a Compute Engine instance.

use std::time::SystemTime;

use cairn_model::{Digest, MachineId};
use serde::{Deserialize, Serialize};
use x509_parser::asn1_rs::{Any, Class, Tag};
use x509_parser::prelude::X509Certificate;

use crate::pki::{Chain, certificate, der_value, der_values, extension};
use crate::tpm::{EK_CERTIFICATE, Key};
use crate::{Certificates, Refusal, Roots, refuse};

const INSTANCE_EXTENSION: &str = "1.3.6.1.4.1.11129.2.1.21";
/// The tags of the security properties, and of the one among them that marks production.
const PROPERTIES: u32 = 0;
const IS_PRODUCTION: u32 = 1;

/// The section `gcp`: the owner's projects.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Instances of these projects count as ours.
    pub project_numbers: Vec<u64>,
}

/// A key that Google says is in an instance's virtual TPM. That TPM runs in Google's hypervisor.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Verified {
    /// The certified key, with which the instance's quotes are verified.
    #[serde(skip)]
    pub attestation_key: Key,
    /// The instance whose TPM holds the key.
    #[serde(flatten)]
    pub instance: Instance,
    /// The instance, for as long as it exists.
    pub machine: MachineId,
    /// Whether the policy lists the project.
    pub ours: bool,
}

/// The instance as the certificate names it.
#[derive(Clone, Debug, Serialize)]
pub struct Instance {
    /// Such as `us-central1-a`.
    pub zone: String,
    #[serde(serialize_with = "in_quotes")]
    pub(crate) project_number: u64,
    pub(crate) project_id: String,
    /// Google never gives it to another instance.
    #[serde(serialize_with = "in_quotes")]
    pub instance_id: u64,
    pub(crate) instance_name: String,
}

/// Accepts a certificate that leads to Google's root at `now`, for a signing key of a production instance.
pub fn verify(
    certificates: &Certificates,
    policy: &Policy,
    roots: &Roots,
    now: SystemTime,
) -> Result<Verified, Refusal> {
    let what = "the attestation key's certificate";
    let chain = Chain::verify(what, &certificates.chain, &roots.google, Some(EK_CERTIFICATE), now)?;
    chain.check_revocation(&certificates.revocation_lists, now)?;
    // The same CAs certify endorsement keys, which differ only in this.
    if !matches!(chain.leaf.key_usage(), Ok(Some(usage)) if usage.value.digital_signature()) {
        refuse!(
            UntrustedCertificate,
            "the certificate is not for a signing key; give the attestation key's, not the endorsement key's"
        );
    }
    let Some(key) = Key::from_der(chain.leaf.public_key().raw) else {
        refuse!(Unsupported, "{what} has no RSA or P-256 key")
    };
    let Some((instance, production)) = read_instance(&chain.leaf) else {
        refuse!(UntrustedCertificate, "{what} names no Compute Engine instance");
    };
    if !production {
        refuse!(UntrustedCertificate, "{what} is not from Google's production machines");
    }
    let ours = policy.project_numbers.contains(&instance.project_number);
    Ok(Verified { attestation_key: key, machine: instance.machine(), ours, instance })
}

/// The machine that a certificate names, unverified.
pub(crate) fn claimed_machine(certificates: &[Vec<u8>]) -> Result<MachineId, Refusal> {
    let Some((instance, _)) = certificates.first().and_then(|der| read_instance(&certificate(der)?)) else {
        refuse!(UntrustedCertificate, "the attestation key has no certificate that names a Compute Engine instance")
    };
    Ok(instance.machine())
}

impl Instance {
    fn machine(&self) -> MachineId {
        let ids = [self.project_number, self.instance_id].map(u64::to_be_bytes);
        MachineId(Digest::of_parts("cairn gcp instance", &[&ids[0], self.zone.as_bytes(), &ids[1]]).0)
    }
}

/// Returns the instance, and whether it is in production.
fn read_instance(certificate: &X509Certificate) -> Option<(Instance, bool)> {
    let fields = der_values(der_value(extension(certificate, INSTANCE_EXTENSION)?)?.data)?;
    let [zone, project_number, project_id, instance_id, instance_name, rest @ ..] = fields.as_slice() else {
        return None;
    };
    let instance = Instance {
        zone: zone.as_string().ok()?,
        project_number: project_number.as_u64().ok()?,
        project_id: project_id.as_string().ok()?,
        instance_id: instance_id.as_u64().ok()?,
        instance_name: instance_name.as_string().ok()?,
    };
    let production = || tagged(&der_values(tagged(rest, PROPERTIES)?.data)?, IS_PRODUCTION)?.as_bool().ok();
    Some((instance, production() == Some(true)))
}

fn tagged<'a>(values: &[Any<'a>], tag: u32) -> Option<Any<'a>> {
    der_value(values.iter().find(|value| value.class() == Class::ContextSpecific && value.tag() == Tag(tag))?.data)
}

/// Many readers of JSON round numbers of 64 bits.
fn in_quotes<S: serde::Serializer>(number: &u64, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(number)
}
