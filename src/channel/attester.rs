//! The node's side of the exchange.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;

use super::exchange::{Decision, Reply, SMALL_FRAME, Stream, receive, send};
use crate::evidence::{Binding, Challenge, Evidence, Hello, Policy, Purpose, Verdict, Verifier, refuse};
use crate::host::tpm::Tpm;
use crate::model::{AgentEvent, Identity, NodeKeys, Secret, SigningKey, WireguardKey, text};

/// Gives evidence for one node's keys.
#[derive(Clone)]
pub struct Attester {
    tpm: Tpm,
    key: Arc<SigningKey>,
    keys: NodeKeys,
    cmdline: Arc<str>,
}

impl Attester {
    pub fn new(tpm: Tpm, key: SigningKey, wireguard: WireguardKey) -> Self {
        Self { tpm, keys: NodeKeys { identity: key.public(), wireguard }, key: key.into(), cmdline: "".into() }
    }

    /// Lets a verifier that refuses the kernel command line say what it was. Takes the text of `/proc/cmdline`.
    pub fn with_cmdline(self, cmdline: &str) -> Self {
        Self { cmdline: cmdline.trim_end_matches('\n').into(), ..self }
    }

    pub fn hello(&self) -> Hello {
        let tpm = self.tpm.public_keys();
        Hello {
            identity_key: self.keys.identity.0.to_vec(),
            wireguard_key: self.keys.wireguard.0.to_vec(),
            endorsement_key: tpm.endorsement_key.clone(),
            certificates: tpm.certificate.iter().cloned().collect(),
            attestation_key: tpm.attestation_key.clone(),
        }
    }

    /// Blocks on the TPM. Nothing of the challenge goes into the quote.
    pub fn answer(&self, binding: Binding, challenge: &Challenge) -> Result<Evidence> {
        let secret = self.tpm.activate(&challenge.credential, &challenge.seed)?;
        let quoted = self.tpm.quote(binding.quoted_value(&self.keys))?;
        Ok(Evidence {
            activation_proof: binding.activation_proof(&self.keys, &secret),
            quote: quoted.attest,
            signature: quoted.signature,
            pcrs: quoted.pcrs.iter().map(|(index, value)| (u32::from(*index), value.0.to_vec())).collect(),
            firmware_log: quoted.firmware_log,
            agent_log: quoted.events.iter().map(AgentEvent::encode).collect(),
            cmdline: self.cmdline.to_string(),
        })
    }

    /// Blocks on the TPM. Judges this node as a verifier would, with evidence that never leaves it.
    pub fn judge_self(&self, policy: &Policy) -> Result<Verdict> {
        let purpose = if self.identity().is_some() { Purpose::Renew } else { Purpose::Attest };
        let binding = Binding { exporter: *Secret::random().expose(), purpose };
        let (verifier, challenge) =
            Verifier::challenge(policy, binding, self.keys.identity, &self.hello(), SystemTime::now())?;
        Ok(verifier.verify(&self.answer(binding, &challenge)?)?)
    }

    /// Runs the exchange until the verifier accepts. What `turn` yields is held while the TPM works.
    pub(super) async fn attest<T: Send + 'static>(
        &self,
        stream: &mut impl Stream,
        binding: Binding,
        turn: impl Future<Output = T>,
    ) -> Result<()> {
        send(stream, &self.hello()).await?;
        let Decision::Challenge(challenge) = decision(stream).await? else { refuse!("the verifier sent no challenge") };
        let (attester, turn) = (self.clone(), turn.await);
        let evidence = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            attester.answer(binding, &challenge)
        });
        send(stream, &evidence.await??).await?;
        let Decision::Accepted(()) = decision(stream).await? else { refuse!("the verifier sent a second challenge") };
        Ok(())
    }

    pub(super) fn key(&self) -> &SigningKey {
        &self.key
    }

    pub(super) fn identity(&self) -> Option<Identity> {
        match self.tpm.events().last() {
            Some(AgentEvent::Identity(identity)) => Some(*identity),
            _ => None,
        }
    }
}

async fn decision(stream: &mut impl Stream) -> Result<Decision> {
    match receive::<Reply>(stream, SMALL_FRAME).await?.decision {
        Some(Decision::Refused(cause)) => {
            refuse!("this node's evidence was refused: {:.2000}", text::printable(&cause.replace('\n', " ")))
        }
        Some(decision) => Ok(decision),
        None => refuse!("the verifier sent an empty frame"),
    }
}
