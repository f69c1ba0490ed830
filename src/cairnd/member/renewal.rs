//! Has a member attest again, and puts its new certificates to use.

use std::sync::Arc;

use anyhow::Result;
use cairn_api as api;
use cairn_model::{AttestationStatus, Endpoint, Record};
use cairn_os::backoff::Backoff;
use cairn_trust::{Authority, Exit, Folder, Mark, Member, Renewal, Shutdown};
use tokio::sync::watch::Receiver;
use tokio::time::Instant;

use super::schedule::Schedule;
use crate::console;
use crate::controller::{Next, Reconcile, Runner};
use crate::kubeadm::Kubeadm;

pub struct Renewer {
    pub member: Arc<Member>,
    pub authority: Receiver<Option<Arc<Authority>>>,
    pub terms: Receiver<api::UpdateNodeStatusResponse>,
    pub announcements: Receiver<Vec<Endpoint>>,
    pub kubeadm: Arc<Kubeadm>,
    pub this_boot: Folder,
    pub shutdown: Shutdown,
}

/// Asks at the policy's interval, when a control plane announces itself, and more often while something is wrong.
struct Timer {
    renewer: Renewer,
    schedule: Schedule,
    /// Set until an attempt succeeds.
    is_owed: bool,
    /// It asks again from then on, if something is wrong.
    not_before: Instant,
    pauses: Backoff,
}

impl Reconcile for Timer {
    async fn reconcile(&mut self) -> Result<Next> {
        let Self { renewer, schedule, is_owed, not_before, pauses } = self;
        let timing = renewer.member.peers.timing;
        let nodes = renewer.member.peers.node_cache.borrow().len();
        schedule.follow(&renewer.terms.borrow(), nodes);
        let is_troubled = renewer.is_troubled();
        if !is_troubled {
            pauses.reset();
            *not_before = Instant::now().min(*not_before);
        }
        *is_owed |= is_troubled && *not_before <= Instant::now();
        *is_owed |= renewer.announcements.borrow_and_update().has_changed() || schedule.is_due();
        if *is_owed {
            schedule.begin_again();
            renewer.renew().await?;
            *is_owed = false;
            *not_before = Instant::now() + pauses.next_pause();
        }
        Ok(Next::After(timing.heartbeat))
    }
}

impl Renewer {
    pub fn start(self, runner: &Runner) {
        let timing = self.member.peers.timing;
        let (first, last) = (timing.heartbeat * 2, timing.silence * 4);
        let controller = runner.controller("attestation").input(self.announcements.clone()).retry(first, last);
        controller.start(Timer {
            // A node that returns may have been off past its expiry.
            is_owed: self.member.is_returning,
            schedule: Schedule::new(),
            not_before: Instant::now() + first,
            pauses: Backoff::new(first, last),
            renewer: self,
        });
    }

    fn is_troubled(&self) -> bool {
        let peers = &self.member.peers;
        let standing = |record: &Record| Some(record.node.as_ref()?.standing.clone());
        let is_doubted =
            peers.node_cache.borrow().get(&peers.id).and_then(standing).is_some_and(|it| it != AttestationStatus::Good);
        is_doubted || peers.is_lost() || self.member.is_ageing()
    }

    async fn renew(&self) -> Result<()> {
        let authority = self.authority.borrow().clone();
        let Some(renewal) = self.member.attest(authority.as_deref()).await? else { return Ok(()) };
        // The pods of a boot that met the old cluster hold watches and caches of another history, so it reboots.
        if !renewal.is_restored || !self.this_boot.has(Mark::BootReported)? {
            return self.adopt(renewal).await;
        }
        // First, since an agent that follows this one would see no change of generation.
        self.this_boot.mark(Mark::RestoreSeen)?;
        let control_planes = renewal.control_planes().to_vec();
        self.adopt(renewal).await?;
        // Without these, the next boot waits until the leader calls it.
        let saved = async {
            self.member.stored.save_control_planes(&control_planes)?;
            self.member.write_header(control_planes.iter().filter_map(Record::agent).collect()).await
        };
        let saved = saved.await;
        resume_reboot(&self.this_boot, &self.shutdown).and(saved)
    }

    async fn adopt(&self, renewal: Renewal<'_>) -> Result<()> {
        renewal.write_kubelet_credentials(&self.kubeadm.paths)?;
        if self.member.bundle.issuer.is_some() {
            self.kubeadm.renew_control_plane().await?;
        }
        self.kubeadm.machine.restart_kubelet().await?;
        renewal.adopt()
    }
}

pub fn resume_reboot(this_boot: &Folder, shutdown: &Shutdown) -> Result<()> {
    if this_boot.has(Mark::RestoreSeen)? {
        console::say("the cluster was restored, so this node reboots");
        shutdown.request(Exit::Reboot);
    }
    Ok(())
}
