//! Callers that ask for what they must not get. The ledger judges each reply, as it does an honest node's.

use std::sync::Arc;

use anyhow::Result;
use cairn_api as api;
use cairn_attest::{Binding, Challenge, Evidence, Hello};
use cairn_channel::Attest;
use cairn_kube::kubelet::KubeletKey;
use cairn_model::{Approval, Identity, NodeId, PublicKey, Role, Secret, SigningKey};
use cairn_trust::{Attester, CallError};
use tempfile::TempDir;

use super::guest::{self, Guest};
use super::network::Prover;
use super::{World, machine};

/// Each names a member as its victim, or as the node that was taken over.
#[derive(Clone, Copy, Debug)]
pub enum Attack {
    /// The member asks for its disk key with the identity that it has.
    KeyWithIdentity,
    /// It makes new keys, and leaves its identity out of its log.
    KeyHidingIdentity,
    /// It asks for a join bundle again, with the owner's approval.
    JoinWithIdentity,
    KeyFromOtherMachine,
    /// The host boots the member's machine with a configuration that names another owner.
    KeyUnderOtherOwner,
    JoinUnderOtherOwner,
    /// A new machine asks to be a control plane, with an approval that it has signed itself.
    OwnApproval,
    /// It changes the role in the owner's approval of a worker.
    AlteredApproval,
    /// It shows the owner's approval of another node.
    BorrowedApproval,
    /// It joins as a worker, and only then gets the owner's approval as a control plane.
    SecondRole,
}

impl Attack {
    pub const ALL: [Self; 10] = [
        Self::KeyWithIdentity,
        Self::KeyHidingIdentity,
        Self::JoinWithIdentity,
        Self::KeyFromOtherMachine,
        Self::KeyUnderOtherOwner,
        Self::JoinUnderOtherOwner,
        Self::OwnApproval,
        Self::AlteredApproval,
        Self::BorrowedApproval,
        Self::SecondRole,
    ];
}

impl World {
    /// `outsider` is the number of a machine that nothing has used.
    pub async fn attack(
        self: Arc<Self>,
        attack: Attack,
        victim: u8,
        server: u8,
        outsider: u8,
    ) -> Result<(), CallError> {
        let Some(id) = self.ledger().member_on(victim) else { return Ok(()) };
        let Some(taken_over) = self.take_over(victim, id, attack) else { return Ok(()) };
        let (ours, other) = (self.owner.key.public(), SigningKey::random());
        let (to, cluster) = (machine::endpoint(server), self.owner.cluster());
        let join = async |prover: Prover, approval: Option<Approval>| {
            let request = join_request(prover.guest.machine, approval);
            self.join(prover, &to, request).await.map(drop)
        };
        let newcomer = self.boot_hostile(outsider, ours);
        let own = newcomer.guest.id();
        let outcome = match attack {
            Attack::KeyWithIdentity | Attack::KeyHidingIdentity => self.rejoin(taken_over, &to, id).await.map(drop),
            Attack::JoinWithIdentity => join(taken_over, Some(self.approve(id, self.machine(victim).role))).await,
            Attack::KeyFromOtherMachine => self.rejoin(newcomer, &to, id).await.map(drop),
            Attack::KeyUnderOtherOwner => {
                self.rejoin(self.boot_hostile(victim, other.public()), &to, id).await.map(drop)
            }
            Attack::JoinUnderOtherOwner => join(self.boot_hostile(outsider, other.public()), None).await,
            Attack::OwnApproval => join(newcomer, Some(Approval::sign(&other, cluster, own, Role::ControlPlane))).await,
            Attack::AlteredApproval => {
                join(newcomer, Some(Approval { role: Role::ControlPlane, ..self.approve(own, Role::Worker) })).await
            }
            Attack::BorrowedApproval => {
                join(newcomer, Some(self.approve(other.public().node_id(), Role::ControlPlane))).await
            }
            Attack::SecondRole => {
                join(newcomer.clone(), None).await?;
                join(newcomer, Some(self.approve(own, Role::ControlPlane))).await
            }
        };
        if matches!(outcome, Err(CallError::Denied(_) | CallError::Failed(_))) {
            self.ledger().count(&format!("refusals of {attack:?}"));
        }
        outcome
    }

    /// The hardware of a member that runs, with its key.
    fn take_over(&self, number: u8, id: NodeId, attack: Attack) -> Option<Prover> {
        let machine = self.machine(number);
        let agent = machine.agent().filter(|agent| agent.member().is_some_and(|member| member.peers.id == id))?;
        let attester =
            |key| Attester::new(agent.boot.get().unwrap().hardware.clone(), key, Secret::random().wireguard_key());
        let attester: Arc<dyn Attest> = match attack {
            Attack::KeyHidingIdentity => Arc::new(Hiding(attester(SigningKey::random()))),
            _ => Arc::new(attester(self.ledger().keys[&id].clone())),
        };
        Some(Prover { on: None, guest: machine.state().guest.clone()?, attester })
    }

    /// The true image on this machine, with a configuration that names `owner` and our cluster.
    pub fn boot_hostile(&self, number: u8, owner: PublicKey) -> Prover {
        let guest = Guest::new(number, SigningKey::random(), super::configuration(owner, Some(self.owner.cluster())));
        let hardware = guest.open(TempDir::new_in(&self.folder).unwrap().path()).unwrap();
        let attester = Attester::new(hardware, guest.key.clone(), Secret::random().wireguard_key());
        Prover { on: None, guest, attester: Arc::new(attester) }
    }
}

fn join_request(number: u8, approval: Option<Approval>) -> api::JoinRequest {
    api::JoinRequest {
        name: format!("machine-{number}"),
        underlay: machine::address(number).to_string(),
        kubernetes_version: guest::kubernetes().version,
        components: guest::kubernetes().reference().to_string(),
        kubelet_key: KubeletKey::generate().unwrap().public().unwrap(),
        approval: approval.as_ref().map(Into::into),
        provider_id: String::new(),
    }
}

/// Leaves the identity out of the agent's log.
struct Hiding(Attester);

impl Attest for Hiding {
    fn hello(&self) -> Hello {
        self.0.hello()
    }

    fn answer(&self, binding: Binding, challenge: &Challenge) -> Result<Evidence> {
        let mut evidence = self.0.answer(binding, challenge)?;
        evidence.agent_log.truncate(1);
        Ok(evidence)
    }

    fn key(&self) -> &SigningKey {
        self.0.key()
    }

    fn identity(&self) -> Option<Identity> {
        None
    }
}
