//! Calls to one node, in whatever state it is, with no control plane in between.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use cairn_api::diagnosis_client::DiagnosisClient;
use cairn_api::node_client::NodeClient;
use cairn_api::{self as api, NodeState};
use cairn_attest::{AttestationResult, Policy, refusal, refuse};
use cairn_channel::{self as channel, DiskKeyBinding, Error, Expect, Unreachable};
use cairn_model::{Endpoint, Identity, MachineId, NodeId};
use futures::TryFutureExt;
use tokio::time::{Instant, sleep, timeout};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use super::cluster::{CALL_LIMIT, error_of};
use super::workspace::Workspace;
use super::workspace::user::User;

const RETRY: Duration = Duration::from_secs(1);

/// The owner or an operator, with the policy that it holds a node's evidence to.
pub struct Caller {
    user: User,
    pub policy: Policy,
}

/// A node that has proved what it is.
pub struct Reached {
    pub channel: Channel,
    pub description: api::Description,
    /// Who it is in this cluster or, while it is locked, whose disk it has.
    pub identity: Option<Identity>,
    pub machine: MachineId,
    /// Of the CA that signed its disk key.
    pub generation: Option<u32>,
    /// Absent where a certificate was the proof.
    pub verdict: Option<AttestationResult>,
}

impl Caller {
    pub fn of(workspace: &Workspace) -> Result<Self> {
        Ok(Self { user: workspace.user()?, policy: workspace.policy()? })
    }

    /// Reaches whichever node of this owner answers, by its evidence.
    pub async fn attest(&self, endpoint: &Endpoint) -> Result<Reached, Error> {
        let User { credentials, secrets } = &self.user;
        let (channel, verdict) = channel::dial_attested(endpoint, &self.policy, Some(credentials)).await?;
        match verdict.identity {
            Some(identity) if identity.cluster == credentials.cluster() => {}
            Some(identity) => refuse!(OtherCluster, "the node is in cluster {}", identity.cluster),
            None => drop(verdict.pristine(&credentials.owner())?),
        }
        if verdict.identity.is_none() && secrets.is_none() {
            let cause =
                "the node is starting, locked or pristine, and so answers only the owner; wait, or ask the owner";
            return Err(Unreachable(cause.into()).into());
        }
        let mut client = NodeClient::new(channel.clone());
        let described = client.describe(api::DescribeRequest {}).map_err(|status| match status.code() {
            // It has measured its identity, and has yet to read its certificate from the disk.
            Code::Unauthenticated if secrets.is_none() => {
                Status::unavailable("the node does not accept the operator's certificate; it may still be starting")
            }
            _ => status,
        });
        let description = reply(described).await?;
        let deed = self.genuine_deed(&description)?.filter(|deed| deed.machine == verdict.machine);
        let identity = verdict.identity.or(deed.as_ref().map(|deed| deed.identity));
        let (machine, generation) = (verdict.machine, deed.map(|deed| deed.generation()));
        Ok(Reached { channel, description, identity, machine, generation, verdict: Some(verdict) })
    }

    /// With an `id`, it reaches that node and no other, whoever the network or a relay puts at its address.
    ///
    /// A member is asked for its certificate first, since one whose evidence fails is one that needs a reboot.
    pub async fn reach(&self, endpoint: &Endpoint, id: Option<NodeId>) -> Result<Reached, Error> {
        let Some(id) = id else { return self.attest(endpoint).await };
        let Ok(channel) = channel::dial_member(endpoint, &self.user.credentials, Expect::Node(id)).await else {
            let node = self.attest(endpoint).await?;
            return match node.node() {
                Some(found) if found == id => Ok(node),
                None if node.description.node_state() == NodeState::Starting => Err(Unreachable(node.state()).into()),
                Some(other) => Err(refusal!(WrongNode, "node {other} answers at {endpoint}, and not node {id}").into()),
                None => {
                    let advice = "To mean that machine, give its endpoint";
                    Err(anyhow!("{endpoint} is not node {id}; {}. {advice}", node.state()).into())
                }
            };
        };
        let description = reply(NodeClient::new(channel.clone()).describe(api::DescribeRequest {})).await?;
        let deed = self.genuine_deed(&description)?.filter(|deed| deed.identity.node == id);
        let deed =
            deed.ok_or_else(|| refusal!(WrongNode, "node {id} does not show its own deed; use `cairn node remove`"))?;
        let (identity, machine, generation) = (Some(deed.identity), deed.machine, Some(deed.generation()));
        Ok(Reached { channel, description, identity, machine, generation, verdict: None })
    }

    /// A member is asked for its certificate, since its evidence may be what fails. A node with none is attested.
    pub async fn diagnose(&self, endpoint: &Endpoint, id: Option<NodeId>) -> Result<DiagnosisClient<Channel>> {
        let credentials = &self.user.credentials;
        let expected = id.map_or(Expect::AnyNode, Expect::Node);
        if let Ok(channel) = channel::dial_member(endpoint, credentials, expected).await {
            return Ok(DiagnosisClient::new(channel));
        }
        let (channel, verdict) = channel::dial_attested(endpoint, &self.policy, Some(credentials)).await?;
        if let Some((id, found)) = id.zip(verdict.identity.map(|identity| identity.node)) {
            ensure!(id == found, refusal!(WrongNode, "node {found} answers at {endpoint}, and not node {id}"));
        }
        Ok(DiagnosisClient::new(channel))
    }

    /// The host can write any disk-key binding on a disk, and a node that was taken over can show any.
    fn genuine_deed(&self, description: &api::Description) -> Result<Option<DiskKeyBinding>, Error> {
        let User { credentials, secrets } = &self.user;
        let Some(deed) = description.deed.clone() else { return Ok(None) };
        let (deed, cluster) = (DiskKeyBinding::read(deed, credentials.owner())?, credentials.cluster());
        if deed.identity.cluster != cluster {
            let of_disk = deed.identity.cluster;
            refuse!(OtherCluster, "the disk is of cluster {of_disk}, and this workspace's secrets are of {cluster}");
        }
        // An operator cannot check it, and reaches only nodes whose certificate or evidence says who they are.
        Ok(secrets.as_ref().is_none_or(|secrets| deed.covers(&secrets.disk_key(deed.identity.node))).then_some(deed))
    }
}

pub async fn reply<T>(call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, Error> {
    let reply = timeout(CALL_LIMIT, call).await.map_err(|_| Unreachable("the node does not answer".into()))?;
    Ok(reply.map_err(error_of)?.into_inner())
}

/// Repeats an attempt for as long as it ends in [`Unreachable`].
pub async fn persist<T>(seconds: u32, mut attempt: impl AsyncFnMut() -> Result<T, Error>) -> Result<T, Error> {
    let deadline = Instant::now() + Duration::from_secs(seconds.into());
    loop {
        match attempt().await {
            Err(Error::Unreachable(_)) if Instant::now() < deadline => sleep(RETRY).await,
            outcome => return outcome,
        }
    }
}

impl Reached {
    pub fn client(&self) -> NodeClient<Channel> {
        NodeClient::new(self.channel.clone())
    }

    pub fn node(&self) -> Option<NodeId> {
        self.identity.map(|identity| identity.node)
    }

    /// Its state, with the reason if it has one.
    pub fn state(&self) -> String {
        let api::Description { state, error, .. } = &self.description;
        if error.is_empty() { format!("the node is {state}") } else { format!("the node is {state}: {error}") }
    }
}
