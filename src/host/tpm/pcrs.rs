//! Reading, extending and quoting PCRs.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail, ensure};
use cairn_model::{AgentEvent, Digest};
use ring::digest;
use tss_esapi::Context;
use tss_esapi::constants::CapabilityType;
use tss_esapi::handles::PcrHandle;
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::structures::{AttestInfo, CapabilityData, DigestValues, PcrSelectionList, PcrSlot, SignatureScheme};
use tss_esapi::traits::Marshall;

use super::{QUOTE_ATTEMPTS, Quoted, Tpm, with_password};
use crate::agent_log::Register;

/// The static boot's registers.
const QUOTED: [u8; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
/// As many as one reply holds.
const PCRS_PER_READ: usize = 8;

impl Tpm {
    /// Quotes PCRs 0 to 15. `value` must never be a peer's choice.
    pub fn quote(&self, value: Digest) -> Result<Quoted> {
        self.sequence(|context| {
            let key = self.0.keys.attestation_key.load(context)?;
            for _ in 0..QUOTE_ATTEMPTS {
                let pcrs = read_quoted(context)?;
                let (value, selection) = (value.0.to_vec().try_into()?, select(HashingAlgorithm::Sha256, &QUOTED)?);
                let (attest, signature) =
                    with_password(context, |context| context.quote(key, value, SignatureScheme::Null, selection))?;
                let AttestInfo::Quote { info } = attest.attested() else { bail!("the TPM's reply is not a quote") };
                if info.pcr_digest().value() == digest_of(&pcrs).0 {
                    let firmware_log = self.0.firmware_log.clone();
                    return Ok(Quoted {
                        attest: attest.marshall()?,
                        signature: signature.marshall()?,
                        pcrs,
                        firmware_log,
                    });
                }
            }
            bail!("the PCRs changed during each of {QUOTE_ATTEMPTS} attempts")
        })
        .context("cannot quote the PCRs")
    }
}

/// The agent's PCR, in every bank.
impl Register for Context {
    fn difference(&mut self, events: &[AgentEvent]) -> Result<Option<String>> {
        for (bank, hash) in active_banks(self)? {
            let held = hex::encode(read(self, bank, &[AgentEvent::PCR])?.concat());
            let replayed = hex::encode(AgentEvent::replay_with(hash, events));
            if held != replayed {
                return Ok(Some(format!("PCR {} is {held}, and the log gives {replayed}", AgentEvent::PCR)));
            }
        }
        Ok(None)
    }

    /// In one command, so that the banks cannot part.
    fn extend(&mut self, event: &AgentEvent) -> Result<()> {
        let mut digests = DigestValues::new();
        for (bank, hash) in active_banks(self)? {
            digests.set(bank, digest::digest(hash, &event.encode()).as_ref().try_into()?);
        }
        let register = PcrHandle::try_from(u32::from(AgentEvent::PCR))?;
        with_password(self, |context| context.pcr_extend(register, digests))
            .with_context(|| format!("cannot extend PCR {}", AgentEvent::PCR))
    }
}

/// Those with the agent's register. Fails on one that cannot be extended, since it would show an unprovisioned node.
fn active_banks(context: &mut Context) -> Result<Vec<(HashingAlgorithm, &'static digest::Algorithm)>> {
    let assigned = context.get_capability(CapabilityType::AssignedPcr, 0, 1).context("cannot list the PCR banks")?;
    let (CapabilityData::AssignedPcr(assigned), false) = assigned else { bail!("the TPM did not list its PCR banks") };
    let register = slot(AgentEvent::PCR)?;
    let mut banks = Vec::new();
    for selection in assigned.get_selections().iter().filter(|selection| selection.is_selected(register)) {
        let id = selection.hashing_algorithm();
        let hash = match id {
            HashingAlgorithm::Sha1 => &digest::SHA1_FOR_LEGACY_USE_ONLY,
            HashingAlgorithm::Sha256 => &digest::SHA256,
            HashingAlgorithm::Sha384 => &digest::SHA384,
            HashingAlgorithm::Sha512 => &digest::SHA512,
            other => bail!("the TPM's {other:?} bank is not supported; turn it off in the firmware"),
        };
        banks.push((id, hash));
    }
    let has_sha256 = banks.iter().any(|(id, _)| *id == HashingAlgorithm::Sha256);
    ensure!(has_sha256, "the TPM has no SHA-256 bank; turn it on in the firmware");
    Ok(banks)
}

pub fn read_quoted(context: &mut Context) -> Result<BTreeMap<u8, Digest>> {
    let mut pcrs = BTreeMap::new();
    for indices in QUOTED.chunks(PCRS_PER_READ) {
        for (index, value) in indices.iter().zip(read(context, HashingAlgorithm::Sha256, indices)?) {
            pcrs.insert(*index, Digest(value.as_slice().try_into()?));
        }
    }
    Ok(pcrs)
}

/// As a quote and a policy cover them.
pub fn digest_of(pcrs: &BTreeMap<u8, Digest>) -> Digest {
    Digest::of(pcrs.values().flat_map(|pcr| pcr.0).collect::<Vec<_>>())
}

fn read(context: &mut Context, bank: HashingAlgorithm, indices: &[u8]) -> Result<Vec<Vec<u8>>> {
    let (_, _, values) = context.pcr_read(select(bank, indices)?).context("cannot read the PCRs")?;
    ensure!(values.len() == indices.len(), "the TPM's {bank:?} bank lacks some of the PCRs {indices:?}");
    Ok(values.value().iter().map(|value| value.to_vec()).collect())
}

pub fn select(bank: HashingAlgorithm, indices: &[u8]) -> Result<PcrSelectionList> {
    let slots = indices.iter().copied().map(slot).collect::<Result<Vec<_>>>()?;
    Ok(PcrSelectionList::builder().with_selection(bank, &slots).build()?)
}

fn slot(index: u8) -> Result<PcrSlot> {
    Ok(PcrSlot::try_from(1u32 << index)?)
}
