//! From an accepted socket to a known caller.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use cairn_attest::{AttestationResult, Purpose, Refusal, RefusalCode, Transcript, refusal};
use cairn_model::Role;
use cairn_os::tasks::lock;
use rustls::ServerConfig;
use rustls::server::ClientHello;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;
use tokio_util::io::InspectReader;

use super::Shared;
use super::connections::Slot;
use super::pace::MAX_HANDSHAKE_DELAY;
use crate::exchange::{self, EXCHANGE_TIME, HANDSHAKE_TIME};
use crate::trust::{Certified, Dates, Trust};
use crate::{Caller, Error, Principal, Via, Who, tls};

pub type TlsStream = tokio_rustls::server::TlsStream<Metered>;
type Metered = InspectReader<TcpStream, Box<dyn FnMut(&[u8]) + Send + Sync>>;

impl Shared {
    pub async fn admit(&self, tcp: TcpStream, remote: SocketAddr, slot: &Slot) -> Result<(TlsStream, Caller)> {
        let (mut stream, via) = timeout(HANDSHAKE_TIME, self.handshake(tcp, slot)).await??;
        let identified = async {
            match via {
                Via::Attested => self.give_evidence(&mut stream, slot).await,
                Via::Join => self.take_evidence(&mut stream, Purpose::Join, remote, slot).await,
                Via::Renew => self.take_evidence(&mut stream, Purpose::Renew, remote, slot).await,
                Via::Mutual => welcome(self.certified(&stream)?, slot),
            }
        };
        let who = timeout(EXCHANGE_TIME, identified).await??;
        Ok((stream, Caller { connection: slot.id(), remote, via, who }))
    }

    async fn handshake(&self, tcp: TcpStream, slot: &Slot) -> Result<(TlsStream, Via)> {
        tcp.set_nodelay(true)?;
        let start = LazyConfigAcceptor::new(Default::default(), metered(tcp, slot.clone())).await?;
        let (via, config) = self.choose(&start.client_hello());
        if via == Via::Attested {
            slot.mark_attested()?;
        }
        if slot.begin_handshake() {
            timeout(MAX_HANDSHAKE_DELAY, self.suspect_handshakes.turn()).await.ok();
        }
        let stream = start.into_stream(config).await?;
        ensure!(stream.get_ref().1.alpn_protocol() == Some(via.alpn()), "the client named no protocol");
        Ok((stream, via))
    }

    /// A client that wants something this node does not serve gets TLS's own alert from the fallback.
    fn choose(&self, hello: &ClientHello) -> (Via, Arc<ServerConfig>) {
        let offered = |via: Via| hello.alpn().is_some_and(|mut protocols| protocols.any(|name| name == via.alpn()));
        let member = lock(&self.member);
        let chosen = member.iter().flat_map(|member| &member.configs).find(|(via, _)| offered(*via));
        chosen.cloned().unwrap_or_else(|| (Via::Attested, self.attested_config.clone()))
    }

    async fn give_evidence(&self, stream: &mut TlsStream, slot: &Slot) -> Result<Who> {
        let who = self.certified(stream).map_or(Ok(Who::Unauthenticated), |certified| welcome(certified, slot))?;
        let turn = async {
            match who {
                Who::Certified { principal: Principal::Owner, .. } => None,
                Who::Certified { .. } => Some(self.member_quotes.turn().await),
                _ => Some(self.stranger_quotes.turn().await),
            }
        };
        let binding = tls::binding(stream.get_ref().1, Purpose::Attest)?;
        let attested = exchange::attest(self.attester.clone(), stream, binding, turn).await;
        if let (Err(error), Who::Certified { principal: Principal::Owner, .. }) = (&attested, &who) {
            tracing::warn!("cannot attest to the owner: {error:#}");
        }
        attested?;
        Ok(who)
    }

    async fn take_evidence(
        &self,
        stream: &mut TlsStream,
        purpose: Purpose,
        remote: SocketAddr,
        slot: &Slot,
    ) -> Result<Who> {
        let (current_policy, on_refusal) = lock(&self.admission).clone().context("this node admits no others")?;
        let policy = current_policy();
        let connection = stream.get_ref().1;
        let (binding, tls_key) = (tls::binding(connection, purpose)?, tls::peer_key(connection)?);
        let outcome = exchange::verify_recorded(stream, &policy, binding, tls_key, &mut Transcript::default()).await;
        let outcome = outcome.and_then(|verdict| {
            let (machine, is_ours) = (verdict.machine, verdict.ours);
            let who = match purpose {
                Purpose::Renew => self.of_this_cluster(verdict)?,
                _ => Who::Candidate(verdict.pristine(&self.owner)?.into()),
            };
            slot.prove_candidate(tls_key.node_id(), machine, is_ours)?;
            // Only from here on would a change of policy close this connection.
            let is_current = Arc::ptr_eq(&current_policy(), &policy);
            if is_current { Ok(who) } else { Err(anyhow!("the policy changed during the exchange").into()) }
        });
        if let Err(Error::Refused(refusal)) = &outcome {
            let hook = lock(&self.on_member_refusal).clone().filter(|_| purpose == Purpose::Renew);
            if !hook.is_some_and(|hook| hook(tls_key.node_id(), &policy, refusal)) {
                on_refusal(remote, refusal);
            }
        }
        Ok(exchange::conclude(stream, outcome).await?)
    }

    fn of_this_cluster(&self, verdict: AttestationResult) -> Result<Who, Refusal> {
        let ours = lock(&self.member).as_ref().and_then(|member| member.trust.cluster);
        let code = match verdict.identity {
            Some(identity) if identity.owner == self.owner.owner_id() && Some(identity.cluster) == ours => {
                return Ok(Who::Attested(verdict.into()));
            }
            Some(_) => RefusalCode::OtherCluster,
            None => RefusalCode::NoIdentity,
        };
        Err(Refusal::new(code, "the node has not measured an identity in this cluster"))
    }

    fn certified(&self, stream: &TlsStream) -> Result<Certified, Refusal> {
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default();
        let member = lock(&self.member).as_ref().map(|member| member.trust);
        if let Some(trust) = member {
            return trust.verify(chain);
        }
        // Until it has a certificate, a node obeys the owner alone, and has no reason to trust its clock.
        let cluster = self.attester.identity().map(|identity| identity.cluster);
        let certified = Trust { owner: self.owner, cluster, generation: 0, dates: Dates::Ignored }.verify(chain)?;
        match certified.principal {
            Principal::Owner => Ok(certified),
            Principal::Node { role: Role::ControlPlane, .. } if *lock(&self.expected) == Some(certified.cluster) => {
                Ok(certified)
            }
            other => Err(refusal!(WrongRole, "{other} has no say over a node outside its cluster")),
        }
    }
}

fn welcome(Certified { cluster, principal, .. }: Certified, slot: &Slot) -> Result<Who> {
    slot.prove(principal)?;
    Ok(Who::Certified { cluster, principal })
}

/// Reports what the socket reads, until its peer has proved itself.
/// `InspectReader` drops its reader first, so the socket closes before its place is free.
fn metered(tcp: TcpStream, slot: Slot) -> Metered {
    let mut unproven = Some(slot);
    let count = move |bytes: &[u8]| unproven = unproven.take().filter(|slot| slot.count(bytes.len()));
    InspectReader::new(tcp, Box::new(count))
}
