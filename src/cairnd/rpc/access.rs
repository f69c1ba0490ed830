//! Who may call each RPC, and whether it is audited. One that is not listed here cannot be called.

use cairn_api::Reason;
use cairn_channel::{Caller, Principal, Via, Who};
use cairn_kube::audit::SERVICE as KUBE_AUDIT;
use cairn_model::{Level, NodeId, OperatorId, Record, Role};
use cairn_registry::attestation;
use tonic::Status;

use crate::{Agent, operators};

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
    /// A pristine node, on the connection that carried its evidence.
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

pub async fn check(agent: &Agent, path: &str, caller: Option<Caller>) -> Result<(), Status> {
    if RULES.contains(&(path, Access::Verifier)) && caller.as_ref().is_some_and(|caller| caller.via == Via::Attested) {
        return Ok(());
    }
    let Some(Caller { who, via, .. }) = caller.filter(|caller| !matches!(caller.who, Who::Stranger)) else {
        return Err(Status::unauthenticated(
            "the caller did not prove the owner key that this node's configuration names, or is of another cluster",
        ));
    };
    let Some(&(_, access)) = RULES.iter().find(|(rpc, _)| *rpc == path) else {
        return Err(Status::unimplemented("this node's image does not have this RPC; upgrade the node"));
    };
    let allowed = match who {
        Who::Candidate(_) => access == Access::Candidate && via == Via::Join,
        Who::Attested(_) => access == Access::Attested && via == Via::Renew,
        // A pristine node lets in its owner's certificates of any cluster, and that connection may outlast the Init.
        Who::Certified { cluster, .. }
            if agent.claimed().is_some_and(|claim| claim.ticket.credentials.cluster() != cluster) =>
        {
            return Err(Status::failed_precondition("this node belongs to another cluster"));
        }
        Who::Certified { principal: Principal::Owner, .. } => {
            matches!(access, Access::Owner | Access::Trusted | Access::Member | Access::Herald)
                || access.level().is_some()
        }
        Who::Certified { principal: Principal::Operator { id }, .. } => check_operator(agent, id, access)?,
        Who::Certified { principal: Principal::Node { role, .. }, .. } if access == Access::Herald => {
            role == Role::ControlPlane
        }
        Who::Certified { principal: Principal::Node { id, role }, .. } if via == Via::Mutual => match access {
            Access::OwnNode => true,
            Access::Member | Access::MemberReads | Access::NodeReads => check_live(agent, id).await?,
            Access::Trusted | Access::ControlPlane | Access::ControlPlaneReads => {
                role == Role::ControlPlane && check_live(agent, id).await?
            }
            _ => false,
        },
        _ => false,
    };
    if allowed { Ok(()) } else { Err(Status::permission_denied(format!("only {} may call this RPC", access.words()))) }
}

/// Kubernetes' audit log holds the commands of `kubectl exec`, and with them perhaps a password.
pub fn check_log(agent: &Agent, caller: &Caller, service: &str) -> Result<(), Status> {
    let Who::Certified { principal: Principal::Operator { id }, .. } = caller.who else { return Ok(()) };
    if service == KUBE_AUDIT && !check_operator(agent, id, Access::Admin)? {
        return Err(Status::permission_denied(format!("only {} may read {KUBE_AUDIT}", Access::Admin.words())));
    }
    Ok(())
}

fn check_operator(agent: &Agent, id: OperatorId, access: Access) -> Result<bool, Status> {
    let operator = operators::valid(agent, id)?;
    let allowed = access.level().is_some_and(|least| operator.level >= least);
    if allowed && !matches!(access, Access::Reads | Access::MemberReads) && !operators::are_current(agent) {
        return Err(Status::unavailable("this node is cut off from the registry, so operators may only read"));
    }
    Ok(allowed)
}

async fn check_live(agent: &Agent, id: NodeId) -> Result<bool, Status> {
    let is_trusted = |record: &Record| record.is_live() && !record.is_isolated();
    let live = match (agent.control_plane.get(), agent.member.get()) {
        (Some(plane), _) => {
            plane.store.live(id).await?.as_deref().map(attestation::check_not_isolated).transpose()?.is_some()
        }
        // A roster may be behind, so the caller is not told that it was removed.
        (None, Some(member)) if member.roster.borrow().get(&id).is_some_and(is_trusted) => true,
        _ => return Err(Status::unavailable("this node does not know the caller")),
    };
    if !live {
        return Err(Reason::Removed.attach(Status::permission_denied(format!("node {id} is no longer in the cluster"))));
    }
    Ok(true)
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
