//! The cluster's secrets and its policy, which only a control plane has.
//!
//! The master secret is a private field of [`Issuer`]. Its public methods give narrow capabilities:
//!
//! ```no_run
//! fn controller(issuer: &cairn_trust::Issuer) {
//!     let _ = issuer.policy();
//! }
//! ```
//!
//! No other crate can reach the secret, a key that it derives for a node, or a join bundle that holds it:
//!
//! ```compile_fail,E0616
//! fn controller(issuer: &cairn_trust::Issuer) {
//!     let _ = &issuer.secrets;
//! }
//! ```
//!
//! ```compile_fail,E0624
//! fn controller(issuer: &cairn_trust::Issuer, node: cairn_model::NodeId) {
//!     let _ = issuer.disk_key(node);
//! }
//! ```
//!
//! ```compile_fail,E0616
//! fn controller(member: &cairn_trust::Member) {
//!     let _ = &member.bundle.message;
//! }
//! ```

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_api::{self as api, missing};
use cairn_attest::Policy;
use cairn_channel::ClusterCa;
use cairn_kube::front_proxy::FrontProxy;
use cairn_kube::pki::{Pki, Subject};
use cairn_kube::{Paths, client, kubelet};
use cairn_model::{
    CloudCredential, ClusterId, ClusterSecrets, ClusterSpec, DataKeyId, DataKeyLength, Digest, Invalid, KeyScope,
    NodeId, PublicKey, Record, Role, Salt, Secret,
};
use cairn_registry::Timing;
use cairn_registry::etcd::Etcd;
use rcgen::SubjectPublicKeyInfo;
use tokio::sync::watch;
use zeroize::Zeroizing;

use crate::spec::{Spec, Versioned};

pub struct Issuer {
    secrets: ClusterSecrets,
    ca: ClusterCa,
    pub(crate) pki: Pki,
    cloud_credential: Option<CloudCredential>,
    /// The one place where a node holds the policy that it judges by.
    policy: watch::Sender<Enforced>,
}

struct Enforced {
    policy: Arc<Policy>,
    /// Every heartbeat's reply has it.
    digest: Digest,
}

/// What a node's certificates are issued for.
pub(crate) struct Grant<'a> {
    pub record: &'a Record,
    pub identity_key: PublicKey,
    pub kubelet_key: &'a SubjectPublicKeyInfo,
    pub control_planes: Vec<api::NodeRecord>,
    pub lifetime: Duration,
}

impl Issuer {
    pub(crate) fn new(
        owner: PublicKey,
        spec: &ClusterSpec,
        message: Option<api::ClusterSecrets>,
        pki: Pki,
    ) -> Result<Self, Invalid> {
        let message = message.ok_or_else(|| missing("secrets"))?;
        let named = |name: &'static str| move |cause: Invalid| Invalid(format!("{name}: {cause}"));
        let master = Zeroizing::new(message.master_secret);
        let secrets = ClusterSecrets {
            master: Secret::try_from(master.as_slice()).map_err(named("master_secret"))?,
            salt: Salt::try_from(message.measurement_salt.as_slice()).map_err(named("measurement_salt"))?,
        };
        let ca = ClusterCa::new(owner, &secrets, message.ca_certificate)
            .map_err(|error| Invalid(format!("ca_certificate: {error:#}")))?;
        let policy = Policy::parse(message.policy.as_bytes()).map_err(named("policy"))?;
        policy.check_usable()?;
        let file = Zeroizing::new(message.cloud_credential);
        let cloud = spec.cloud.as_ref().filter(|cloud| cloud.credential.is_some());
        let cloud_credential =
            cloud.map(|cloud| CloudCredential::parse(cloud.provider, file.as_bytes())).transpose()?;
        Ok(Self { secrets, ca, pki, cloud_credential, policy: watch::Sender::new(Enforced::new(policy.into())) })
    }

    pub fn cluster_id(&self) -> ClusterId {
        self.secrets.cluster_id()
    }

    /// How often the cluster has been restored.
    pub fn generation(&self) -> u32 {
        self.ca.generation()
    }

    /// Where the revocation counter and the specification's version begin, so that a restore comes after all before it.
    pub(crate) fn first_count(&self) -> u64 {
        u64::from(self.generation()) << u32::BITS
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.policy.borrow().policy.clone()
    }

    pub fn policy_digest(&self) -> Digest {
        self.policy.borrow().digest
    }

    /// It is quick for the one that is enforced.
    pub(crate) fn digest_of(&self, policy: &Arc<Policy>) -> Digest {
        let enforced = self.policy.borrow();
        if Arc::ptr_eq(&enforced.policy, policy) { enforced.digest } else { Enforced::new(policy.clone()).digest }
    }

    pub(crate) fn enforce(&self, policy: Arc<Policy>) {
        self.policy.send_replace(Enforced::new(policy));
    }

    pub(crate) async fn until_enforced(&self, policy: &Arc<Policy>) {
        // It fails only without a sender, and `self` holds one.
        let _ = self.policy.subscribe().wait_for(|enforced| enforced.policy == *policy).await;
    }

    pub fn cloud_credential(&self) -> Option<&CloudCredential> {
        self.cloud_credential.as_ref()
    }

    /// Puts Kubernetes' certificate authorities where kubeadm finds them.
    pub fn write_pki(&self, paths: &Paths) -> Result<()> {
        self.pki.write(paths)
    }

    pub fn etcd(&self, timing: Timing) -> Result<Etcd> {
        let own = self.pki.etcd.issue(&Subject::agent("cairn"))?;
        Ok(Etcd::new(self.pki.etcd.certificate(), &own.certificate, &own.key, timing.etcd))
    }

    pub async fn kubernetes_client(&self) -> Result<kube::Client> {
        client::local(&self.pki).await
    }

    pub fn front_proxy(&self, paths: &Paths, spec: Spec) -> Result<FrontProxy> {
        FrontProxy::new(&self.pki, paths, Box::new(move || spec.get()))
    }

    /// Gives the KMS provider the key of an epoch, and no other.
    pub fn kms_keys(self: Arc<Self>) -> impl Fn(u32) -> Secret + Clone + Send + Sync + 'static {
        move |epoch| self.secrets.kms_key(epoch)
    }

    pub(crate) fn spec_key(&self) -> Secret {
        self.secrets.spec_key()
    }

    pub(crate) fn disk_key(&self, node: NodeId) -> Secret {
        self.secrets.disk_key(node)
    }

    pub(crate) fn data_key(
        &self,
        scope: KeyScope,
        id: &DataKeyId,
        length: DataKeyLength,
    ) -> Result<Zeroizing<Vec<u8>>, Invalid> {
        self.secrets.data_key(scope, id, length)
    }

    /// The record alone decides what the join bundle holds.
    pub(crate) fn issue(&self, spec: &Versioned, grant: Grant) -> Result<api::Ticket> {
        let record = grant.record;
        let api::Renewal { certificates, peers, kubernetes, deed } = self.renewal(grant)?;
        let is_trusted = record.is_control_plane();
        let spec = spec.message(if is_trusted { Role::ControlPlane } else { Role::Worker });
        Ok(api::Ticket {
            record: Some(record.into()),
            cluster_id: self.cluster_id().to_string(),
            spec: spec.spec,
            spec_version: spec.version,
            disk_key: Some((&self.disk_key(record.id)).into()),
            secrets: is_trusted.then(|| {
                api::ClusterSecrets::new(&self.secrets, self.ca.certificate().to_vec(), &self.policy())
                    .with_credential(self.cloud_credential())
            }),
            pki: is_trusted.then(|| (&self.pki).into()),
            backup: String::new(),
            certificates,
            peers,
            kubernetes,
            deed,
        })
    }

    /// The part of a join bundle that holds no secret, and that ages.
    pub(crate) fn renewal(&self, grant: Grant) -> Result<api::Renewal> {
        let Grant { record, identity_key, kubelet_key, control_planes, lifetime } = grant;
        let node = record.node.as_ref().context("only a node gets certificates")?;
        Ok(api::Renewal {
            certificates: self.ca.issue_node(&identity_key, node.role, lifetime)?.to_der(),
            peers: control_planes,
            kubernetes: Some(kubelet::join_arguments(&self.pki, record, kubelet_key, lifetime)?),
            deed: Some(self.ca.deed(&self.disk_key(record.id), record.id, node.role, node.machine)),
        })
    }
}

impl Enforced {
    fn new(policy: Arc<Policy>) -> Self {
        Self { digest: Digest::of(policy.to_toml()), policy }
    }
}
