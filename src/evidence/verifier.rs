//! The verifier's two steps: challenge a hello, then judge the evidence.

use std::collections::BTreeMap;
use std::time::SystemTime;

use super::tpm::{AttestationKey, EndorsementKey, Quote};
use super::{Binding, Challenge, EventLog, Evidence, Hello, Policy, Purpose, Refusal, Verdict, boot, refuse};
use crate::model::{AgentEvent, Assurance, Digest, Identity, Invalid, MachineId, NodeKeys, PublicKey, Secret};

/// A verifier that has sent its challenge and waits for the evidence.
pub struct Verifier<'a> {
    policy: &'a Policy,
    binding: Binding,
    keys: NodeKeys,
    machine: MachineId,
    ours: bool,
    attestation_key: AttestationKey,
    secret: Secret,
}

impl<'a> Verifier<'a> {
    /// `tls_key` is the key with which the attester signed the connection's handshake.
    pub fn challenge(
        policy: &'a Policy,
        binding: Binding,
        tls_key: PublicKey,
        hello: &Hello,
        now: SystemTime,
    ) -> Result<(Self, Challenge), Refusal> {
        let keys = NodeKeys {
            identity: hello.identity_key.as_slice().try_into().map_err(malformed)?,
            wireguard: hello.wireguard_key.as_slice().try_into().map_err(malformed)?,
        };
        if keys.identity != tls_key {
            refuse!("the evidence is for another TLS key: {}, and the connection's is {tls_key}", keys.identity);
        }
        let endorsement_key = EndorsementKey::parse(&hello.endorsement_key)?;
        let ours = endorsement_key.judge(&policy.endorsement, &hello.certificates, now)?;
        let attestation_key = AttestationKey::parse(&hello.attestation_key)?;
        let secret = Secret::random();
        let challenge = endorsement_key.make_credential(&attestation_key, &secret)?;
        let machine = endorsement_key.machine();
        Ok((Self { policy, binding, keys, machine, ours, attestation_key, secret }, challenge))
    }

    pub fn verify(self, evidence: &Evidence) -> Result<Verdict, Refusal> {
        let quote = Quote::verify(&self.attestation_key, &evidence.quote, &evidence.signature)?;
        self.check_binding(quote.value())?;
        if !self.binding.is_activation_proof(&self.keys, self.secret.expose(), &evidence.activation_proof) {
            refuse!("the attestation key is not in the TPM with endorsement key {}: activation failed", self.machine);
        }
        let pcrs = quote.pcrs(&evidence.pcrs)?;
        let image = boot::judge(self.policy, &pcrs, &EventLog::parse(&evidence.firmware_log)?)?.clone();
        let (configuration, identity) = replay_agent_log(&evidence.agent_log, &pcrs)?;
        if let Some(Identity { node, .. }) = identity.filter(|identity| identity.node != self.keys.identity.node_id()) {
            refuse!("the node measured the ID {node}, but its key belongs to {}", self.keys.identity.node_id());
        }
        let Self { keys, machine, ours, .. } = self;
        Ok(Verdict { keys, machine, ours, assurance: Assurance::Tpm, image, configuration, identity, pcrs })
    }

    fn check_binding(&self, quoted: &[u8]) -> Result<(), Refusal> {
        let value = |purpose| Binding { purpose, ..self.binding }.quoted_value(&self.keys);
        let wanted = self.binding.purpose;
        match Purpose::ALL.into_iter().find(|purpose| value(*purpose).0 == quoted) {
            Some(purpose) if purpose == wanted => Ok(()),
            Some(other) => {
                refuse!("the evidence was made for another purpose: {}, not {}", other.as_str(), wanted.as_str())
            }
            None => refuse!(
                "the evidence was made for another connection or other keys: it quotes {:.128}, not {}; \
                 something may be relaying it",
                hex::encode(quoted),
                value(wanted)
            ),
        }
    }
}

fn replay_agent_log(log: &[Vec<u8>], pcrs: &BTreeMap<u8, Digest>) -> Result<(Vec<u8>, Option<Identity>), Refusal> {
    let events = log.iter().map(|event| AgentEvent::decode(event)).collect::<Result<Vec<_>, _>>().map_err(malformed)?;
    let (replayed, quoted) = (AgentEvent::replay(&events), boot::quoted(pcrs, AgentEvent::PCR)?);
    if replayed != quoted {
        refuse!("the agent's log does not explain PCR {}: it gives {replayed}, not {quoted}", AgentEvent::PCR);
    }
    match events.as_slice() {
        [AgentEvent::Configuration(bytes)] => Ok((bytes.clone(), None)),
        [AgentEvent::Configuration(bytes), AgentEvent::Identity(identity)] => Ok((bytes.clone(), Some(*identity))),
        _ => refuse!("the agent's log is not one configuration followed by at most one identity"),
    }
}

fn malformed(cause: Invalid) -> Refusal {
    Refusal(format!("the evidence is malformed: {cause}"))
}
