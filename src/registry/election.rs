//! One leader at a time: whoever holds the leader key, under a lease.

use cairn_model::NodeId;
use etcd_client::{Compare, CompareOp, PutOptions, Txn, TxnOp};
use tokio::time::{Instant, sleep};
use tonic::Status;

use super::Store;
use super::view::LEADER;

/// Renewals in each lease, so that one or two may fail.
const RENEWALS: u32 = 4;

/// One period as leader. A write that names it takes no effect once it has ended.
#[derive(Clone, Copy, Debug)]
pub struct Term {
    lease: i64,
    /// When the leader key was created. No other term has the same.
    revision: i64,
}

impl Term {
    pub(super) fn fence(&self) -> Compare {
        Compare::create_revision(LEADER, CompareOp::Equal, self.revision)
    }
}

impl Store {
    /// Waits until there is no leader, and tries to become it.
    pub async fn campaign(&self, own: NodeId) -> Result<Option<Term>, Status> {
        self.until(|view| view.leader.is_none()).await;
        let seconds = i64::try_from(self.timing.lease.as_secs()).unwrap_or(i64::MAX);
        let lease = self.etcd.call(self.client.lease_client().grant(seconds, None)).await?.id();
        let claim = Txn::new().when([Compare::create_revision(LEADER, CompareOp::Equal, 0)]).and_then([TxnOp::put(
            LEADER,
            own.to_string(),
            Some(PutOptions::new().with_lease(lease)),
        )]);
        let response = self.etcd.call(self.client.kv_client().txn(claim)).await?;
        Ok(response.header().filter(|_| response.succeeded()).map(|header| Term { lease, revision: header.revision() }))
    }

    /// Renews the lease, and returns when the term has ended or may have.
    pub async fn hold(&self, term: &Term) {
        let renewing = async {
            let mut renewed = Instant::now();
            while renewed.elapsed() < self.timing.lease && self.renew(term, &mut renewed).await.is_err() {
                sleep(self.timing.round / 4).await;
            }
        };
        tokio::select! {
            () = renewing => {}
            // The key can go while its lease lives on.
            () = self.until(|view| view.revision >= term.revision && view.elected != Some(term.revision)) => {}
        }
    }

    /// Fails unless the term lasts. It guards what an etcd transaction cannot: changes to Kubernetes and etcd's members.
    pub async fn confirm(&self, term: &Term) -> Result<(), Status> {
        let key = self.etcd.call(self.client.kv_client().get(LEADER, None)).await?;
        if key.kvs().first().is_none_or(|key| key.create_revision() != term.revision) {
            return Err(Status::aborted("this control plane is no longer the leader"));
        }
        Ok(())
    }

    /// Returns once etcd says that the lease has expired, and fails when etcd cannot be reached.
    async fn renew(&self, term: &Term, renewed: &mut Instant) -> Result<(), Status> {
        let (mut keeper, mut replies) = self.etcd.call(self.client.lease_client().keep_alive(term.lease)).await?;
        loop {
            self.etcd.call(keeper.keep_alive()).await?;
            let reply = self.etcd.call(replies.message()).await?;
            if reply.ok_or_else(|| Status::unavailable("etcd closed the stream"))?.ttl() <= 0 {
                return Ok(());
            }
            *renewed = Instant::now();
            sleep(self.timing.lease / RENEWALS).await;
        }
    }
}
