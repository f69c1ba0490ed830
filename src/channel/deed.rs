//! The cluster's word that a disk key belongs to one node.

use cairn_api as api;
use cairn_attest::{Refusal, refusal};
use cairn_model::{ClusterId, Digest, Identity, Invalid, MachineId, NodeId, PublicKey, Role, Secret};

use super::ClusterCa;
use super::trust::{Authority, verify_authority};

/// It is public. Until [`DiskKeyBinding::covers`] has passed, only its cluster and generation are known to be true.
#[derive(Clone, Debug, PartialEq)]
pub struct DiskKeyBinding {
    pub identity: Identity,
    pub machine: MachineId,
    authority: Authority,
    message: api::Deed,
}

impl ClusterCa {
    pub fn deed(&self, key: &Secret, node: NodeId, role: Role, machine: MachineId) -> api::Deed {
        api::Deed {
            node_id: node.to_string(),
            role: api::Role::from(role).into(),
            machine: machine.to_string(),
            ca_certificate: self.certificate().to_vec(),
            signature: self.key.sign(statement(key, self.cluster, node, role, machine)),
        }
    }
}

impl DiskKeyBinding {
    /// Fails unless it comes from one of this owner's clusters.
    pub fn read(message: api::Deed, owner: PublicKey) -> Result<Self, Refusal> {
        let authority = verify_authority(&message.ca_certificate, &owner)?;
        let parse = || {
            let (node, role) = (api::field("node_id", &message.node_id)?, message.role().try_into()?);
            let identity = Identity { owner: owner.owner_id(), cluster: authority.cluster, node, role };
            Ok::<_, Invalid>((identity, api::field("machine", &message.machine)?))
        };
        let (identity, machine) = parse().map_err(|cause| refusal!(MalformedEvidence, "{cause}"))?;
        Ok(Self { identity, machine, authority, message })
    }

    /// Whether the cluster signed exactly this key for this identity and machine.
    pub fn covers(&self, key: &Secret) -> bool {
        let Identity { cluster, node, role, .. } = self.identity;
        self.authority.key.has_signed(statement(key, cluster, node, role, self.machine), &self.message.signature)
    }

    pub fn generation(&self) -> u32 {
        self.authority.generation
    }

    pub fn message(&self) -> &api::Deed {
        &self.message
    }
}

fn statement(key: &Secret, cluster: ClusterId, node: NodeId, role: Role, machine: MachineId) -> Digest {
    Digest::of_parts("cairn disk key", &[key.expose(), &cluster.0, &node.0, role.as_str().as_bytes(), &machine.0])
}

#[cfg(test)]
mod tests {
    use cairn_model::{ClusterSecrets, SigningKey};

    use super::*;

    #[test]
    fn a_deed_covers_one_key_node_role_machine_and_cluster() {
        let (owner, key) = (SigningKey::random(), Secret::random());
        let ca = || ClusterCa::certify(&owner, &ClusterSecrets::random(), 0).unwrap();
        let deed = ca().deed(&key, NodeId([1; 16]), Role::Worker, MachineId([2; 32]));
        let covers = |deed: api::Deed, key: &Secret| DiskKeyBinding::read(deed, owner.public()).unwrap().covers(key);

        assert!(covers(deed.clone(), &key));
        assert!(!covers(deed.clone(), &Secret::random()));
        for changed in [
            api::Deed { node_id: NodeId([3; 16]).to_string(), ..deed.clone() },
            api::Deed { role: api::Role::ControlPlane.into(), ..deed.clone() },
            api::Deed { machine: MachineId([3; 32]).to_string(), ..deed.clone() },
            api::Deed { ca_certificate: ca().certificate().to_vec(), ..deed.clone() },
        ] {
            assert!(!covers(changed, &key));
        }
        assert!(DiskKeyBinding::read(deed.clone(), SigningKey::random().public()).is_err());

        // Only a cluster's CA signs one.
        let owners = crate::Credentials::for_owner(&owner, ca().cluster, 0).unwrap();
        let ca_certificate = owners.chain().to_der().remove(0);
        assert!(DiskKeyBinding::read(api::Deed { ca_certificate, ..deed }, owner.public()).is_err());
    }
}
