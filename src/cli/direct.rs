//! Calls to one node, in whatever state it is, with no control plane in between.

use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;
use tonic::{Response, Status};

use super::cluster::{CALL_LIMIT, error_of};
use super::workspace::Owner;
use crate::channel::api::{self, node_client::NodeClient};
use crate::channel::{self, Deed, Expect, Unreachable};
use crate::evidence::{Policy, Refusal, Verdict};
use crate::model::{Endpoint, Identity, NodeId};

const RETRY: Duration = Duration::from_secs(1);

/// A node that has proved what it is.
pub struct Reached {
    pub client: NodeClient<Channel>,
    pub description: api::Description,
    /// Who it is in this cluster or, while it is locked, whose disk it has.
    pub identity: Option<Identity>,
    /// Absent where a certificate was the proof.
    pub verdict: Option<Verdict>,
}

pub async fn attest(endpoint: &Endpoint, owner: &Owner, policy: &Policy) -> Result<Reached> {
    let (channel, verdict) = channel::dial_attested(endpoint, policy, Some(&owner.credentials)).await?;
    let cluster = owner.credentials.cluster();
    match verdict.identity() {
        Some(identity) => {
            ensure!(identity.cluster == cluster, Refusal(format!("the node is in cluster {}", identity.cluster)))
        }
        None => drop(verdict.pristine(&owner.key.public())?),
    }
    let mut client = NodeClient::new(channel);
    let description = reply(client.describe(api::DescribeRequest {})).await?;
    let on_disk = || {
        let Some(deed) = description.deed.clone() else { return Ok(None) };
        let deed = Deed::read(deed, owner.key.public())?;
        if deed.identity.cluster != cluster {
            let of_disk = deed.identity.cluster;
            bail!(Refusal(format!("the disk is of cluster {of_disk}, and this workspace's secrets are of {cluster}")));
        }
        // The host can write any deed on a disk.
        let genuine = deed.machine == verdict.machine() && deed.covers(&owner.secrets.disk_key(deed.identity.node));
        Ok(genuine.then_some(deed.identity))
    };
    let identity = verdict.identity().map_or_else(on_disk, |identity| Ok(Some(identity)))?;
    Ok(Reached { client, description, identity, verdict: Some(verdict) })
}

/// A member is asked for its certificate first, since one whose evidence fails is one that needs a reboot.
pub async fn reach(endpoint: &Endpoint, id: Option<NodeId>, owner: &Owner, policy: &Policy) -> Result<Reached> {
    if let Some(id) = id
        && let Ok(channel) = channel::dial_member(endpoint, &owner.credentials, Expect::Node(id)).await
    {
        let mut client = NodeClient::new(channel);
        let description = reply(client.describe(api::DescribeRequest {})).await?;
        let deed = Deed::read(description.deed.clone().context("the node names no identity")?, owner.key.public())?;
        ensure!(deed.identity.node == id, Refusal(format!("node {id} poses as node {}", deed.identity.node)));
        return Ok(Reached { client, description, identity: Some(deed.identity), verdict: None });
    }
    attest(endpoint, owner, policy).await
}

pub async fn reply<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T> {
    let reply = timeout(CALL_LIMIT, call).await.map_err(|_| Unreachable("the node does not answer".into()))?;
    Ok(reply.map_err(|status| error_of(&status))?.into_inner())
}

/// Repeats an attempt for as long as it ends in [`Unreachable`].
pub async fn persist<T>(seconds: u32, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_secs(seconds.into());
    loop {
        match attempt().await {
            Err(error) if error.is::<Unreachable>() && Instant::now() < deadline => sleep(RETRY).await,
            outcome => return outcome,
        }
    }
}

impl Reached {
    pub fn node(&self) -> Option<NodeId> {
        self.identity.map(|identity| identity.node)
    }

    /// Its state, with the reason if it has one.
    pub fn state(&self) -> String {
        match &self.description {
            api::Description { state, error, .. } if error.is_empty() => format!("the node is {state}"),
            api::Description { state, error, .. } => format!("the node is {state}: {error}"),
        }
    }
}
