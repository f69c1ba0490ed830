//! The verifier's two steps: challenge a hello, then judge the evidence.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use super::tpm::{AttestationKey, EndorsementKey, Quote};
use super::{
    Binding, Challenge, EventLog, Evidence, Findings, Hello, Policy, Purpose, Refusal, Replayed, Transcript, Verdict,
    boot, refuse,
};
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
        // A member's record fixes its machine, and the host sets the clock that could otherwise fail it.
        let now = (binding.purpose != Purpose::Renew).then_some(now);
        let ours = endorsement_key.judge(&policy.endorsement, &hello.certificates, now)?;
        let attestation_key = AttestationKey::parse(&hello.attestation_key)?;
        let secret = Secret::random();
        let challenge = endorsement_key.make_credential(&attestation_key, &secret)?;
        let machine = endorsement_key.machine();
        Ok((Self { policy, binding, keys, machine, ours, attestation_key, secret }, challenge))
    }

    pub fn verify(self, evidence: &Evidence) -> Result<Verdict, Refusal> {
        self.examine(evidence).map(Verdict)
    }

    /// Like [`Self::verify`], and gives up the secret, which has then done its work.
    pub fn verify_and_record(self, evidence: Evidence, transcript: &mut Transcript) -> Result<Verdict, Refusal> {
        transcript.activation_secret = self.secret.expose().to_vec();
        self.verify(transcript.evidence.insert(evidence))
    }

    /// Repeats the checks on a saved exchange. Returns `None` for one that broke off before anything was refused.
    pub fn replay(policy: &'a Policy, transcript: &Transcript) -> Result<Option<Replayed>, Refusal> {
        let Some(hello) = &transcript.hello else { return Ok(None) };
        let exporter = Digest::try_from(transcript.exporter.as_slice()).map_err(malformed)?.0;
        let tls_key = transcript.tls_key.as_slice().try_into().map_err(malformed)?;
        let time = SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(transcript.time));
        let time = time.ok_or_else(|| malformed(Invalid("its time is out of range".into())))?;
        let (verifier, _) =
            Self::challenge(policy, Binding { exporter, purpose: Purpose::Attest }, tls_key, hello, time)?;
        let Some(evidence) = &transcript.evidence else { return Ok(None) };
        let secret = transcript.activation_secret.as_slice().try_into().map_err(malformed)?;
        Ok(Some(Replayed(Self { secret, ..verifier }.examine(evidence)?)))
    }

    fn examine(self, evidence: &Evidence) -> Result<Findings, Refusal> {
        let quote = Quote::verify(&self.attestation_key, &evidence.quote, &evidence.signature)?;
        self.check_binding(quote.value())?;
        if !self.binding.is_activation_proof(&self.keys, self.secret.expose(), &evidence.activation_proof) {
            refuse!("the attestation key is not in the TPM with endorsement key {}: activation failed", self.machine);
        }
        let pcrs = quote.pcrs(&evidence.pcrs)?;
        let log = EventLog::parse(&evidence.firmware_log)?;
        let image = boot::judge(self.policy, &pcrs, &log, &evidence.cmdline)?.clone();
        let (configuration, identity) = replay_agent_log(&evidence.agent_log, &pcrs)?;
        if let Some(Identity { node, .. }) = identity.filter(|identity| identity.node != self.keys.identity.node_id()) {
            refuse!("the node measured the ID {node}, but its key belongs to {}", self.keys.identity.node_id());
        }
        let Self { policy, binding, keys, machine, ours, .. } = self;
        let (assurance, quoted_value) = (Assurance::Tpm, binding.quoted_value(&keys));
        let findings = Findings { keys, machine, ours, assurance, image, configuration, identity, pcrs, quoted_value };
        check_standing(policy, &findings)?;
        Ok(findings)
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

/// Whether a node with an accepted boot is also what, and whose, the policy wants.
fn check_standing(policy: &Policy, node: &Findings) -> Result<(), Refusal> {
    if node.assurance < policy.minimum_assurance {
        refuse!(
            "the evidence gives the assurance {}, and the policy's minimum_assurance is {}: \
             whoever runs this TPM or its hypervisor could forge it",
            node.assurance,
            policy.minimum_assurance
        );
    }
    match (node.identity, policy.owner_key) {
        (Some(identity), Some(key)) if identity.owner != key.owner_id() => {
            refuse!(
                "the node has another owner: {}, and the policy's owner_key stands for {}",
                identity.owner,
                key.owner_id()
            )
        }
        (Some(identity), _) => {
            policy.check_cluster(identity.cluster).and_then(|()| node.image.check_role(identity.role))
        }
        (None, Some(key)) => node.configured_for(&key, "the policy's").map(drop),
        (None, None) => Ok(()),
    }
}

fn replay_agent_log(log: &[Vec<u8>], pcrs: &BTreeMap<u8, Digest>) -> Result<(Vec<u8>, Option<Identity>), Refusal> {
    let events = log.iter().map(|event| AgentEvent::decode(event)).collect::<Result<Vec<_>, _>>().map_err(malformed)?;
    let (replayed, quoted) = (AgentEvent::replay(&events), boot::quoted(pcrs, AgentEvent::PCR)?);
    if replayed != quoted {
        let last = match events.last() {
            Some(AgentEvent::Identity(_)) => "ends with the node's identity",
            Some(AgentEvent::Configuration(_)) => "ends with the configuration",
            None => "is empty",
        };
        refuse!(
            "the agent's log does not explain PCR {}: the register is {quoted}, and the log, which {last}, \
             gives {replayed}; the register was extended after boot with no event to explain it, or the log was changed",
            AgentEvent::PCR
        );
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
