//! Calls between machines, which may be lost. The server's side of the channel is done here, without TLS.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use cairn_api as api;
use cairn_attest::{AttestationResult, Binding, Policy, Purpose, Refusal, UnprovisionedNode, Verifier};
use cairn_channel::{Attest, Caller, ConnectionId, Credentials, DiskKeyBinding, Principal, Via, Who};
use cairn_model::{ClusterId, Endpoint, NodeId, Secret};
use cairn_trust::{Admitted, Answer, Attester, Call, CallError, Node, Transport};
use tokio::time::sleep;

use super::agent::Agent;
use super::guest::Guest;
use super::process::reach;
use super::{World, machine};

const LATENCY: Duration = Duration::from_millis(5);
/// Until a caller gives up on a message that was lost.
const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Network {
    /// These machines reach only each other. The owner and hostile callers reach every machine.
    pub apart: BTreeSet<u8>,
    /// What the next call of a machine loses, or with `None` that of the owner.
    pub losses: BTreeMap<Option<u8>, Loss>,
    /// Replaces the certificates in each renewal.
    pub forged_certificates: Option<Vec<Vec<u8>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    Request,
    Reply,
}

/// A party that gives evidence.
#[derive(Clone)]
pub struct Prover {
    /// The machine whose network it has. A hostile one has the owner's.
    pub on: Option<u8>,
    pub guest: Arc<Guest>,
    pub attester: Arc<dyn Attest>,
}

impl World {
    /// Runs `handler` in the agent at `to`.
    pub async fn call<T: Send + 'static, F: Future<Output = Result<T, CallError>> + Send + 'static>(
        &self,
        from: Option<u8>,
        to: &Endpoint,
        handler: impl FnOnce(Arc<Agent>, Node) -> F,
    ) -> Result<T, CallError> {
        let server = self.machine_at(to);
        let loss = self.network().losses.remove(&from);
        self.carry(from, server, Loss::Request, loss).await?;
        let closed = || CallError::Unreachable("the connection was closed".into());
        let agent = self.machine(server).agent().ok_or_else(closed)?;
        let node = agent.node().ok_or_else(closed)?;
        let reply = agent.process.serve(handler(agent.clone(), node)).await.ok_or_else(closed)?;
        self.carry(from, server, Loss::Reply, loss).await?;
        reply
    }

    pub fn certified(&self, via: Via, principal: Principal) -> Caller {
        caller(via, Who::Certified { cluster: self.owner.cluster(), principal })
    }

    pub async fn join(
        self: &Arc<Self>,
        prover: Prover,
        to: &Endpoint,
        request: api::JoinRequest,
    ) -> Result<api::JoinResponse, CallError> {
        let (world, server) = (self.clone(), self.machine_at(to));
        let reply = self.call(prover.on, to, move |agent, node| async move {
            let asker = world.ledger().asker(&prover, server);
            let candidate = candidate(&agent, &prover)?;
            node.authorize("/cairn.v1.Registry/Join", &caller(Via::Join, Who::Candidate(candidate.clone()))).await?;
            let admitted = node.admit(&candidate, request).await?;
            let ticket = admitted.map(Admitted::into_bundle).transpose()?;
            ticket.iter().for_each(|bundle| world.ledger().check_bundle(&asker, bundle));
            reach("answering a Join");
            Ok(api::JoinResponse { ticket })
        });
        reply.await
    }

    pub async fn rejoin(
        self: &Arc<Self>,
        prover: Prover,
        to: &Endpoint,
        id: NodeId,
    ) -> Result<api::DiskKey, CallError> {
        let (world, server, on) = (self.clone(), self.machine_at(to), prover.on);
        let reply = self.call(on, to, move |agent, node| async move {
            let asker = world.ledger().asker(&prover, server);
            let candidate = candidate(&agent, &prover)?;
            node.authorize("/cairn.v1.Registry/Rejoin", &caller(Via::Join, Who::Candidate(candidate.clone()))).await?;
            let released = node.release_key(&candidate, api::RejoinRequest { node_id: id.to_string() }).await;
            let (key, _) = released.inspect_err(|_| world.ledger().note_key_refused(&asker, id))?;
            world.ledger().check_key(&asker, id, &key);
            if !world.etcd.serves(server) {
                world.ledger().count("disk keys given without quorum");
            }
            Ok((key, asker.server_knows))
        });
        let (key, source_knows) = reply.await?;
        on.into_iter().for_each(|machine| self.ledger().offer_key(machine, source_knows));
        Ok(key)
    }

    pub async fn renew(
        self: &Arc<Self>,
        prover: Prover,
        to: &Endpoint,
        request: api::RenewRequest,
    ) -> Result<api::Renewal, CallError> {
        let (world, server) = (self.clone(), self.machine_at(to));
        let reply = self.call(prover.on, to, move |agent, node| async move {
            let asker = world.ledger().asker(&prover, server);
            let verdict = Arc::new(verify(&agent, &prover, Purpose::Renew)?);
            node.authorize("/cairn.v1.Registry/Renew", &caller(Via::Renew, Who::Attested(verdict.clone()))).await?;
            let renewal = node.authority()?.renew(&verdict, request).await?;
            world.ledger().check_renewal(&asker, &renewal);
            Ok(renewal)
        });
        let renewal = reply.await?;
        let forged = self.network().forged_certificates.clone();
        Ok(api::Renewal { certificates: forged.unwrap_or(renewal.certificates), ..renewal })
    }

    fn machine_at(&self, endpoint: &Endpoint) -> u8 {
        self.numbers().find(|number| machine::endpoint(*number).host == endpoint.host).unwrap()
    }

    async fn carry(&self, client: Option<u8>, server: u8, message: Loss, loss: Option<Loss>) -> Result<(), CallError> {
        sleep(LATENCY).await;
        let is_apart = |machine| self.network().apart.contains(&machine);
        let event = match message {
            _ if client.is_some_and(|client| is_apart(client) != is_apart(server)) => "messages lost to a partition",
            _ if loss != Some(message) => return Ok(()),
            Loss::Request => "requests lost",
            Loss::Reply => "replies lost",
        };
        self.ledger().count(event);
        sleep(PATIENCE).await;
        Err(CallError::Unreachable("no answer".into()))
    }
}

pub fn caller(via: Via, who: Who) -> Caller {
    Caller { connection: ConnectionId::default(), remote: SocketAddr::from(([192, 0, 2, 250], 1)), via, who }
}

/// The exchange of evidence, with the real verifier and the policy that the server enforces.
fn verify(server: &Agent, prover: &Prover, purpose: Purpose) -> Result<AttestationResult, CallError> {
    let issuer = server.member().and_then(|member| member.bundle.issuer.clone());
    let policy = issuer.ok_or_else(|| CallError::Unreachable("it takes no evidence".into()))?.policy();
    exchange(&policy, prover, purpose)
}

pub fn exchange(policy: &Policy, prover: &Prover, purpose: Purpose) -> Result<AttestationResult, CallError> {
    let binding = Binding { exporter: *Secret::random().expose(), purpose };
    let attester = &prover.attester;
    let challenged =
        Verifier::challenge(policy, binding, attester.key().public(), &attester.hello(), SystemTime::now());
    let (verifier, challenge) = challenged.map_err(refused)?;
    verifier.verify(&attester.answer(binding, &challenge).unwrap()).map_err(|unverified| refused(unverified.into()))
}

fn candidate(server: &Agent, prover: &Prover) -> Result<Arc<UnprovisionedNode>, CallError> {
    let verdict = verify(server, prover, Purpose::Join)?;
    Ok(verdict.pristine(&server.boot.get().unwrap().config.owner_key).map_err(refused)?.into())
}

fn refused(refusal: Refusal) -> CallError {
    CallError::Failed(refusal.to_string())
}

/// One boot's way to the control planes.
pub struct Link {
    pub world: Arc<World>,
    pub guest: Arc<Guest>,
}

impl Link {
    fn prover(&self, attester: &Attester) -> Prover {
        self.world.ledger().check_evidence(&self.guest, attester.key());
        Prover { on: Some(self.guest.machine), guest: self.guest.clone(), attester: Arc::new(attester.clone()) }
    }
}

#[tonic::async_trait]
impl Transport for Link {
    async fn join(&self, call: Call<'_>, _: ClusterId, request: api::JoinRequest) -> Answer<api::JoinResponse> {
        self.world.join(self.prover(call.attester), call.to, request).await
    }

    async fn rejoin(&self, call: Call<'_>, binding: &DiskKeyBinding) -> Answer<api::DiskKey> {
        self.world.rejoin(self.prover(call.attester), call.to, binding.identity.node).await
    }

    async fn renew(&self, call: Call<'_>, _: &Credentials, request: api::RenewRequest) -> Answer<api::Renewal> {
        self.world.renew(self.prover(call.attester), call.to, request).await
    }
}
