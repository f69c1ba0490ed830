//! The join bundle: all that a node needs to become a member. A control plane issues it, and the node checks it.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cairn_api::{self as api, field, missing, optional, required};
use cairn_channel::{Chain, Credentials, DiskKeyBinding, Principal};
use cairn_model::{Assurance, ClusterSpec, Digest, Identity, PublicKey, Record, Role, Secret};
use tonic::Status;

use crate::issuer::Issuer;
use crate::keys::Keys;
use crate::spec::{Spec, Versioned};

pub struct JoinBundle {
    /// As it was at admission.
    pub record: Record,
    pub role: Role,
    /// It begins as the bundle's, and follows the cluster from there.
    pub spec: Spec,
    /// The control planes when it was issued.
    pub peers: Vec<Record>,
    /// Only a control plane has it.
    pub issuer: Option<Arc<Issuer>>,
    /// What a restored cluster's first node fills etcd from.
    pub backup: Option<Digest>,
    pub(crate) credentials: Credentials,
    pub(crate) disk_key: Secret,
    pub(crate) binding: DiskKeyBinding,
    pub(crate) kubernetes: api::KubernetesJoin,
    /// As it came, to be saved.
    pub(crate) message: api::Ticket,
}

impl JoinBundle {
    /// Checks that a bundle is whole, and is for this node under this owner.
    pub(crate) fn check(message: api::Ticket, owner: PublicKey, keys: &Keys) -> Result<Self> {
        let parts = message.clone();
        let record: Record = required("record", parts.record)?;
        let role = record.role().context("the join bundle is not for a node")?;
        let spec: ClusterSpec = required("spec", parts.spec)?;
        let cluster = field("cluster_id", &parts.cluster_id)?;
        let chain = Chain::from_der(parts.certificates);
        let credentials = Credentials::for_node(owner, cluster, keys.identity.clone(), chain)?;
        ensure!(
            credentials.principal() == Principal::Node { id: record.id, role }
                && record.wireguard == keys.wireguard.wireguard_key(),
            "the join bundle's record and certificate are not both this node's"
        );
        let disk_key = required("disk_key", parts.disk_key)?;
        let binding = DiskKeyBinding::read(parts.deed.ok_or_else(|| missing("deed"))?, owner)?;
        let identity = Identity { owner: owner.owner_id(), cluster, node: record.id, role };
        ensure!(
            binding.covers(&disk_key) && binding.identity == identity,
            "the cluster has not signed the join bundle's disk key for this node"
        );
        let issuer = match role {
            Role::Worker => None,
            Role::ControlPlane => Some(Issuer::new(owner, &spec, parts.secrets, required("pki", parts.pki)?)?.into()),
        };
        Ok(Self {
            spec: Spec::new(Versioned { version: parts.spec_version, spec: spec.into() }),
            peers: api::NodeRecord::check_all(parts.peers)?,
            kubernetes: parts.kubernetes.ok_or_else(|| missing("kubernetes"))?,
            backup: optional("backup", &parts.backup)?,
            record,
            role,
            credentials,
            disk_key,
            binding,
            issuer,
            message,
        })
    }

    pub fn identity(&self) -> Identity {
        self.binding.identity
    }

    pub fn require_issuer(&self) -> Result<&Arc<Issuer>, Status> {
        self.issuer.as_ref().ok_or_else(|| Status::failed_precondition("this node is not a control plane"))
    }

    /// Whether it came from Init: no other control plane was there.
    pub fn founds_cluster(&self) -> bool {
        self.peers.iter().all(|peer| peer.id == self.record.id)
    }

    /// What the node was admitted with, and so what its seal must uphold.
    pub(crate) fn assurance(&self) -> Assurance {
        self.record.node.as_ref().map_or(Assurance::Confidential, |node| node.assurance)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stored::tests::sample;

    #[test]
    fn a_ticket_names_no_file_outside_its_folder() {
        let (good, owner, _, keys) = sample();
        let with_file = |named: &str, sent: &str| {
            let (mut message, certificate) = (good.clone(), good.kubernetes.as_ref().unwrap().ca_certificate.clone());
            let spec = message.spec.as_mut().unwrap();
            spec.settings = serde_json::json!({ "ca_files": [named] }).to_string();
            spec.files = Some(api::SettingsFiles { contents: [(sent.to_owned(), certificate)].into() });
            message
        };
        let check = |message| JoinBundle::check(message, owner, &keys).map(drop).map_err(|error| format!("{error:#}"));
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
