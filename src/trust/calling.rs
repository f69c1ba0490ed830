//! The calls in which a node gives a control plane its evidence, and gets a secret or a certificate for it.

use std::collections::BTreeSet;
use std::error::Error;
use std::time::Duration;

use cairn_api::registry_client::RegistryClient;
use cairn_api::{self as api, Reason};
use cairn_channel::{self as channel, Credentials, DiskKeyBinding};
use cairn_model::{ClusterId, Endpoint, JoinConfig, PublicKey, ports};
use cairn_os::race::first_success;
use cairn_registry::Timing;
use tokio::sync::watch;
use tokio::time::timeout;
use tonic::{Code, Response, Status};

use crate::attester::Attester;

/// Each try costs a quote, so the next endpoint waits this long for the one before it.
const HEAD_START: Duration = Duration::from_secs(2);
/// A control plane holds a Join for a while, in case an approval comes.
const JOIN_LIMIT: Duration = Duration::from_secs(420);

/// Why a call brought nothing. The later kinds say more.
#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("{0}")]
    Unreachable(String),
    /// A control plane says to ask again.
    #[error("the control plane answers: {0}")]
    Deferred(String),
    /// The evidence was refused, or the answer is of no use. Whoever did that may be no control plane.
    #[error("{0}")]
    Failed(String),
    /// A control plane's answer that asking again will not change.
    #[error("{}", api::explain(.0))]
    Denied(Status),
}

/// Where a node sends its evidence. `to` is not trusted: each call checks that a control plane of its cluster answers.
pub struct Call<'a> {
    pub to: &'a Endpoint,
    pub attester: &'a Attester,
    pub owner: PublicKey,
}

pub type Answer<T> = Result<T, CallError>;

/// Carries the calls.
#[tonic::async_trait]
pub trait Transport: Send + Sync {
    async fn join(&self, call: Call<'_>, cluster: ClusterId, request: api::JoinRequest) -> Answer<api::JoinResponse>;
    async fn rejoin(&self, call: Call<'_>, binding: &DiskKeyBinding) -> Answer<api::DiskKey>;
    async fn renew(&self, call: Call<'_>, own: &Credentials, request: api::RenewRequest) -> Answer<api::Renewal>;
}

/// gRPC over attested TLS.
pub struct Grpc(pub Timing);

#[tonic::async_trait]
impl Transport for Grpc {
    async fn join(&self, call: Call<'_>, cluster: ClusterId, request: api::JoinRequest) -> Answer<api::JoinResponse> {
        let channel = channel::dial_join(call.to, call.attester, call.owner, cluster).await?;
        reply(JOIN_LIMIT, RegistryClient::new(channel).join(request)).await
    }

    async fn rejoin(&self, call: Call<'_>, binding: &DiskKeyBinding) -> Answer<api::DiskKey> {
        let channel = channel::dial_rejoin(call.to, call.attester, call.owner, binding).await?;
        let request = api::RejoinRequest { node_id: binding.identity.node.to_string() };
        reply(self.0.silence * 2, RegistryClient::new(channel).rejoin(request)).await
    }

    async fn renew(&self, call: Call<'_>, own: &Credentials, request: api::RenewRequest) -> Answer<api::Renewal> {
        let channel = channel::dial_renew(call.to, call.attester, own).await?;
        reply(self.0.silence, RegistryClient::new(channel).renew(request)).await
    }
}

async fn reply<T>(limit: Duration, call: impl Future<Output = Result<Response<T>, Status>>) -> Result<T, CallError> {
    match timeout(limit, call).await {
        Ok(outcome) => Ok(outcome?.into_inner()),
        Err(_) => Err(CallError::Unreachable("the control plane does not answer".into())),
    }
}

/// The first success, or else the failure that says most.
pub(crate) async fn first_answer<T>(attempts: Vec<impl Future<Output = Answer<T>>>) -> Answer<T> {
    first_success(attempts, HEAD_START).await.map_err(|failures| {
        let telling = failures.into_iter().max_by_key(CallError::weight);
        telling.unwrap_or_else(|| CallError::Unreachable("no control plane is known".into()))
    })
}

impl CallError {
    pub(crate) fn failed(error: impl Into<anyhow::Error>) -> Self {
        Self::Failed(format!("{:#}", error.into()))
    }

    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Unreachable(_) | Self::Deferred(_))
    }

    pub(crate) fn is_removal(&self) -> bool {
        matches!(self, Self::Denied(status) if Reason::of(status) == Reason::Removed)
    }

    fn weight(&self) -> u8 {
        match self {
            Self::Unreachable(_) => 0,
            Self::Deferred(_) => 1,
            Self::Failed(_) => 2,
            Self::Denied(_) => 3,
        }
    }
}

impl From<Status> for CallError {
    fn from(status: Status) -> Self {
        // A status with a source was made on this side, from a broken connection.
        if status.code() == Code::Unavailable && status.source().is_none() {
            Self::Deferred(api::explain(&status))
        } else if api::is_transient(&status) || status.code() == Code::Internal {
            Self::Unreachable(api::explain(&status))
        } else {
            Self::Denied(status)
        }
    }
}

impl From<channel::Error> for CallError {
    fn from(error: channel::Error) -> Self {
        match error {
            channel::Error::Unreachable(cause) => Self::Unreachable(cause.0),
            other => Self::Failed(other.to_string()),
        }
    }
}

/// Where control planes are said to be, the newest first. Nothing there is trusted before it is checked.
#[derive(Clone)]
pub struct Hints {
    heard: watch::Sender<Vec<Endpoint>>,
    configured: Vec<Endpoint>,
}

impl Hints {
    pub(crate) fn new(join: Option<&JoinConfig>) -> Self {
        Self {
            heard: watch::Sender::default(),
            configured: join.map(|join| join.endpoints.clone()).unwrap_or_default(),
        }
    }

    /// It also makes a locked node ask for its key, and a member attest again.
    pub fn add(&self, endpoints: impl IntoIterator<Item = Endpoint>) {
        self.heard.send_modify(|heard| {
            *heard = distinct(endpoints.into_iter().chain(heard.drain(..)));
            heard.truncate(JoinConfig::MAX_ENDPOINTS);
        });
    }

    /// Every place where a control plane may be.
    pub fn with(&self, known: impl IntoIterator<Item = Endpoint>) -> Vec<Endpoint> {
        let heard = self.heard.borrow().clone();
        distinct(heard.into_iter().chain(known).chain(self.configured.clone()))
    }

    pub fn subscribe(&self) -> watch::Receiver<Vec<Endpoint>> {
        self.heard.subscribe()
    }
}

fn distinct(endpoints: impl Iterator<Item = Endpoint>) -> Vec<Endpoint> {
    let mut seen = BTreeSet::new();
    endpoints.filter(|endpoint| seen.insert(endpoint.or_port(ports::AGENT))).collect()
}
