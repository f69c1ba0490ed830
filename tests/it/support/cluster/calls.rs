//! Calls that the command line would not make.

use std::fmt::Debug;
use std::fs;

use cairn_api as api;
use cairn_api::node_client::NodeClient;
use cairn_api::registry_client::RegistryClient;
use cairn_attest::AttestationResult;
use cairn_channel::{self as channel, ClusterCa, Credentials, Expect};
use cairn_model::{AgentEvent, ClusterFile, ClusterId, ClusterSecrets, Digest, Identity, Role, SigningKey};
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::{Lab, Node};
use crate::support::netns::PATIENCE;

#[derive(Clone)]
pub struct Owner {
    pub key: SigningKey,
    pub secrets: ClusterSecrets,
}

impl Owner {
    pub fn random() -> Self {
        Self { key: SigningKey::random(), secrets: ClusterSecrets::random() }
    }

    pub fn cluster(&self) -> ClusterId {
        self.secrets.cluster_id()
    }

    pub fn credentials(&self) -> Credentials {
        Credentials::for_owner(&self.key, self.cluster(), 0).unwrap()
    }
}

impl Lab {
    /// Runs a future on the owner's machine.
    #[track_caller]
    pub fn run<T: Send>(&self, work: impl Future<Output = T> + Send) -> T {
        self.desk.block_on(async { timeout(PATIENCE, work).await }).expect("a call did not end")
    }

    pub fn attest(&self, node: &Node, credentials: Option<&Credentials>) -> (Channel, AttestationResult) {
        self.run(channel::dial_attested(&node.endpoint(), &self.policy(), credentials)).unwrap()
    }

    pub fn dial(&self, node: &Node, credentials: &Credentials) -> Channel {
        self.run(channel::dial_member(&node.endpoint(), credentials, Expect::AnyNode)).unwrap()
    }

    pub fn registry(&self, node: &Node, credentials: &Credentials) -> RegistryClient<Channel> {
        RegistryClient::new(self.dial(node, credentials))
    }

    /// What `cairn init` would send, were this its owner.
    pub fn init_request(&self, owner: &Owner, node: &Node) -> api::InitRequest {
        let file = ClusterFile::parse(&fs::read(self.path("cluster.toml")).unwrap()).unwrap();
        let ca = ClusterCa::certify(&owner.key, &owner.secrets, 0).unwrap().certificate().to_vec();
        api::InitRequest {
            spec: Some((&file.into_spec(&node.endpoint().host)).into()),
            secrets: Some(api::ClusterSecrets::new(&owner.secrets, ca, &self.policy())),
            restore: None,
        }
    }

    pub fn init(&self, channel: &Channel, request: api::InitRequest) -> Result<(), Status> {
        self.run(NodeClient::new(channel.clone()).init(request)).map(drop)
    }

    /// PCR 15, computed from the configuration and, with a role, the identity.
    pub fn computed_register(&self, node: &Node, role: Option<Role>) -> Digest {
        let (owner, cluster) = (self.owner().key.public().owner_id(), self.owner().cluster());
        let identity = role.map(|role| AgentEvent::Identity(Identity { owner, cluster, node: node.id(), role }));
        let configuration = AgentEvent::Configuration(fs::read(node.configuration()).unwrap());
        AgentEvent::replay([&configuration].into_iter().chain(&identity))
    }

    pub fn quoted_register(&self, node: &Node) -> Digest {
        self.attest(node, None).1.pcrs[&AgentEvent::PCR]
    }

    #[track_caller]
    pub fn assert_untouched(&self, node: &Node) {
        assert_eq!(self.quoted_register(node), self.computed_register(node, None), "PCR 15 has moved");
        assert_eq!(node.calls(), [""; 0]);
    }
}

#[track_caller]
pub fn assert_code<T: Debug>(outcome: Result<T, Status>, code: Code, cause: &str) {
    let status = outcome.expect_err(cause);
    assert!(status.code() == code && status.message().contains(cause), "not {code:?}, {cause:?}: {status:?}");
}
