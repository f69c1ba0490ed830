//! Who may call each RPC, and whether it is audited. One that is not listed here cannot be called.
//!
//! Every function here is pure.

use cairn_channel::{Principal, Via, Who};
use cairn_kube::audit::SERVICE as KUBE_AUDIT;
use cairn_model::{ClusterId, Level, NodeId, Operator, Role};
use tonic::Status;

/// What the node knows when a call comes.
#[derive(Clone, Default)]
pub struct Known {
    /// Absent until the node has a join bundle.
    pub cluster: Option<ClusterId>,
    /// The caller's entry in the list of operators, if it has one.
    pub operator: Option<Operator>,
    /// Whether the node would have heard of a revocation.
    pub is_current: bool,
    /// Unix seconds.
    pub now: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allowed {
    Yes,
    /// Only if this node is in the registry, and not isolated.
    IfLive(NodeId),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Access {
    Owner,
    /// The owner or an admin. The RPC must yield no secret, no control plane, and no access that outlives a revocation.
    Admin,
    /// The owner or any operator.
    Operator,
    /// The owner or any operator, also where a revocation would go unheard. The RPC only reads, and shows no secret.
    Reads,
    /// Like `Reads`, and a live node too.
    MemberReads,
    /// A live node. The RPC only reads.
    NodeReads,
    /// A live control plane. The RPC only reads.
    ControlPlaneReads,
    /// The owner or a live control plane.
    Trusted,
    /// The owner or a live node.
    Member,
    /// A live control plane.
    ControlPlane,
    /// Any node's certificate. The RPC concerns that node alone, and tells it if it is gone.
    OwnNode,
    /// An unprovisioned node, on the connection that carried its evidence.
    Candidate,
    /// A node of this cluster, on the connection that carried its evidence.
    Attested,
    /// The owner or any control plane's certificate, on any channel. The RPC is for when no registry can be asked.
    Herald,
    /// Anyone, on a connection that carried this node's evidence.
    Verifier,
}

pub const APPLY_POLICY: &str = "/cairn.v1.Registry/ApplyPolicy";
pub const READ_LOGS: &str = "/cairn.v1.Diagnosis/ReadLogs";

const RULES: &[(&str, Access)] = &[
    ("/cairn.v1.Node/Init", Access::Owner),
    ("/cairn.v1.Node/Activate", Access::Owner),
    ("/cairn.v1.Node/Backup", Access::Owner),
    ("/cairn.v1.Node/Restore", Access::Owner),
    ("/cairn.v1.Node/Recover", Access::Owner),
    ("/cairn.v1.Node/Announce", Access::Herald),
    ("/cairn.v1.Node/Describe", Access::Reads),
    ("/cairn.v1.Node/Reboot", Access::Admin),
    ("/cairn.v1.Node/Reset", Access::Owner),
    ("/cairn.v1.Node/LoadImage", Access::Owner),
    ("/cairn.v1.Node/UnloadImage", Access::Owner),
    ("/cairn.v1.Node/RefreshPeers", Access::Trusted),
    (READ_LOGS, Access::Reads),
    ("/cairn.v1.Diagnosis/GetReport", Access::Reads),
    ("/cairn.v1.Audit/ExportAudit", Access::Reads),
    ("/cairn.v1.Operators/AddOperator", Access::Owner),
    ("/cairn.v1.Operators/RevokeOperator", Access::Owner),
    ("/cairn.v1.Operators/ListOperators", Access::Reads),
    ("/cairn.v1.Operators/WatchOperators", Access::MemberReads),
    ("/cairn.v1.Operators/IssueKubeconfig", Access::Operator),
    ("/cairn.v1.Operators/RevokeOwnerKubeconfigs", Access::Owner),
    ("/cairn.v1.Public/GetStatement", Access::Verifier),
    ("/cairn.v1.Registry/Join", Access::Candidate),
    ("/cairn.v1.Registry/Rejoin", Access::Candidate),
    ("/cairn.v1.Registry/Renew", Access::Attested),
    ("/cairn.v1.Registry/Watch", Access::MemberReads),
    ("/cairn.v1.Registry/UpdateNodeStatus", Access::OwnNode),
    ("/cairn.v1.Registry/ListHeartbeats", Access::ControlPlaneReads),
    ("/cairn.v1.Registry/GetCluster", Access::Reads),
    ("/cairn.v1.Registry/ApproveNodes", Access::Owner),
    ("/cairn.v1.Registry/RemoveNode", Access::Admin),
    (APPLY_POLICY, Access::Owner),
    ("/cairn.v1.Specification/ApplySpec", Access::Owner),
    ("/cairn.v1.Specification/GetSpecProgress", Access::Reads),
    ("/cairn.v1.Specification/ListSpecHolders", Access::ControlPlaneReads),
    ("/cairn.v1.Registry/PardonNodes", Access::Admin),
    ("/cairn.v1.Registry/SyncNodes", Access::Admin),
    ("/cairn.v1.Registry/EnrolPeer", Access::Owner),
    ("/cairn.v1.Upgrade/GetSlots", Access::Reads),
    ("/cairn.v1.Upgrade/WriteSlot", Access::Owner),
    ("/cairn.v1.Upgrade/BootSlot", Access::Owner),
    ("/cairn.v1.Upgrade/RetireSlot", Access::Owner),
    ("/cairn.v1.Upgrade/GetRollout", Access::Reads),
    ("/cairn.v1.Upgrade/HoldNode", Access::Owner),
    ("/cairn.v1.Upgrade/ReleaseNode", Access::Owner),
    ("/cairn.v1.Upgrade/SettleKubernetes", Access::Owner),
    ("/cairn.v1.Keys/GetDataKey", Access::Member),
    ("/cairn.v1.Keys/GetKmsState", Access::Reads),
    ("/cairn.v1.Keys/RotateKmsKey", Access::Admin),
    ("/cairn.v1.Keys/ProbeKmsKey", Access::ControlPlane),
    ("/cairn.v1.Volumes/GetRoom", Access::ControlPlaneReads),
    ("/cairn.v1.Volumes/ListVolumes", Access::Trusted),
    ("/cairn.v1.Volumes/MakeVolume", Access::ControlPlane),
    ("/cairn.v1.Volumes/DeleteVolume", Access::ControlPlane),
    ("/cairn.v1.NetworkPolicy/WatchRules", Access::NodeReads),
    ("/grpc.health.v1.Health/Check", Access::MemberReads),
    ("/grpc.health.v1.Health/Watch", Access::MemberReads),
    ("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", Access::MemberReads),
    ("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", Access::MemberReads),
];

/// All that does not only read, except for heartbeats and renewals, which an idle cluster has too.
pub fn is_audited(path: &str) -> bool {
    use Access::{Attested, ControlPlaneReads, MemberReads, NodeReads, OwnNode, Reads, Verifier};
    let quiet = [Reads, MemberReads, NodeReads, ControlPlaneReads, Verifier, OwnNode, Attested];
    !RULES.iter().any(|(rpc, access)| *rpc == path && quiet.contains(access))
}

pub fn decide(path: &str, via: Via, who: &Who, known: &Known) -> Result<Allowed, Status> {
    let access = RULES.iter().find(|(rpc, _)| *rpc == path).map(|(_, access)| *access);
    if access == Some(Access::Verifier) && via == Via::Attested {
        return Ok(Allowed::Yes);
    }
    if matches!(who, Who::Unauthenticated) {
        return Err(Status::unauthenticated(
            "the caller did not prove the owner key that this node's configuration names, or is of another cluster",
        ));
    }
    let access =
        access.ok_or_else(|| Status::unimplemented("this node's image does not have this RPC; upgrade the node"))?;
    let is_allowed = match *who {
        Who::Candidate(_) => access == Access::Candidate && via == Via::Join,
        Who::Attested(_) => access == Access::Attested && via == Via::Renew,
        // An unprovisioned node lets in its owner's certificates of any cluster, and a connection may outlast the Init.
        Who::Certified { cluster, .. } if known.cluster.is_some_and(|own| own != cluster) => {
            return Err(Status::failed_precondition("this node belongs to another cluster"));
        }
        Who::Certified { principal: Principal::Owner, .. } => {
            matches!(access, Access::Owner | Access::Trusted | Access::Member | Access::Herald)
                || access.level().is_some()
        }
        Who::Certified { principal: Principal::Operator { .. }, .. } => operator_may(access, known)?,
        Who::Certified { principal: Principal::Node { role, .. }, .. } if access == Access::Herald => {
            role == Role::ControlPlane
        }
        Who::Certified { principal: Principal::Node { id, role }, .. } if via == Via::Mutual => match access {
            Access::OwnNode => true,
            Access::Member | Access::MemberReads | Access::NodeReads => return Ok(Allowed::IfLive(id)),
            Access::Trusted | Access::ControlPlane | Access::ControlPlaneReads if role == Role::ControlPlane => {
                return Ok(Allowed::IfLive(id));
            }
            _ => false,
        },
        _ => false,
    };
    if !is_allowed {
        return Err(Status::permission_denied(format!("only {} may call this RPC", access.words())));
    }
    Ok(Allowed::Yes)
}

/// Kubernetes' audit log holds the commands of `kubectl exec`, and with them perhaps a password.
pub fn check_log(who: &Who, service: &str, known: &Known) -> Result<(), Status> {
    let is_operator = matches!(who, Who::Certified { principal: Principal::Operator { .. }, .. });
    if is_operator && service == KUBE_AUDIT && !operator_may(Access::Admin, known)? {
        return Err(Status::permission_denied(format!("only {} may read {KUBE_AUDIT}", Access::Admin.words())));
    }
    Ok(())
}

/// The caller, if its credential is valid for all that this node has heard.
pub fn valid_operator(known: &Known) -> Result<&Operator, Status> {
    let unknown = || Status::unavailable("this node has not heard of the operator's credential");
    let operator = known.operator.as_ref().ok_or_else(unknown)?;
    if !operator.is_valid(known.now) {
        let (name, state) = (&operator.name, operator.state(known.now));
        return Err(Status::permission_denied(format!(
            "the credential of {name} is {state}; ask the owner for another"
        )));
    }
    Ok(operator)
}

fn operator_may(access: Access, known: &Known) -> Result<bool, Status> {
    let operator = valid_operator(known)?;
    let is_allowed = access.level().is_some_and(|least| operator.level >= least);
    if is_allowed && !matches!(access, Access::Reads | Access::MemberReads) && !known.is_current {
        return Err(Status::unavailable("this node is cut off from the registry, so operators may only read"));
    }
    Ok(is_allowed)
}

impl Access {
    /// The least that an operator must be, if operators may call at all.
    fn level(self) -> Option<Level> {
        match self {
            Self::Admin => Some(Level::Admin),
            Self::Operator | Self::Reads | Self::MemberReads => Some(Level::Reader),
            _ => None,
        }
    }

    fn words(self) -> &'static str {
        match self {
            Self::Owner => "the owner",
            Self::Admin => "the owner or an admin",
            Self::Operator | Self::Reads => "the owner or an operator",
            Self::MemberReads => "the owner, an operator or a member",
            Self::Trusted | Self::Herald => "the owner or a control plane",
            Self::Member => "the owner or a member",
            Self::ControlPlane | Self::ControlPlaneReads => "a control plane",
            Self::OwnNode | Self::NodeReads => "a node",
            Self::Candidate => "a pristine node that has given evidence",
            Self::Attested => "a member that has given evidence",
            Self::Verifier => "a caller on the attested channel",
        }
    }
}
