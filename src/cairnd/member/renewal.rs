//! Has a member attest again, and puts its new certificates to use.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use cairn_attest::Reattestation;
use cairn_model::{AttestationStatus, Endpoint, Record};
use cairn_os::backoff::Backoff;
use cairn_trust::{Exit, Hints, Mark, Member, Renewal};
use rand_core::{OsRng, RngCore};
use tokio::sync::watch::Receiver;
use tokio::time::Instant;

use super::Link;
use crate::console;
use crate::controller::{Next, Reconcile, Runner};
use crate::kubeadm::Kubeadm;
use crate::site::Site;

/// After a change of policy, members share this much time for each of them.
const SPREAD_PER_NODE: Duration = Duration::from_millis(20);

/// Asks at the policy's interval, when a control plane announces itself, and more often while something is wrong.
struct Renewer {
    member: Arc<Member>,
    link: Arc<Link>,
    announcements: Receiver<Vec<Endpoint>>,
    kubeadm: Arc<Kubeadm>,
    /// The digest of the policy, once a control plane has named it.
    policy: Option<String>,
    interval: Duration,
    due: Instant,
    /// Set until an attempt succeeds.
    is_owed: bool,
    /// It asks again from then on, if something is wrong.
    not_before: Instant,
    pauses: Backoff,
}

pub fn start(runner: &Runner, member: Arc<Member>, link: Arc<Link>, hints: &Hints, kubeadm: Arc<Kubeadm>) {
    let (first, last) = (member.peers.timing.heartbeat * 2, member.peers.timing.silence * 4);
    let interval = Reattestation::default().interval;
    runner.controller("attestation").input(hints.subscribe()).retry(first, last).start(Renewer {
        // A node that returns may have been off past its expiry.
        is_owed: member.is_returning,
        member,
        link,
        announcements: hints.subscribe(),
        kubeadm,
        policy: None,
        interval,
        due: Instant::now() + interval,
        not_before: Instant::now() + first,
        pauses: Backoff::new(first, last),
    });
}

impl Reconcile for Renewer {
    async fn reconcile(&mut self) -> Result<Next> {
        self.follow_policy();
        let is_troubled = self.is_troubled();
        if !is_troubled {
            self.pauses.reset();
            self.not_before = Instant::now().min(self.not_before);
        }
        self.is_owed |= is_troubled && self.not_before <= Instant::now();
        self.is_owed |= self.announcements.borrow_and_update().has_changed() || self.due <= Instant::now();
        if self.is_owed {
            // At a random point in the interval's second half, so that nodes that began together drift apart.
            self.due = Instant::now() + self.interval / 2 + part_of(self.interval / 2);
            self.renew().await?;
            self.is_owed = false;
            self.not_before = Instant::now() + self.pauses.next_pause();
        }
        Ok(Next::After(self.member.peers.timing.heartbeat))
    }
}

impl Renewer {
    /// A policy that is new to this agent brings the next turn forward.
    fn follow_policy(&mut self) {
        let nodes = self.member.peers.node_cache.borrow().len();
        let terms = self.link.terms.borrow();
        if terms.attestation_interval > 0 && self.policy.as_ref() != Some(&terms.policy_digest) {
            self.policy = Some(terms.policy_digest.clone());
            self.interval = Duration::from_secs(terms.attestation_interval.into());
            let spread = SPREAD_PER_NODE.saturating_mul(nodes.try_into().unwrap_or(u32::MAX));
            self.due = self.due.min(Instant::now() + part_of(spread.min(self.interval)));
        }
    }

    fn is_troubled(&self) -> bool {
        let peers = &self.member.peers;
        let standing = |record: &Record| Some(record.node.as_ref()?.standing.clone());
        let is_doubted =
            peers.node_cache.borrow().get(&peers.id).and_then(standing).is_some_and(|it| it != AttestationStatus::Good);
        is_doubted || peers.is_lost() || self.member.is_ageing()
    }

    async fn renew(&self) -> Result<()> {
        let site = &self.kubeadm.site;
        let authority = self.link.authority.borrow().clone();
        let Some(renewal) = self.member.attest(authority.as_deref()).await? else { return Ok(()) };
        // The pods of a boot that met the old cluster hold watches and caches of another history, so it reboots.
        if !renewal.is_restored || !site.this_boot.has(Mark::BOOT_REPORTED)? {
            return self.adopt(renewal).await;
        }
        // First, since an agent that follows this one would see no change of generation.
        site.this_boot.mark(Mark::RESTORE_SEEN)?;
        let control_planes = renewal.control_planes().to_vec();
        self.adopt(renewal).await?;
        // Without these, the next boot waits until the leader calls it.
        let saved = async {
            self.member.stored.save_control_planes(&control_planes)?;
            self.member.write_header(control_planes.iter().filter_map(Record::agent).collect()).await
        };
        let saved = saved.await;
        resume_reboot(site).and(saved)
    }

    async fn adopt(&self, renewal: Renewal<'_>) -> Result<()> {
        renewal.write_kubelet_credentials(&self.kubeadm.paths)?;
        if self.member.bundle.issuer.is_some() {
            self.kubeadm.renew_control_plane().await?;
        }
        self.kubeadm.site.machine.restart_kubelet().await?;
        renewal.adopt()
    }
}

pub fn resume_reboot(site: &Site) -> Result<()> {
    if site.this_boot.has(Mark::RESTORE_SEEN)? {
        console::say("the cluster was restored, so this node reboots");
        site.shutdown.request(Exit::Reboot);
    }
    Ok(())
}

fn part_of(whole: Duration) -> Duration {
    whole.mul_f64(f64::from(OsRng.next_u32()) / f64::from(u32::MAX))
}
