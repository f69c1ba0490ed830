//! Reading, extending and quoting PCRs.

use std::collections::BTreeMap;

use anyhow::{Context as _, Result, bail, ensure};
use cairn_model::{AgentEvent, Digest};
use ring::digest;
use tss_esapi::Context;
use tss_esapi::constants::CapabilityType;
use tss_esapi::handles::{KeyHandle, PcrHandle};
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::structures::{AttestInfo, CapabilityData, DigestValues, PcrSelectionList, PcrSlot, SignatureScheme};
use tss_esapi::traits::Marshall;

use super::with_password;
use crate::agent_log::Register;

/// The static boot's registers.
const QUOTED: [u8; 16] = [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15];
/// As many as one reply holds.
const PCRS_PER_READ: usize = 8;

/// A bank that has the agent's register.
struct Bank {
    id: HashingAlgorithm,
    hash: &'static digest::Algorithm,
}

/// The agent's PCR, in every bank.
impl Register for Context {
    fn difference(&mut self, events: &[AgentEvent]) -> Result<Option<String>> {
        for bank in active_banks(self)? {
            let held = hex::encode(read(self, bank.id, &[AgentEvent::PCR])?.concat());
            let replayed = hex::encode(AgentEvent::replay_with(bank.hash, events));
            if held != replayed {
                return Ok(Some(format!("PCR {} is {held}, and the log gives {replayed}", AgentEvent::PCR)));
            }
        }
        Ok(None)
    }

    /// In one command, so that the banks cannot part.
    fn extend(&mut self, event: &AgentEvent) -> Result<()> {
        let mut digests = DigestValues::new();
        for bank in active_banks(self)? {
            digests.set(bank.id, digest::digest(bank.hash, &event.encode()).as_ref().try_into()?);
        }
        let register = PcrHandle::try_from(u32::from(AgentEvent::PCR))?;
        with_password(self, |context| context.pcr_extend(register, digests))
            .with_context(|| format!("cannot extend PCR {}", AgentEvent::PCR))
    }
}

/// Fails on a bank that cannot be extended, since it would go on showing an unprovisioned node.
fn active_banks(context: &mut Context) -> Result<Vec<Bank>> {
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
        banks.push(Bank { id, hash });
    }
    let has_sha256 = banks.iter().any(|bank| bank.id == HashingAlgorithm::Sha256);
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

/// The statement and its signature, or `None` if the PCRs no longer hold `expected`.
pub fn quote(
    context: &mut Context,
    key: KeyHandle,
    value: Digest,
    expected: &BTreeMap<u8, Digest>,
) -> Result<Option<(Vec<u8>, Vec<u8>)>> {
    let (value, selection) = (value.0.to_vec().try_into()?, select(HashingAlgorithm::Sha256, &QUOTED)?);
    let (attest, signature) =
        with_password(context, |context| context.quote(key, value, SignatureScheme::Null, selection))?;
    let AttestInfo::Quote { info } = attest.attested() else { bail!("the TPM's reply is not a quote") };
    if info.pcr_digest().value() != Digest::of(expected.values().flat_map(|pcr| pcr.0).collect::<Vec<_>>()).0 {
        return Ok(None);
    }
    Ok(Some((attest.marshall()?, signature.marshall()?)))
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
