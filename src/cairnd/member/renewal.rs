//! Attesting again, which also brings new certificates before the old ones end, or after.
//!
//! The issuer's clock decides when they are replaced, and the node's only hurries it.

use std::convert::Infallible;

use anyhow::{Context, Result, ensure};
use cairn_api as api;
use cairn_api::registry_client::RegistryClient;
use cairn_attest::Refusal;
use cairn_channel::{self as channel, Credentials};
use cairn_host::tpm::Measured;
use cairn_kube::kubelet;
use cairn_model::{Endpoint, Standing};
use cairn_registry::attestation;
use time::OffsetDateTime;
use tokio::time::{Instant, timeout};

use super::Member;
use super::schedule::Schedule;
use crate::calling::{self, Denied};
use crate::ticket::{Issuer, Ticket};
use crate::{Agent, blocking, control_plane};

/// Certificates are replaced once this part of their life has passed.
const RENEWED_AFTER: u32 = 3;

pub struct Renewer<'a> {
    pub agent: &'a Agent,
    pub member: &'a Member,
    pub measured: &'a Measured,
    /// The one that this agent began with. Its certificates may be out of date.
    pub ticket: &'a Ticket,
}

impl Renewer<'_> {
    /// Asks at the policy's interval, when a control plane announces itself, and more often while something is wrong.
    pub async fn run(&self, mut at_once: bool) -> Infallible {
        let timing = self.agent.environment.timing;
        let mut announcements = self.agent.hints.subscribe();
        let (mut asked, mut pause, mut failure) = (Instant::now(), timing.heartbeat, None);
        let mut schedule = Schedule::new();
        loop {
            let nodes = self.member.roster.borrow().len();
            schedule.follow(&self.member.terms.borrow(), nodes);
            let troubled = failure.is_some() || self.member.is_lost(timing) || self.is_ageing() || self.is_doubted();
            if !troubled {
                pause = timing.heartbeat * 2;
            }
            if at_once || schedule.is_due() || (troubled && asked.elapsed() >= pause) {
                schedule.begin_again();
                let cause = self.renew().await.err().map(|error| format!("{error:#}"));
                if let Some(cause) = cause.as_ref().filter(|_| cause != failure) {
                    tracing::info!("cannot renew the certificates: {cause}");
                }
                (asked, pause, failure) = (Instant::now(), (pause * 2).min(timing.silence * 4), cause);
            }
            at_once = timeout(timing.heartbeat, announcements.changed()).await.is_ok();
        }
    }

    async fn renew(&self) -> Result<()> {
        let Self { agent, member, ticket, .. } = self;
        let (timing, kubelet_key, held) =
            (agent.environment.timing, agent.keys.kubelet.public()?, member.credentials());
        let ask = |endpoint| self.ask(endpoint, &held, kubelet_key.clone());
        let renewal = match &ticket.issuer {
            Some(issuer) => {
                match calling::first_answer(member.other_control_planes(), ask).await {
                    Ok(_) => {}
                    Err(error) if error.is::<Denied>() => return Err(error),
                    // Also after a refusal, which may be a stranger's or rest on an old policy. A registry has noted any other.
                    Err(_) => self.judge_self(issuer).await?,
                }
                let (key, kubelet_key) = (agent.keys.identity.public(), kubelet::parse_public_key(&kubelet_key)?);
                issuer.renewal(&ticket.record, &key, &kubelet_key, ticket.message.peers.clone(), timing.certificate)?
            }
            None => calling::first_answer(agent.endpoints(member.other_control_planes()), ask).await?,
        };
        let fresh = ticket.renewed(renewal, &agent.keys)?;
        ensure!(fresh.credentials.generation() >= held.generation(), "the new certificate is from before a restore");

        let restored = fresh.credentials.generation() > held.generation();
        if ticket.issuer.is_none() && (restored || member.is_lost(timing)) {
            member.control_planes.send_replace(fresh.peers.clone());
        }
        if restored {
            super::restored::follow(agent, member, &fresh, self.adopt(&fresh)).await?;
        } else if expiry(&fresh.credentials)? - expiry(&held)? >= timing.certificate / RENEWED_AFTER {
            self.adopt(&fresh).await?;
        }
        Ok(())
    }

    /// Needs no etcd, whose own certificates may be waiting for this.
    async fn judge_self(&self, issuer: &Issuer) -> Result<()> {
        let (attester, policy) = (self.agent.attester.clone(), issuer.policy());
        let judged_by = policy.clone();
        let outcome = blocking(move || attester.judge_self(&judged_by).map_err(cairn_channel::Error::into_inner)).await;
        let plane = self.agent.control_plane.get();
        if let Some((plane, Refusal { cause: reason, .. })) =
            plane.zip(outcome.as_ref().err().and_then(|error| error.downcast_ref()))
        {
            plane.take_refusal(self.member.id, &policy, reason);
        }
        let verdict = outcome?;
        if let Some(plane) = plane
            && let Err(status) = plane.take_pass(&verdict).await
            && !api::is_transient(&status)
        {
            return Err(Denied(status).into());
        }
        Ok(attestation::check_fixed(&self.ticket.record, &verdict).map_err(Denied)?)
    }

    async fn ask(&self, endpoint: Endpoint, held: &Credentials, kubelet_key: Vec<u8>) -> Result<api::Renewal> {
        let mut client = RegistryClient::new(
            channel::dial_renew(&endpoint, &self.agent.attester, held).await.map_err(channel::Error::into_inner)?,
        );
        calling::reply(self.agent.environment.timing.silence, client.renew(api::RenewRequest { kubelet_key })).await
    }

    /// The ticket is saved last, so that a renewal that is cut short is still due.
    async fn adopt(&self, fresh: &Ticket) -> Result<()> {
        let Self { agent, member, measured, .. } = self;
        kubelet::write_credentials(&agent.paths, &fresh.kubernetes, &agent.keys.kubelet)?;
        if fresh.issuer.is_some() {
            control_plane::renew(agent, member, fresh, measured).await?;
        }
        agent.machine.restart_kubelet().await?;
        agent.saved.folder.save_ticket(&fresh.message)?;
        member.stored.folder.save_ticket(&fresh.message)?;
        agent.server.set_credentials(fresh.credentials.clone());
        member.credentials.send_replace(fresh.credentials.clone());
        agent.deed.send_replace(Some(fresh.deed.clone()));
        tracing::info!("renewed the certificates, until {}", expiry(&fresh.credentials)?.date());
        Ok(())
    }

    fn is_doubted(&self) -> bool {
        let roster = self.member.roster.borrow();
        let own = roster.get(&self.member.id).and_then(|record| record.node.as_ref());
        own.is_some_and(|node| node.standing != Standing::Good)
    }

    fn is_ageing(&self) -> bool {
        let life = self.agent.environment.timing.certificate;
        let left = expiry(&self.member.credentials()).map(|expiry| expiry - OffsetDateTime::now_utc());
        left.is_ok_and(|left| left < life - life / RENEWED_AFTER)
    }
}

fn expiry(credentials: &Credentials) -> Result<OffsetDateTime> {
    credentials.chain().expiry().context("the certificate has no date")
}
