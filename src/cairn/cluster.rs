//! Calls to the cluster, at whichever control plane answers.

use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use cairn_api as api;
use cairn_api::node_client::NodeClient;
use cairn_api::registry_client::RegistryClient;
use cairn_channel::{self as channel, Credentials, Error, Expect, Unreachable};
use cairn_model::text::quoted;
use cairn_model::{Endpoint, Invalid, NodeId, NodeName, Record};
use cairn_os::backoff::Backoff;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::timeout;
use tonic::metadata::MetadataMap;
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use super::context::Context;
use super::output::Output;
use super::workspace::user::User;
use super::workspace::{Contact, NO_CONTROL_PLANE, Workspace};

/// For a call that does not wait on nodes or pods.
pub const CALL_LIMIT: Duration = Duration::from_secs(90);
/// Rounds over all control planes, for the case that they answer and are between two leaders.
const ROUNDS: usize = 3;
const FIRST_PAUSE: Duration = Duration::from_secs(3);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

pub struct Cluster {
    pub workspace: Workspace,
    pub user: User,
    pub control_planes: Vec<Contact>,
}

/// The registry, as one control plane reported it.
pub struct Overview {
    /// By name.
    pub records: Vec<Record>,
    pub report: api::GetClusterResponse,
}

impl Cluster {
    pub fn open(context: &Context) -> Result<Self> {
        let workspace = Workspace::open(context)?;
        let control_planes = workspace.control_planes()?;
        ensure!(!control_planes.is_empty(), Invalid(NO_CONTROL_PLANE.into()));
        Ok(Self { user: workspace.user()?, workspace, control_planes })
    }

    /// Like [`Self::call_within`], for a call that does not wait on nodes or pods.
    pub async fn call<C, T>(
        &self,
        client: impl Fn(Channel) -> C,
        rpc: impl AsyncFn(C) -> Result<Response<T>, Status>,
    ) -> Result<T, Error> {
        self.call_within(CALL_LIMIT, client, rpc).await
    }

    /// Tries the control planes in the order in which they answer. Every RPC is safe to repeat.
    pub async fn call_within<C, T>(
        &self,
        limit: Duration,
        client: impl Fn(Channel) -> C,
        rpc: impl AsyncFn(C) -> Result<Response<T>, Status>,
    ) -> Result<T, Error> {
        let (mut failures, revocations) = (Vec::new(), self.workspace.revocations()?);
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        for round in 0..ROUNDS {
            if round > 0 {
                backoff.wait().await;
            }
            failures.clear();
            let dial = |endpoint| channel::dial_member(endpoint, &self.user.credentials, Expect::ControlPlane);
            let mut dialled: FuturesUnordered<_> = self.control_planes.iter().map(|it| dial(&it.endpoint)).collect();
            let mut answered = false;
            while let Some(channel) = dialled.next().await {
                let called = async {
                    let channel = channel?;
                    answered = true;
                    let late = |_| Unreachable(format!("no reply in {} seconds", limit.as_secs()));
                    let called = async {
                        let response = rpc(client(channel.clone())).await?;
                        self.exchange_revocations(revocations, channel, response.metadata()).await.map(|()| response)
                    };
                    Ok::<_, Error>(timeout(limit, called).await.map_err(late)?)
                };
                match called.await {
                    Ok(Ok(response)) => return Ok(response.into_inner()),
                    Ok(Err(status)) if !api::is_transient(&status) => return Err(error_of(status)),
                    Ok(Err(status)) => failures.push(error_of(status)),
                    Err(error) => failures.push(error),
                }
            }
            if !answered {
                break;
            }
        }
        Err(Unreachable(format!("no control plane can serve this: {}", silences(failures)?)).into())
    }

    /// Keeps the control plane's revocation counter or, if that is behind, gives it this workspace's.
    async fn exchange_revocations(
        &self,
        revocations: u64,
        channel: Channel,
        reply: &MetadataMap,
    ) -> Result<(), Status> {
        // Only the owner gets one.
        let Some(theirs) = reply.get(api::REVOCATIONS).and_then(|it| it.to_str().ok()?.parse().ok()) else {
            return Ok(());
        };
        if theirs < revocations {
            NodeClient::new(channel).recover(api::DiskKey { revocations, ..Default::default() }).await?;
            // One that only lags answers the next attempt. One with old data is now out of service.
            return Err(Status::unavailable("its state is from before a revocation"));
        }
        // The call has been carried out, and a workspace may be read-only.
        if let Err(error) = self.workspace.note_revocations(theirs) {
            Output::new(false).note(format_args!("warning: `cairn recover` will miss a revocation: {error:#}"));
        }
        Ok(())
    }

    /// From a control plane with quorum or, failing that, the last that one without it knew.
    pub async fn overview(&self) -> Result<Overview, Error> {
        self.get(api::GetClusterRequest::default()).await
    }

    /// Like [`Self::overview`], and it can ask which members work at this moment.
    pub async fn get(&self, request: api::GetClusterRequest) -> Result<Overview, Error> {
        let stale = std::cell::RefCell::new(None);
        let current = self.call(registry, async |mut client| {
            let response = client.get_cluster(request).await?;
            if response.get_ref().quorum {
                return Ok(response);
            }
            stale.replace(Some(response.into_inner()));
            Err(Status::unavailable("it has no etcd quorum"))
        });
        let mut report = current.await.or_else(|error| stale.take().ok_or(error))?;
        let records = api::NodeRecord::check_all(std::mem::take(&mut report.nodes));
        let mut records = records.map_err(|cause| anyhow!("this release cannot read the registry: {cause}"))?;
        records.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Overview { records, report })
    }
}

/// A client that takes replies as long as the registry's.
pub fn registry(channel: Channel) -> RegistryClient<Channel> {
    RegistryClient::new(channel).max_decoding_message_size(api::MAX_REPLY_BYTES)
}

/// Lists why no node answered. It fails with any other kind of error, since a wrong certificate says more.
pub fn silences(failures: impl IntoIterator<Item = Error>) -> Result<String, Error> {
    let causes = failures.into_iter().map(|error| match error {
        Error::Unreachable(Unreachable(cause)) => Ok(cause),
        other => Err(other),
    });
    Ok(causes.collect::<Result<Vec<_>, _>>()?.join("; "))
}

/// A member's ID and endpoint: as the workspace remembers them, or else as the registry has them.
pub async fn locate(node: &str, context: &Context) -> Result<(NodeId, Endpoint)> {
    if let Some(contact) = Workspace::open(context)?.contact(node)? {
        return Ok((contact.id, contact.endpoint));
    }
    let overview = Cluster::open(context)?.overview().await?;
    let record = overview.find(node)?;
    Ok((record.id, record.agent().ok_or_else(|| Invalid(format!("{} runs no agent; name a node", record.name)))?))
}

pub async fn dial_named(node: &str, credentials: &Credentials, context: &Context) -> Result<Channel> {
    let (id, endpoint) = locate(node, context).await?;
    Ok(channel::dial_member(&endpoint, credentials, Expect::Node(id)).await?)
}

/// Like [`locate`] for a name or an ID. Anything else is an endpoint, where any node may answer.
pub async fn address_of(node: &str, context: &Context) -> Result<(Option<NodeId>, Endpoint)> {
    match node.parse::<NodeName>() {
        Ok(_) => locate(node, context).await.map(|(id, endpoint)| (Some(id), endpoint)),
        Err(_) => Ok((None, node.parse()?)),
    }
}

impl Overview {
    /// The node with this name or ID.
    pub fn find(&self, node: &str) -> Result<&Record, Invalid> {
        let id = node.parse::<NodeId>().ok();
        // The ID first, since a node may choose a name that looks like another's ID.
        let by_id = self.records.iter().find(|record| Some(record.id) == id);
        let found =
            by_id.or_else(|| self.records.iter().find(|record| record.name.as_str().eq_ignore_ascii_case(node.trim())));
        found.ok_or_else(|| Invalid(format!("the cluster has no node {}; see `cairn node list`", quoted(node))))
    }
}

/// The error, and so the exit status, that a failed call amounts to.
pub fn error_of(status: Status) -> Error {
    let cause = api::explain(&status);
    match status.code() {
        _ if api::is_transient(&status) => Unreachable(cause).into(),
        Code::InvalidArgument | Code::NotFound => Invalid(cause).into(),
        _ => anyhow!(cause).into(),
    }
}
