//! Attesting again, which also brings new certificates before the old ones end, or after.
//!
//! The issuer's clock decides when they are replaced, and the node's only hurries it.

use anyhow::{Context, Result, ensure};
use cairn_api as api;
use cairn_channel::{self as channel, Credentials};
use cairn_kube::{Paths, kubelet};
use cairn_model::Record;
use cairn_registry::attestation;
use time::OffsetDateTime;

use crate::authority::Authority;
use crate::bundle::JoinBundle;
use crate::calling::{CallError, first_answer};
use crate::issuer::{Grant, Issuer};
use crate::member::Member;

/// Certificates are replaced once this part of their life has passed.
const RENEWED_AFTER: u32 = 3;

/// New certificates that have been checked, and are due.
pub struct Renewal<'a> {
    member: &'a Member,
    fresh: JoinBundle,
    /// Whether they are of a cluster that was restored since the last.
    pub is_restored: bool,
}

impl Member {
    /// Gives this node's evidence again. `authority` is a control plane's own, once its registry serves.
    pub async fn attest(&self, authority: Option<&Authority>) -> Result<Option<Renewal<'_>>> {
        let Self { own, bundle, peers, .. } = self;
        let held = peers.credentials();
        let kubelet_key = own.keys.kubelet.public()?;
        let mut endpoints = peers.other_control_planes();
        if bundle.issuer.is_none() {
            endpoints = own.hints.with(endpoints);
        }
        let mut attempts = Vec::new();
        for endpoint in &endpoints {
            let request = api::RenewRequest { kubelet_key: kubelet_key.clone() };
            attempts.push(own.boot.transport.renew(own.call(endpoint), &held, request));
        }
        let api::Renewal { certificates, peers: control_planes, kubernetes, deed } =
            match (first_answer(attempts).await, &bundle.issuer) {
                (answer, None) | (answer @ Err(CallError::Denied(_)), _) => answer?,
                (Ok(_), Some(issuer)) => self.issue_own(issuer, &kubelet_key)?,
                // Also after a refusal, which may be anyone's or rest on an old policy. A registry has noted any other.
                (Err(_), Some(issuer)) => {
                    self.judge_self(issuer, authority).await?;
                    self.issue_own(issuer, &kubelet_key)?
                }
            };
        let message = api::Ticket { certificates, peers: control_planes, kubernetes, deed, ..bundle.message.clone() };
        let fresh = JoinBundle::check(message, held.owner(), &own.keys)?;
        ensure!(fresh.credentials.generation() >= held.generation(), "the new certificate is from before a restore");

        let is_restored = fresh.credentials.generation() > held.generation();
        if bundle.issuer.is_none() && (is_restored || peers.is_lost()) {
            peers.control_planes.send_replace(fresh.peers.clone());
        }
        let is_due = expiry(&fresh.credentials)? - expiry(&held)? >= peers.timing.certificate / RENEWED_AFTER;
        Ok((is_restored || is_due).then_some(Renewal { member: self, fresh, is_restored }))
    }

    /// Whether the certificates are due by this node's own clock.
    pub fn is_ageing(&self) -> bool {
        let life = self.peers.timing.certificate;
        let left = expiry(&self.peers.credentials()).map(|expiry| expiry - OffsetDateTime::now_utc());
        left.is_ok_and(|left| left < life - life / RENEWED_AFTER)
    }

    fn issue_own(&self, issuer: &Issuer, kubelet_key: &[u8]) -> Result<api::Renewal> {
        issuer.renewal(Grant {
            record: &self.bundle.record,
            identity_key: self.own.keys.identity.public(),
            kubelet_key: &kubelet::parse_public_key(kubelet_key)?,
            control_planes: self.bundle.message.peers.clone(),
            lifetime: self.peers.timing.certificate,
        })
    }

    /// Needs no etcd, whose own certificates may be waiting for this.
    async fn judge_self(&self, issuer: &Issuer, authority: Option<&Authority>) -> Result<()> {
        let policy = issuer.policy();
        let outcome = self.own.judge_self(policy.clone()).await;
        if let (Some(authority), Err(channel::Error::Refused(refusal))) = (authority, &outcome) {
            authority.take_refusal(self.peers.id, &policy, &refusal.cause);
        }
        let verdict = outcome?;
        if let Some(authority) = authority
            && let Err(status) = authority.take_pass(&verdict).await
            && !api::is_transient(&status)
        {
            return Err(CallError::Denied(status).into());
        }
        Ok(attestation::check_fixed(&self.bundle.record, &verdict).map_err(CallError::Denied)?)
    }
}

impl Renewal<'_> {
    pub fn control_planes(&self) -> &[Record] {
        &self.fresh.peers
    }

    pub fn write_kubelet_credentials(&self, paths: &Paths) -> Result<()> {
        kubelet::write_credentials(paths, &self.fresh.kubernetes, &self.member.own.keys.kubelet)
    }

    /// It comes last, so that a renewal that is cut short is still due.
    pub fn adopt(self) -> Result<()> {
        let Self { member, fresh, .. } = self;
        member.own.boot.saved.folder.save_bundle(&fresh.message)?;
        member.stored.folder.save_bundle(&fresh.message)?;
        member.own.server.set_credentials(fresh.credentials.clone());
        // Before the credentials, whose change has the disk's header written again.
        member.binding.send_replace(fresh.binding);
        member.peers.credentials.send_replace(fresh.credentials.clone());
        tracing::info!("renewed the certificates, until {}", expiry(&fresh.credentials)?.date());
        Ok(())
    }
}

fn expiry(credentials: &Credentials) -> Result<OffsetDateTime> {
    credentials.chain().expiry().context("the certificate has no date")
}
