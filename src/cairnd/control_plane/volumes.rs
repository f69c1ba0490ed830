//! The leader's provisioner. It tells each node what to make and to delete, so no worker reads or writes a claim.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cairn_api as api;
use cairn_api::volumes_client::VolumesClient;
use cairn_kube::tenancy;
use cairn_kube::volumes::{Backlog, Claim, Job, MIB, Requests, Volume};
use cairn_model::{NodeId, Phase, Record};
use futures::future::BoxFuture;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;

use super::leader::Leading;
use super::{ControlPlane, within};
use crate::controller::cause_of;

const NODES_AT_ONCE: usize = 32;
const JOB_LIMIT: Duration = Duration::from_secs(120);
/// Before a job is tried again, unless its object changes.
const ROUNDS_OF_REST: u32 = 5;
/// A cause may be a worker's own words.
const MAX_CAUSE: usize = 400;

/// Runs until it is dropped.
pub async fn provide(Leading { plane, fence, .. }: Leading) {
    let backlog = Backlog::default();
    let provisioner = Provisioner { plane: &plane, requests: Requests { client: &plane.kubernetes, fence: &fence } };
    tokio::join!(backlog.watch(&plane.kubernetes).boxed(), provisioner.work(&backlog).boxed());
}

struct Provisioner<'a> {
    plane: &'a ControlPlane,
    requests: Requests<'a>,
}

/// A job's key, and the node that it kept busy.
type Ended = (String, Option<NodeId>);

impl Provisioner<'_> {
    /// A node has one job at a time, so two claims never count on the same room, and a slow node delays no other.
    async fn work(&self, backlog: &Backlog) {
        let round = self.plane.store.timing.round;
        let mut running = FuturesUnordered::<BoxFuture<'_, Ended>>::new();
        let (mut busy, mut resting) = (HashSet::<Option<NodeId>>::new(), HashMap::<String, Instant>::new());
        loop {
            resting.retain(|_, since| since.elapsed() < round * ROUNDS_OF_REST);
            // To a copy that is not loaded yet, every node would seem removed.
            if self.plane.store.require_quorum().is_ok() {
                backlog.for_each(|job| {
                    if busy.len() >= NODES_AT_ONCE || resting.contains_key(&job.key()) {
                        return;
                    }
                    let node = self.node_of(job);
                    if busy.insert(node.as_ref().map(|node| node.id)) {
                        running.push(self.attempt(job.clone(), node).boxed());
                    }
                });
            }
            tokio::select! {
                Some((key, node)) = running.next() => {
                    busy.remove(&node);
                    resting.insert(key, Instant::now());
                }
                () = backlog.grown.notified() => {}
                () = sleep(round) => {}
            }
        }
    }

    /// `None` if it was removed.
    fn node_of(&self, job: &Job) -> Option<Arc<Record>> {
        let view = self.plane.store.view();
        let record = match job {
            Job::Provision(claim) => view.records.values().find(|record| record.name.as_str() == claim.node),
            Job::Make(volume) | Job::Delete(volume) | Job::Erase(volume) | Job::LetGo(volume) => {
                view.records.get(&volume.node)
            }
        };
        record.filter(|record| record.node.is_some() && record.phase != Phase::Leaving).cloned()
    }

    async fn attempt(&self, job: Job, node: Option<Arc<Record>>) -> Ended {
        if let Err(error) = within(JOB_LIMIT, "no answer", self.run(&job, node.as_deref())).await {
            let cause = cause_of(&error);
            let cause = format!("{cause:.MAX_CAUSE$}").replace(char::is_control, " ");
            match &job {
                Job::Provision(claim) => {
                    tracing::debug!("the claim {}/{}: {cause}", claim.namespace, claim.name);
                    let _ = timeout(self.plane.store.timing.etcd, self.requests.warn(claim, &cause)).await;
                }
                // The registry already tells of a node that is off.
                _ if node.as_ref().is_some_and(|node| !node.healthy) => {}
                Job::Make(volume) | Job::Delete(volume) | Job::Erase(volume) | Job::LetGo(volume) => {
                    tracing::warn!("the volume {}: {cause}", volume.name);
                }
            }
        }
        (job.key(), node.map(|node| node.id))
    }

    async fn run(&self, job: &Job, node: Option<&Record>) -> Result<()> {
        match (job, node) {
            (Job::Provision(claim), _) => self.provision(claim, node).await,
            (Job::Make(volume), Some(node)) => self.make(self.dial(node).await?, volume).await,
            (Job::Make(_), None) => Ok(()),
            (Job::Delete(volume), _) => self.requests.delete(volume).await,
            (Job::Erase(volume), Some(node)) => {
                let mut client = self.dial(node).await?;
                (self.requests.fence)().await?;
                client.delete_volume(api::DeleteVolumeRequest { name: volume.name.to_string() }).await?;
                self.requests.let_go(volume).await
            }
            // A removed node gets its disk key from nobody.
            (Job::Erase(volume), None) | (Job::LetGo(volume), _) => self.requests.let_go(volume).await,
        }
    }

    async fn provision(&self, claim: &Claim, node: Option<&Record>) -> Result<()> {
        let bytes = claim.size().map_err(anyhow::Error::msg)?;
        if self.requests.has_volume(claim).await? {
            return Ok(());
        }
        let Some(node) = node else {
            self.requests.reschedule(claim).await?;
            bail!("{} is not in the cluster", claim.node);
        };
        // A claim can name its node with no pod.
        let listed = &self.plane.spec.get().control_plane_namespaces;
        if node.is_control_plane() && !tenancy::allowed(listed).contains(&claim.namespace.as_str()) {
            self.requests.reschedule(claim).await?;
            bail!(tenancy::REFUSAL);
        }
        // A join that does not finish is cleared away, and nobody is asked about volumes then.
        ensure!(!node.is_joining(), "{} is still joining", node.name);
        let mut client = self.dial(node).await?;
        let room = client.get_room(api::GetRoomRequest {}).await?.into_inner().bytes;
        if room < bytes {
            self.requests.reschedule(claim).await?;
            bail!("{} has no room for {} MiB; ask for less, or add a node with a larger disk", node.name, bytes / MIB);
        }
        match self.requests.create_volume(claim, node, bytes).await? {
            Some(volume) => self.make(client, &volume).await,
            None => Ok(()),
        }
    }

    async fn make(&self, mut client: VolumesClient<Channel>, volume: &Volume) -> Result<()> {
        (self.requests.fence)().await?;
        client.make_volume(api::MakeVolumeRequest { name: volume.name.to_string(), bytes: volume.bytes }).await?;
        self.requests.mark_made(volume).await
    }

    async fn dial(&self, node: &Record) -> Result<VolumesClient<Channel>> {
        ensure!(node.healthy && node.is_live() && !node.is_isolated(), "{} is out of service", node.name);
        let dialled = timeout(self.plane.store.timing.etcd, self.plane.peers.dial(node)).await;
        Ok(VolumesClient::new(dialled.with_context(|| format!("{} does not answer", node.name))??))
    }
}
