//! The attestation document of an EC2 instance's NitroTPM: a COSE_Sign1 over a CBOR map.

use std::collections::BTreeMap;
use std::time::SystemTime;

use cairn_model::{Digest, MachineId, text};
use minicbor::bytes::ByteSlice;
use minicbor::data::Type;
use minicbor::decode::Error;
use minicbor::{Decoder, Encoder};
use ring::signature::ECDSA_P384_SHA384_FIXED;
use serde::{Deserialize, Serialize};

use crate::pki::{Chain, system_time};
use crate::tpm::Key;
use crate::{Bytes, Measurement, Refusal, Roots, refusal, refuse};

const COSE_SIGN1_TAG: u64 = 18;
/// The protected header `{alg: ES384}`.
const ES384: &[u8] = &[0xa1, 0x01, 0x38, 0x22];
/// AWS allows a payload of 16 KiB.
const MAX_PAYLOAD_BYTES: usize = 16 * 1024;

/// The section `nitro`: the owner's instances.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Instance IDs that count as ours. The document names no account.
    pub instances: Vec<String>,
}

/// A document that an instance's NitroTPM signed. That TPM runs in AWS's hypervisor.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verified {
    /// What was signed. Its nonce and PCRs are not judged.
    pub document: Document,
    /// Such as `i-0123456789abcdef0`.
    pub instance_id: String,
    /// The instance, for as long as it exists.
    pub machine: MachineId,
    /// Whether the policy lists the instance.
    pub ours: bool,
}

/// The signed fields of a document.
#[derive(Clone, Debug, Default)]
pub struct Document {
    /// The instance ID, then `-tpm` and a number.
    pub module_id: String,
    /// When the hypervisor made it, in Unix milliseconds.
    pub timestamp_ms: u64,
    /// The SHA-384 bank.
    pub pcrs: BTreeMap<u32, Measurement>,
    /// Any bytes of the guest's choice. A Cairn node gives its attestation key's TPMT_PUBLIC.
    pub public_key: Option<Vec<u8>>,
    /// Any bytes of the guest's choice.
    pub user_data: Option<Vec<u8>>,
    /// The caller must compare it with its own.
    pub nonce: Option<Vec<u8>>,
}

/// Bytes after the document are ignored.
pub fn verify(document: &[u8], policy: &Policy, roots: &Roots, now: SystemTime) -> Result<Verified, Refusal> {
    let (payload, signature) = open_envelope(document).map_err(malformed)?;
    let (document, certificates) = read_payload(payload).map_err(malformed)?;
    let chain = Chain::verify("the Nitro document's certificate", &certificates, &roots.aws, None, now)?;
    if !signed_bytes(payload).is_some_and(|signed| chain.signed(&ECDSA_P384_SHA384_FIXED, &signed, signature)) {
        refuse!(BadSignature, "the Nitro document's signature is not its certificate's");
    }
    let instance_id = document.instance_id()?.to_owned();
    Ok(Verified {
        ours: policy.instances.contains(&instance_id),
        machine: machine(&instance_id),
        instance_id,
        document,
    })
}

/// The machine that a document names, and when it was made, unverified.
pub(crate) fn claimed(document: &[u8]) -> Result<(MachineId, SystemTime), Refusal> {
    let (document, _) = open_envelope(document).and_then(|(payload, _)| read_payload(payload)).map_err(malformed)?;
    let made = system_time((document.timestamp_ms / 1000).cast_signed());
    Ok((machine(document.instance_id()?), made))
}

fn machine(instance_id: &str) -> MachineId {
    MachineId(Digest::of_parts("cairn aws instance", &[instance_id.as_bytes()]).0)
}

fn malformed(cause: Error) -> Refusal {
    refusal!(MalformedEvidence, "the Nitro document is malformed: {cause}")
}

impl Document {
    /// Enclaves have the same root, and registers that mean something else.
    fn instance_id(&self) -> Result<&str, Refusal> {
        let Some((instance, _)) = self.module_id.split_once("-tpm").filter(|_| !self.pcrs.is_empty()) else {
            refuse!(WrongPlatform, "the document of \"{}\" is not a NitroTPM's", text::one_line(&self.module_id))
        };
        Ok(instance)
    }
}

impl Verified {
    /// The key whose TPMT_PUBLIC the guest gave. Only software that the document's PCRs vouch for makes it a TPM's.
    pub fn named_key(&self) -> Option<Key> {
        Key::from_public_area(self.document.public_key.as_deref()?)
    }
}

/// Returns the payload and the signature.
fn open_envelope(bytes: &[u8]) -> Result<(&[u8], &[u8]), Error> {
    let mut cbor = Decoder::new(bytes);
    let other_tag = cbor.datatype()? == Type::Tag && cbor.tag()?.as_u64() != COSE_SIGN1_TAG;
    if other_tag || cbor.array()? != Some(4) || cbor.bytes()? != ES384 {
        return Err(Error::message("it is not a COSE_Sign1 with ES384"));
    }
    // The unprotected header.
    cbor.skip()?;
    let payload = cbor.bytes()?;
    if payload.len() > MAX_PAYLOAD_BYTES {
        return Err(Error::message("its payload is too long"));
    }
    Ok((payload, cbor.bytes()?))
}

/// Returns the document, and its certificates with the signer's first.
fn read_payload(payload: &[u8]) -> Result<(Document, Vec<Vec<u8>>), Error> {
    let mut cbor = Decoder::new(payload);
    let (mut document, mut certificates) = (Document::default(), Vec::new());
    let optional = |cbor: &mut Decoder| cbor.decode::<Option<&ByteSlice>>().map(|bytes| bytes.map(|it| it.to_vec()));
    // A map either has a length or ends with a mark.
    for _ in 0..cbor.map()?.unwrap_or(u64::MAX) {
        if cbor.datatype()? == Type::Break {
            break;
        }
        match cbor.str()? {
            "module_id" => document.module_id = cbor.str()?.into(),
            "timestamp" => document.timestamp_ms = cbor.u64()?,
            "nitrotpm_pcrs" => {
                for pcr in cbor.map_iter::<u32, &ByteSlice>()? {
                    let (index, value) = pcr?;
                    let value = value[..].try_into().map_err(|_| Error::message("a PCR is not a SHA-384 value"))?;
                    document.pcrs.insert(index, Bytes(value));
                }
            }
            "certificate" => certificates.insert(0, cbor.bytes()?.to_vec()),
            "cabundle" => {
                for certificate in cbor.array_iter::<&ByteSlice>()? {
                    certificates.push(certificate?.to_vec());
                }
            }
            "public_key" => document.public_key = optional(&mut cbor)?,
            "user_data" => document.user_data = optional(&mut cbor)?,
            "nonce" => document.nonce = optional(&mut cbor)?,
            _ => cbor.skip()?,
        }
    }
    Ok((document, certificates))
}

/// COSE's Sig_structure, with no external data.
fn signed_bytes(payload: &[u8]) -> Option<Vec<u8>> {
    let mut cbor = Encoder::new(Vec::new());
    cbor.array(4).ok()?.str("Signature1").ok()?;
    for part in [ES384, &[], payload] {
        cbor.bytes(part).ok()?;
    }
    Some(cbor.into_writer())
}
