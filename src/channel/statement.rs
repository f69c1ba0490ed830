//! What a control plane tells anyone about its cluster, and when that is believed.

use std::collections::BTreeSet;
use std::net::IpAddr;

use cairn_api::{self as api, field};
use cairn_attest::{Findings, Policy, Refusal, RefusalCode, refusal, refuse};
use cairn_model::{ClusterId, Digest, Identity, Invalid, NodeId, NodeName, Role, SigningKey};
use prost::Message;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Statement {
    pub policy: Policy,
    /// PEM.
    pub kubernetes_ca: String,
    /// Empty unless the list was asked for.
    pub members: Vec<Member>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub name: NodeName,
    pub id: NodeId,
    pub role: Role,
    pub address: IpAddr,
    pub failed: bool,
}

/// A statement that a control plane signed for its own evidence.
#[derive(Debug)]
pub struct Vouched {
    statement: Statement,
    by: Identity,
}

impl Statement {
    /// The largest policy and 20,000 members with the longest names fit.
    pub const MAX_BYTES: usize = 4 << 20;

    pub fn sign(&self, key: &SigningKey, quoted_value: Digest) -> api::SignedStatement {
        let members = self.members.iter().map(|Member { name, id, role, address, failed }| api::ListedMember {
            name: name.to_string(),
            id: id.to_string(),
            role: role.to_string(),
            address: address.to_string(),
            failed: *failed,
        });
        let (policy, kubernetes_ca) = (self.policy.to_toml(), self.kubernetes_ca.clone());
        let statement = api::Statement { policy, kubernetes_ca, members: members.collect() }.encode_to_vec();
        api::SignedStatement { signature: key.sign(signed_digest(quoted_value, &statement)), statement }
    }

    fn decode(bytes: &[u8]) -> Result<Self, Invalid> {
        let message = api::Statement::decode(bytes).map_err(|error| Invalid(error.to_string()))?;
        let member = |listed: &api::ListedMember| {
            Ok(Member {
                name: field("name", &listed.name)?,
                id: field("id", &listed.id)?,
                role: field("role", &listed.role)?,
                address: field("address", &listed.address)?,
                failed: listed.failed,
            })
        };
        Ok(Self {
            policy: Policy::parse(message.policy.as_bytes()).map_err(|cause| Invalid(format!("policy: {cause}")))?,
            kubernetes_ca: message.kubernetes_ca,
            members: message.members.iter().map(member).collect::<Result<_, Invalid>>()?,
        })
    }
}

impl Vouched {
    /// The identity of a node whose word on its cluster counts.
    pub fn check_speaker(node: &Findings) -> Result<Identity, Refusal> {
        match node.identity {
            Some(identity @ Identity { role: Role::ControlPlane, .. }) => {
                node.image.check_role(Role::ControlPlane).map(|()| identity)
            }
            Some(_) => {
                refuse!(WrongRole, "the node is a worker, and only a control plane vouches for a cluster; name one")
            }
            None => refuse!(
                NoIdentity,
                "the node is pristine or locked, and only a control plane vouches for a cluster; name one"
            ),
        }
    }

    pub fn check(speaker: &Findings, signed: &api::SignedStatement) -> Result<Self, Refusal> {
        let by = Self::check_speaker(speaker)?;
        if !speaker.keys.identity.has_signed(signed_digest(speaker.quoted_value, &signed.statement), &signed.signature)
        {
            refuse!(
                BadSignature,
                "the statement on the cluster is not signed by the attested key, or not for this evidence"
            );
        }
        let statement = Statement::decode(&signed.statement)
            .map_err(|cause| refusal!(Unsupported, "this release cannot read the statement on the cluster: {cause}"))?;
        let ids: BTreeSet<NodeId> = statement.members.iter().map(|member| member.id).collect();
        if ids.len() != statement.members.len() {
            refuse!(ProtocolViolation, "the statement on the cluster lists a node twice");
        }
        if !ids.is_empty() && !ids.contains(&by.node) {
            refuse!(Removed, "this control plane is no longer a member of its cluster; name another");
        }
        Ok(Self { statement, by })
    }

    pub fn statement(&self) -> &Statement {
        &self.statement
    }

    pub fn speaker(&self) -> NodeId {
        self.by.node
    }

    pub fn cluster(&self) -> ClusterId {
        self.by.cluster
    }

    /// Checks that a node's evidence is that of this member.
    pub fn check_member(&self, member: &Member, node: &Findings) -> Result<(), Refusal> {
        let Some(Identity { owner, cluster, node, role }) = node.identity else {
            refuse!(
                NoIdentity,
                "the node that answers has no identity: it is still joining, or is locked after a reboot"
            )
        };
        if (owner, cluster) != (self.by.owner, self.by.cluster) {
            let code = if owner == self.by.owner { RefusalCode::OtherCluster } else { RefusalCode::OtherOwner };
            let ours = format!("{} of {}", self.by.cluster, self.by.owner);
            let cause = format!("the node belongs to cluster {cluster} of owner {owner}, not to {ours}");
            return Err(Refusal::new(code, cause));
        }
        if (node, role) != (member.id, member.role) {
            let listed = format!("{} {}", member.role, member.id);
            refuse!(WrongNode, "the node that answers is {role} {node}, and the list has {listed}");
        }
        // A reboot cleans the registers, and not the state disk.
        if member.failed {
            refuse!(
                FailedEarlier,
                "its evidence passes now, but the cluster refused earlier evidence; see `cairn node list`"
            );
        }
        Ok(())
    }
}

fn signed_digest(quoted_value: Digest, statement: &[u8]) -> Digest {
    Digest::of_parts("cairn statement", &[&quoted_value.0, statement])
}
