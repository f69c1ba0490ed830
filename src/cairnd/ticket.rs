//! Tickets: all that a node needs to become a member. A control plane issues them, and the node checks its own.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cairn_api::{self as api, field, missing, optional, required};
use cairn_attest::Policy;
use cairn_channel::{Chain, ClusterCa, Credentials, Deed, Principal};
use cairn_kube::kubelet;
use cairn_kube::pki::{Pki, Subject};
use cairn_model::{
    CloudCredential, ClusterSecrets, ClusterSpec, Digest, Identity, Invalid, PublicKey, Record, Role, Salt, Secret,
};
use cairn_registry::Timing;
use cairn_registry::etcd::Etcd;
use rcgen::SubjectPublicKeyInfo;
use tokio::sync::watch;
use zeroize::Zeroizing;

use super::saved::Keys;
use super::spec::Versioned;

pub struct Ticket {
    pub record: Record,
    pub role: Role,
    pub credentials: Credentials,
    pub disk_key: Secret,
    pub deed: Deed,
    /// As it was at admission. Only its fixed fields are sure to hold.
    pub spec: ClusterSpec,
    /// The control planes when it was issued.
    pub peers: Vec<Record>,
    pub kubernetes: api::KubernetesJoin,
    /// Only a control plane has it.
    pub issuer: Option<Arc<Issuer>>,
    /// What a restored cluster's first node fills etcd from.
    pub backup: Option<Digest>,
    /// As it came, to be saved.
    pub message: api::Ticket,
}

/// What makes a node a control plane: the cluster's keys and policy.
pub struct Issuer {
    pub secrets: ClusterSecrets,
    /// The ticket's. [`Self::policy`] is the one to judge by.
    pub given_policy: Arc<Policy>,
    enforced: watch::Sender<(Arc<Policy>, Digest)>,
    pub pki: Pki,
    /// The ticket's.
    pub spec: ClusterSpec,
    pub cloud_credential: Option<CloudCredential>,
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
        let disk_key = required("disk_key", parts.disk_key)?;
        let deed = Deed::read(parts.deed.ok_or_else(|| missing("deed"))?, owner)?;
        ensure!(
            deed.covers(&disk_key)
                && deed.identity == Identity { owner: owner.owner_id(), cluster, node: record.id, role },
            "the cluster has not signed the ticket's disk key for this node"
        );
        let issuer = match role {
            Role::Worker => None,
            Role::ControlPlane => {
                Some(Arc::new(Issuer::new(owner, spec.clone(), parts.secrets, required("pki", parts.pki)?)?))
            }
        };
        let peers = api::NodeRecord::check_all(parts.peers)?;
        let kubernetes = parts.kubernetes.ok_or_else(|| missing("kubernetes"))?;
        let backup = optional("backup", &parts.backup)?;
        Ok(Self { record, role, credentials, disk_key, deed, spec, peers, kubernetes, issuer, backup, message })
    }

    pub fn renewed(&self, renewal: api::Renewal, keys: &Keys) -> Result<Self> {
        let api::Renewal { certificates, peers, kubernetes, deed } = renewal;
        let message = api::Ticket { certificates, peers, kubernetes, deed, ..self.message.clone() };
        Self::check(message, self.credentials.owner(), keys)
    }

    pub fn identity(&self) -> Identity {
        self.deed.identity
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
        let given_policy = Arc::new(policy);
        let enforced = watch::Sender::new(with_digest(given_policy.clone()));
        let file = Zeroizing::new(message.cloud_credential);
        let cloud = spec.cloud.as_ref().filter(|cloud| cloud.credential.is_some());
        let cloud_credential =
            cloud.map(|cloud| CloudCredential::parse(cloud.provider, file.as_bytes())).transpose()?;
        Ok(Self { secrets, given_policy, enforced, pki, spec, cloud_credential, ca })
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.enforced.borrow().0.clone()
    }

    /// What a member needs to know of the policy.
    pub fn terms(&self) -> api::UpdateNodeStatusResponse {
        let (policy, digest) = self.enforced.borrow().clone();
        let attestation_interval = policy.reattestation.interval.as_secs().try_into().unwrap_or(u32::MAX);
        api::UpdateNodeStatusResponse { policy_digest: digest.to_string(), attestation_interval, ..Default::default() }
    }

    pub fn policy_digest(&self) -> Digest {
        self.enforced.borrow().1
    }

    pub fn enforce(&self, policy: Arc<Policy>) {
        self.enforced.send_replace(with_digest(policy));
    }

    pub async fn until_enforced(&self, policy: &Arc<Policy>) {
        // It fails only without a sender, and `self` holds one.
        let _ = self.enforced.subscribe().wait_for(|(enforced, _)| enforced == policy).await;
    }

    pub fn generation(&self) -> u32 {
        self.ca.generation()
    }

    pub fn etcd(&self, timing: Timing) -> Result<Etcd> {
        let own = self.pki.etcd.issue(&Subject::agent("cairn"))?;
        Ok(Etcd::new(self.pki.etcd.certificate(), &own.certificate, &own.key, timing.etcd))
    }

    /// The record alone decides what the ticket holds.
    pub fn issue(
        &self,
        spec: &Versioned,
        record: &Record,
        key: &PublicKey,
        kubelet_key: &SubjectPublicKeyInfo,
        control_planes: Vec<api::NodeRecord>,
        lifetime: Duration,
    ) -> Result<api::Ticket> {
        let api::Renewal { certificates, peers, kubernetes, deed } =
            self.renewal(record, key, kubelet_key, control_planes, lifetime)?;
        let trusted = record.is_control_plane();
        let spec = spec.message(if trusted { Role::ControlPlane } else { Role::Worker });
        Ok(api::Ticket {
            record: Some(record.into()),
            cluster_id: self.secrets.cluster_id().to_string(),
            spec: spec.spec,
            spec_version: spec.version,
            disk_key: Some((&self.secrets.disk_key(record.id)).into()),
            secrets: trusted.then(|| {
                api::ClusterSecrets::new(&self.secrets, self.ca.certificate().to_vec(), &self.policy())
                    .with_credential(self.cloud_credential.as_ref())
            }),
            pki: trusted.then(|| (&self.pki).into()),
            backup: String::new(),
            certificates,
            peers,
            kubernetes,
            deed,
        })
    }

    /// The part of a ticket that holds no secret, and that ages.
    pub fn renewal(
        &self,
        record: &Record,
        key: &PublicKey,
        kubelet_key: &SubjectPublicKeyInfo,
        control_planes: Vec<api::NodeRecord>,
        lifetime: Duration,
    ) -> Result<api::Renewal> {
        let node = record.node.as_ref().context("only a node gets a ticket")?;
        Ok(api::Renewal {
            certificates: self.ca.issue_node(key, node.role, lifetime)?.to_der(),
            peers: control_planes,
            kubernetes: Some(kubelet::join_arguments(&self.pki, record, kubelet_key, lifetime)?),
            deed: Some(self.ca.deed(&self.secrets.disk_key(record.id), record.id, node.role, node.machine)),
        })
    }
}

fn with_digest(policy: Arc<Policy>) -> (Arc<Policy>, Digest) {
    let digest = digest_of(&policy);
    (policy, digest)
}

pub fn digest_of(policy: &Policy) -> Digest {
    Digest::of(policy.to_toml())
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::path::Path;

    use cairn_host::state_disk::header::{self, Found};
    use cairn_model::NodeConfig;

    use super::super::folder::Folder;
    use super::super::header::Header;
    use super::*;

    /// A control plane's ticket, with its owner and its keys.
    fn sample() -> (api::Ticket, PublicKey, Keys) {
        let (sample, mut disk) = (Path::new("../../tests/samples/node-v1"), tempfile::NamedTempFile::new().unwrap());
        let mut start = flate2::read::GzDecoder::new(File::open(sample.join("disk-start.gz")).unwrap());
        std::io::copy(&mut start, &mut disk).unwrap();
        let Found::Header(bytes) = header::read(disk.path()).unwrap() else { panic!("no header") };
        let owner = NodeConfig::parse(&fs::read(sample.join("node.toml")).unwrap()).unwrap().owner_key;
        let message = Folder::plain(sample.join("state")).ticket().unwrap().unwrap();
        let header = Header::parse(&bytes, owner, message.deed.as_ref().unwrap().machine.parse().unwrap()).unwrap();
        let keys = header.open(&required("disk_key", message.disk_key.clone()).unwrap()).unwrap();
        (message, owner, keys)
    }

    #[test]
    fn a_ticket_names_no_file_outside_its_folder() {
        let (good, owner, keys) = sample();
        let with_file = |named: &str, sent: &str| {
            let (mut message, certificate) = (good.clone(), good.kubernetes.as_ref().unwrap().ca_certificate.clone());
            let spec = message.spec.as_mut().unwrap();
            spec.settings = serde_json::json!({ "ca_files": [named] }).to_string();
            spec.files = Some(api::SettingsFiles { contents: [(sent.to_owned(), certificate)].into() });
            message
        };
        let check = |message| Ticket::check(message, owner, &keys).map(drop).map_err(|error| format!("{error:#}"));
        check(with_file("ca.pem", "ca.pem")).unwrap();

        for path in ["../ca.pem", "a/../../ca.pem", "/etc/ca.pem"] {
            let mut renamed = good.clone();
            renamed.record.as_mut().unwrap().name = path.into();
            for (message, cause) in [
                (with_file(path, path), "within the workspace"),
                (with_file("ca.pem", path), "does not name"),
                (renamed, "not a node name"),
            ] {
                let refusal = check(message).unwrap_err();
                assert!(refusal.contains(cause), "{path}: {refusal}");
            }
        }
    }
}
