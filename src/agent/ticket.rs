//! Tickets: all that a node needs to become a member. A control plane issues them, and the node checks its own.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rcgen::SubjectPublicKeyInfo;
use zeroize::Zeroizing;

use super::saved::Keys;
use crate::channel::api::{self, field, missing, required};
use crate::channel::{Chain, ClusterCa, Credentials, Principal};
use crate::evidence::Policy;
use crate::kube::kubelet;
use crate::kube::pki::Pki;
use crate::model::{ClusterSecrets, ClusterSpec, Identity, Invalid, PublicKey, Record, Role, Salt, Secret};

pub struct Ticket {
    pub record: Record,
    pub role: Role,
    pub credentials: Credentials,
    pub spec: ClusterSpec,
    /// The control planes when it was issued.
    pub peers: Vec<Record>,
    pub kubernetes: api::KubernetesJoin,
    /// Only a control plane has it.
    pub issuer: Option<Arc<Issuer>>,
    /// As it came, to be saved.
    pub message: api::Ticket,
}

/// What makes a node a control plane: the cluster's keys and policy.
pub struct Issuer {
    pub secrets: ClusterSecrets,
    pub policy: Arc<Policy>,
    pub pki: Pki,
    pub spec: ClusterSpec,
    ca: ClusterCa,
}

impl Ticket {
    /// Checks that a ticket is whole, and is for this node under this owner.
    pub fn check(message: api::Ticket, owner: PublicKey, keys: &Keys) -> Result<Self> {
        let parts = message.clone();
        let record: Record = required("record", parts.record)?;
        let role = record.role().context("the ticket is not for a node")?;
        let spec: ClusterSpec = required("spec", parts.spec)?;
        let cluster = field("cluster_id", &parts.cluster_id)?;
        let chain = Chain::from_der(parts.certificates);
        let credentials = Credentials::for_node(owner, cluster, keys.identity.clone(), chain)?;
        ensure!(
            credentials.principal() == Principal::Node { id: record.id, role }
                && record.wireguard == keys.wireguard.wireguard_key(),
            "the ticket's record and certificate are not both this node's"
        );
        let issuer = match role {
            Role::Worker => None,
            Role::ControlPlane => {
                Some(Arc::new(Issuer::new(owner, spec.clone(), parts.secrets, required("pki", parts.pki)?)?))
            }
        };
        let peers = api::NodeRecord::check_all(parts.peers)?;
        let kubernetes = parts.kubernetes.ok_or_else(|| missing("kubernetes"))?;
        Ok(Self { record, role, credentials, spec, peers, kubernetes, issuer, message })
    }

    pub fn identity(&self) -> Identity {
        let (owner, cluster) = (self.credentials.owner().owner_id(), self.credentials.cluster());
        Identity { owner, cluster, node: self.record.id, role: self.role }
    }

    /// Whether it came from Init: no other control plane was there.
    pub fn founds_cluster(&self) -> bool {
        self.peers.iter().all(|peer| peer.id == self.record.id)
    }
}

impl Issuer {
    pub fn new(
        owner: PublicKey,
        spec: ClusterSpec,
        message: Option<api::ClusterSecrets>,
        pki: Pki,
    ) -> Result<Self, Invalid> {
        let message = message.ok_or_else(|| missing("secrets"))?;
        let named = |name: &'static str| move |cause: Invalid| Invalid(format!("{name}: {cause}"));
        let secrets = ClusterSecrets {
            master: Secret::try_from(Zeroizing::new(message.master_secret).as_slice())
                .map_err(named("master_secret"))?,
            salt: Salt::try_from(message.measurement_salt.as_slice()).map_err(named("measurement_salt"))?,
        };
        let ca = ClusterCa::new(owner, &secrets, message.ca_certificate)
            .map_err(|error| Invalid(format!("ca_certificate: {error:#}")))?;
        let policy = Policy::parse(message.policy.as_bytes()).map_err(named("policy"))?;
        policy.check_usable()?;
        Ok(Self { secrets, policy: Arc::new(policy), pki, spec, ca })
    }

    /// The record alone decides what the ticket holds.
    pub fn issue(
        &self,
        record: &Record,
        key: &PublicKey,
        kubelet_key: &SubjectPublicKeyInfo,
        control_planes: Vec<api::NodeRecord>,
    ) -> Result<api::Ticket> {
        let role = record.role().context("only a node gets a ticket")?;
        let trusted = role == Role::ControlPlane;
        Ok(api::Ticket {
            record: Some(record.into()),
            cluster_id: self.secrets.cluster_id().to_string(),
            certificates: self.ca.issue_node(key, role)?.to_der(),
            spec: Some((&self.spec).into()),
            peers: control_planes,
            kubernetes: Some(kubelet::join_arguments(&self.pki, record, kubelet_key)?),
            secrets: trusted
                .then(|| api::ClusterSecrets::new(&self.secrets, self.ca.certificate().to_vec(), &self.policy)),
            pki: trusted.then(|| (&self.pki).into()),
        })
    }
}
