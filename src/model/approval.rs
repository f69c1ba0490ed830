//! The owner's word that one node may take one role.

use serde::{Deserialize, Serialize};

use super::{ClusterId, Digest, NodeId, PublicKey, Role, SigningKey};

/// The node carries it to a control plane. It is of no use to another node, or after a reset, which changes the node ID.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Approval {
    pub role: Role,
    pub signature: Vec<u8>,
}

impl Approval {
    pub fn sign(owner: &SigningKey, cluster: ClusterId, node: NodeId, role: Role) -> Self {
        Self { role, signature: owner.sign(statement(cluster, node, role)) }
    }

    pub fn holds(&self, owner: &PublicKey, cluster: ClusterId, node: NodeId) -> bool {
        owner.has_signed(statement(cluster, node, self.role), &self.signature)
    }
}

fn statement(cluster: ClusterId, node: NodeId, role: Role) -> Digest {
    Digest::of_parts("cairn approval", &[&cluster.0, &node.0, role.as_str().as_bytes()])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_approval_holds_for_one_cluster_node_and_role() {
        let (owner, cluster, node) = (SigningKey::random(), ClusterId([1; 32]), NodeId([2; 16]));
        let approval = Approval::sign(&owner, cluster, node, Role::Worker);
        assert!(approval.holds(&owner.public(), cluster, node));
        assert!(!approval.holds(&owner.public(), ClusterId([3; 32]), node));
        assert!(!approval.holds(&owner.public(), cluster, NodeId([3; 16])));
        assert!(!Approval { role: Role::ControlPlane, ..approval }.holds(&owner.public(), cluster, node));
    }
}
