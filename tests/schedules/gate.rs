//! Who may call what.

use std::collections::BTreeSet;

use cairn_api as api;
use cairn_attest::Purpose;
use cairn_channel::{Principal, Via, Who};
use cairn_kube::audit::SERVICE as KUBE_AUDIT;
use cairn_model::{ClusterId, Level, NodeId, Operator, OperatorId, Role};
use cairn_trust::gate::{self, Allowed, Known};
use prost::Message;
use tonic::Code;

use crate::world::owner::Owner as Keys;
use crate::world::{WORKER, guest, network, simulate};
use Party::{Admin, Attested, Candidate, ControlPlane, Owner, Reader, Stranger, Worker};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Party {
    Stranger,
    Owner,
    Admin,
    Reader,
    Worker,
    ControlPlane,
    /// It has given evidence that shows no identity.
    Candidate,
    /// A member that has given evidence.
    Attested,
}

const CLUSTER: ClusterId = ClusterId([1; 32]);
const NODE: NodeId = NodeId([2; 16]);
const NOW: i64 = 1000;
const ANNOUNCE: &str = "Node/Announce";
const STATEMENT: &str = "Public/GetStatement";

const PEOPLE: &[Party] = &[Owner, Admin, Reader];
/// From the comments in proto/.
const CALLERS: &[(&str, &[Party])] = &[
    ("Audit/ExportAudit", PEOPLE),
    ("Diagnosis/GetReport", PEOPLE),
    ("Diagnosis/ReadLogs", PEOPLE),
    ("Keys/GetDataKey", &[Owner, Worker, ControlPlane]),
    ("Keys/GetKmsState", PEOPLE),
    ("Keys/ProbeKmsKey", &[ControlPlane]),
    ("Keys/RotateKmsKey", &[Owner, Admin]),
    ("NetworkPolicy/WatchRules", &[Worker, ControlPlane]),
    ("Node/Activate", &[Owner]),
    (ANNOUNCE, &[Owner, ControlPlane]),
    ("Node/Backup", &[Owner]),
    ("Node/Describe", PEOPLE),
    ("Node/Init", &[Owner]),
    ("Node/LoadImage", &[Owner]),
    ("Node/Reboot", &[Owner, Admin]),
    ("Node/Recover", &[Owner]),
    ("Node/RefreshPeers", &[Owner, ControlPlane]),
    ("Node/Reset", &[Owner]),
    ("Node/Restore", &[Owner]),
    ("Node/UnloadImage", &[Owner]),
    ("Operators/AddOperator", &[Owner]),
    ("Operators/IssueKubeconfig", PEOPLE),
    ("Operators/ListOperators", PEOPLE),
    ("Operators/RevokeOperator", &[Owner]),
    ("Operators/RevokeOwnerKubeconfigs", &[Owner]),
    ("Operators/WatchOperators", &[Owner, Admin, Reader, Worker, ControlPlane]),
    (STATEMENT, &[Stranger, Owner, Admin, Reader, Worker, ControlPlane]),
    ("Registry/ApplyPolicy", &[Owner]),
    ("Registry/ApproveNodes", &[Owner]),
    ("Registry/EnrolPeer", &[Owner]),
    ("Registry/GetCluster", PEOPLE),
    ("Registry/Join", &[Candidate]),
    ("Registry/ListHeartbeats", &[ControlPlane]),
    ("Registry/PardonNodes", &[Owner, Admin]),
    ("Registry/Rejoin", &[Candidate]),
    ("Registry/RemoveNode", &[Owner, Admin]),
    ("Registry/Renew", &[Attested]),
    ("Registry/SyncNodes", &[Owner, Admin]),
    ("Registry/UpdateNodeStatus", &[Worker, ControlPlane]),
    ("Registry/Watch", &[Owner, Admin, Reader, Worker, ControlPlane]),
    ("Specification/ApplySpec", &[Owner]),
    ("Specification/GetSpecProgress", PEOPLE),
    ("Specification/ListSpecHolders", &[ControlPlane]),
    ("Upgrade/BootSlot", &[Owner]),
    ("Upgrade/GetRollout", PEOPLE),
    ("Upgrade/GetSlots", PEOPLE),
    ("Upgrade/HoldNode", &[Owner]),
    ("Upgrade/ReleaseNode", &[Owner]),
    ("Upgrade/RetireSlot", &[Owner]),
    ("Upgrade/SettleKubernetes", &[Owner]),
    ("Upgrade/WriteSlot", &[Owner]),
    ("Volumes/DeleteVolume", &[ControlPlane]),
    ("Volumes/GetRoom", &[ControlPlane]),
    ("Volumes/ListVolumes", &[Owner, ControlPlane]),
    ("Volumes/MakeVolume", &[ControlPlane]),
];

/// The parts of `descriptor.proto` that name the RPCs.
#[derive(Message)]
struct FileSet {
    #[prost(message, repeated, tag = "1")]
    files: Vec<File>,
}

#[derive(Message)]
struct File {
    #[prost(message, repeated, tag = "6")]
    services: Vec<Service>,
}

#[derive(Message)]
struct Service {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    methods: Vec<Method>,
}

#[derive(Message)]
struct Method {
    #[prost(string, tag = "1")]
    name: String,
}

fn certified(principal: Principal) -> Who {
    Who::Certified { cluster: CLUSTER, principal }
}

/// A member in touch with its registry, whose caller is a valid operator if it is one at all.
fn known(level: Level) -> Known {
    let operator =
        Operator { id: operator_id(), name: "ann".parse().unwrap(), level, expires: NOW + 1, revoked: false };
    Known { cluster: Some(CLUSTER), operator: Some(operator), is_current: true, now: NOW }
}

fn operator_id() -> OperatorId {
    [3; size_of::<OperatorId>()].as_slice().try_into().unwrap()
}

fn decide(rpc: &str, via: Via, who: &Who, known: &Known) -> Result<Allowed, Code> {
    gate::decide(&format!("/cairn.v1.{rpc}"), via, who, known).map_err(|status| status.code())
}

/// Each party, with the channels on which a server can meet it.
fn parties() -> Vec<(Party, Who, &'static [Via])> {
    let (verdict, candidate) = simulate(0, Keys::new(0), async |world| {
        let owner = world.owner.key.public();
        let prover = world.boot_hostile(WORKER, owner);
        let verdict = network::exchange(&guest::policy(), &prover, Purpose::Join).unwrap();
        (verdict.clone(), verdict.pristine(&owner).unwrap())
    });
    let (both, operator) = (&[Via::Attested, Via::Mutual][..], Principal::Operator { id: operator_id() });
    vec![
        (Stranger, Who::Unauthenticated, &[Via::Attested]),
        (Owner, certified(Principal::Owner), both),
        (Admin, certified(operator), both),
        (Reader, certified(operator), both),
        (Worker, certified(Principal::Node { id: NODE, role: Role::Worker }), both),
        (ControlPlane, certified(Principal::Node { id: NODE, role: Role::ControlPlane }), both),
        (Candidate, Who::Candidate(candidate.into()), &[Via::Join]),
        (Attested, Who::Attested(verdict.into()), &[Via::Renew]),
    ]
}

#[test]
fn every_rpc_has_a_rule_and_no_other_can_be_called() {
    let services = FileSet::decode(api::DESCRIPTORS).unwrap().files.into_iter().flat_map(|file| file.services);
    let names =
        |service: Service| service.methods.into_iter().map(move |method| format!("{}/{}", service.name, method.name));
    let declared: BTreeSet<String> = services.flat_map(names).collect();
    assert_eq!(declared, CALLERS.iter().map(|(rpc, _)| rpc.to_string()).collect());

    let by_owner = |rpc: &str| decide(rpc, Via::Mutual, &certified(Principal::Owner), &known(Level::Admin));
    for rpc in &declared {
        assert_ne!(by_owner(rpc), Err(Code::Unimplemented), "{rpc}");
    }
    assert_eq!(by_owner("Node/Shell"), Err(Code::Unimplemented));
}

#[test]
fn each_rpc_admits_its_callers_and_no_others() {
    for (party, who, channels) in parties() {
        let known = known(if party == Reader { Level::Reader } else { Level::Admin });
        let is_node = matches!(party, Worker | ControlPlane);
        for (&(rpc, callers), &via) in CALLERS.iter().flat_map(|row| channels.iter().map(move |via| (row, via))) {
            let fits_channel = match rpc {
                STATEMENT => via == Via::Attested,
                // A locked node has no mutual TLS.
                ANNOUNCE => true,
                _ => !is_node || via == Via::Mutual,
            };
            // A node that was removed is told so by UpdateNodeStatus itself.
            let needs_record = is_node && ![STATEMENT, ANNOUNCE, "Registry/UpdateNodeStatus"].contains(&rpc);
            let expected = match callers.contains(&party) && fits_channel {
                true if needs_record => Ok(Allowed::IfLive(NODE)),
                true => Ok(Allowed::Yes),
                false if party == Stranger => Err(Code::Unauthenticated),
                false => Err(Code::PermissionDenied),
            };
            assert_eq!(decide(rpc, via, &who, &known), expected, "{party:?} calls {rpc} on {via:?}");
        }
    }
}

#[test]
fn evidence_counts_only_on_the_channel_of_its_purpose() {
    for (party, who, _) in parties() {
        let (rpc, via) = match party {
            Candidate => ("Registry/Join", Via::Renew),
            Attested => ("Registry/Renew", Via::Join),
            _ => continue,
        };
        assert_eq!(decide(rpc, via, &who, &known(Level::Admin)), Err(Code::PermissionDenied));
    }
}

#[test]
fn a_certificate_of_another_cluster_counts_only_until_the_node_has_one() {
    let owner = Who::Certified { cluster: ClusterId([9; 32]), principal: Principal::Owner };
    assert_eq!(decide("Node/Init", Via::Attested, &owner, &Known::default()), Ok(Allowed::Yes));
    for (rpc, _) in CALLERS {
        assert_eq!(decide(rpc, Via::Mutual, &owner, &known(Level::Admin)), Err(Code::FailedPrecondition), "{rpc}");
    }
}

#[test]
fn an_operator_that_is_expired_revoked_or_unknown_may_call_nothing() {
    let (who, valid) = (certified(Principal::Operator { id: operator_id() }), known(Level::Admin));
    let revoked = valid.operator.clone().map(|operator| Operator { revoked: true, ..operator });
    for (known, code) in [
        (Known { now: NOW + 1, ..valid.clone() }, Code::PermissionDenied),
        (Known { operator: revoked, ..valid.clone() }, Code::PermissionDenied),
        // The node may be behind, so the caller is to try another.
        (Known { operator: None, ..valid.clone() }, Code::Unavailable),
    ] {
        for (rpc, _) in CALLERS {
            assert_eq!(decide(rpc, Via::Mutual, &who, &known), Err(code), "{rpc}");
        }
    }
}

#[test]
fn on_a_node_that_is_cut_off_an_operator_only_reads() {
    let cut_off = Known { is_current: false, ..known(Level::Admin) };
    let operator = certified(Principal::Operator { id: operator_id() });
    for (rpc, callers) in CALLERS.iter().filter(|(rpc, callers)| *rpc != STATEMENT && callers.contains(&Admin)) {
        // A kubeconfig would outlive a revocation that the node has missed.
        let only_reads = callers.contains(&Reader) && *rpc != "Operators/IssueKubeconfig";
        let expected = if only_reads { Ok(Allowed::Yes) } else { Err(Code::Unavailable) };
        assert_eq!(decide(rpc, Via::Mutual, &operator, &cut_off), expected, "{rpc}");
        assert_eq!(decide(rpc, Via::Mutual, &certified(Principal::Owner), &cut_off), Ok(Allowed::Yes), "{rpc}");
    }
}

#[test]
fn a_reader_gets_every_log_but_the_audit_log_of_kubernetes() {
    let operator = certified(Principal::Operator { id: operator_id() });
    let read = |service, level| gate::check_log(&operator, service, &known(level)).map_err(|status| status.code());
    assert_eq!(read("kubelet", Level::Reader), Ok(()));
    assert_eq!(read(KUBE_AUDIT, Level::Reader), Err(Code::PermissionDenied));
    assert_eq!(read(KUBE_AUDIT, Level::Admin), Ok(()));
}
