//! Who may call what, and who holds which secret.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_api as api;
use cairn_channel::CONTROL_PLANE_NAME;
use prost::Message;
use tonic::Code::{self, InvalidArgument as Invalid, NotFound, Ok as Served, PermissionDenied as Denied};
use tonic::transport::Channel;
use tonic::{Request, Status};

use super::{CLUSTERS, Cluster};
use crate::cluster::heartbeat;
use crate::manual::page::Page;
use crate::support::cluster::{Candidate, Lab, Running, assert_code};

/// The answers to an empty request from a worker, a removed node, a control plane, a candidate and the owner.
/// `Invalid` means that the call got past the gate.
const ANSWERS: &[(&str, [Code; 5])] = &[
    ("/cairn.v1.Node/Init", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Node/Activate", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Node/Backup", [Denied, Denied, Denied, Denied, Served]),
    ("/cairn.v1.Node/Restore", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Node/Recover", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Node/Announce", [Denied, Denied, Invalid, Denied, Invalid]),
    ("/cairn.v1.Node/Describe", [Denied, Denied, Denied, Denied, Served]),
    ("/cairn.v1.Node/Reboot", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Node/Reset", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Node/LoadImage", [Denied, Denied, Denied, Denied, Code::Aborted]),
    ("/cairn.v1.Node/UnloadImage", [Denied, Denied, Denied, Denied, Served]),
    ("/cairn.v1.Node/RefreshPeers", [Denied, Denied, Served, Denied, Served]),
    ("/cairn.v1.Diagnosis/ReadLogs", [Denied, Denied, Denied, Denied, Served]),
    ("/cairn.v1.Diagnosis/GetReport", [Denied, Denied, Denied, Denied, Served]),
    ("/cairn.v1.Audit/ExportAudit", [Denied, Denied, Denied, Denied, Served]),
    ("/cairn.v1.Operators/AddOperator", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Operators/RevokeOperator", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Operators/RevokeOwnerKubeconfigs", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Operators/ListOperators", [Denied, Denied, Denied, Denied, Served]),
    ("/cairn.v1.Operators/WatchOperators", [Served, Denied, Served, Denied, Served]),
    ("/cairn.v1.Operators/IssueKubeconfig", [Denied, Denied, Denied, Denied, Invalid]),
    (STATEMENT, [Denied; 5]),
    ("/cairn.v1.Registry/Join", [Denied, Denied, Denied, Invalid, Denied]),
    ("/cairn.v1.Registry/Rejoin", [Denied, Denied, Denied, Invalid, Denied]),
    ("/cairn.v1.Registry/Renew", [Denied; 5]),
    ("/cairn.v1.Registry/Watch", [Invalid, Denied, Invalid, Denied, Invalid]),
    ("/cairn.v1.Registry/UpdateNodeStatus", [Invalid, Invalid, Invalid, Denied, Denied]),
    ("/cairn.v1.Registry/ListHeartbeats", [Denied, Denied, Served, Denied, Denied]),
    ("/cairn.v1.Registry/GetCluster", [Denied, Denied, Denied, Denied, Served]),
    ("/cairn.v1.Registry/ApproveNodes", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Registry/RemoveNode", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Registry/ApplyPolicy", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Specification/ApplySpec", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Specification/GetSpecProgress", [Denied, Denied, Denied, Denied, Served]),
    ("/cairn.v1.Specification/ListSpecHolders", [Denied, Denied, Served, Denied, Denied]),
    ("/cairn.v1.Registry/PardonNodes", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Registry/SyncNodes", [Denied, Denied, Denied, Denied, Served]),
    ("/cairn.v1.Registry/EnrolPeer", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Upgrade/GetSlots", [Denied, Denied, Denied, Denied, Code::FailedPrecondition]),
    ("/cairn.v1.Upgrade/WriteSlot", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Upgrade/BootSlot", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Upgrade/RetireSlot", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Upgrade/GetRollout", [Denied, Denied, Denied, Denied, Served]),
    ("/cairn.v1.Upgrade/HoldNode", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Upgrade/ReleaseNode", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Upgrade/SettleKubernetes", [Denied, Denied, Denied, Denied, Served]),
    ("/cairn.v1.Keys/GetDataKey", [Invalid, Denied, Invalid, Denied, Invalid]),
    ("/cairn.v1.Keys/GetKmsState", [Denied, Denied, Denied, Denied, Served]),
    ("/cairn.v1.Keys/RotateKmsKey", [Denied, Denied, Denied, Denied, Invalid]),
    ("/cairn.v1.Keys/ProbeKmsKey", [Denied, Denied, Served, Denied, Denied]),
    ("/cairn.v1.Volumes/GetRoom", [Denied, Denied, Served, Denied, Denied]),
    ("/cairn.v1.Volumes/ListVolumes", [Denied, Denied, Served, Denied, Served]),
    ("/cairn.v1.Volumes/MakeVolume", [Denied, Denied, Invalid, Denied, Denied]),
    ("/cairn.v1.Volumes/DeleteVolume", [Denied, Denied, Invalid, Denied, Denied]),
    ("/cairn.v1.NetworkPolicy/WatchRules", [Served, Denied, Served, Denied, Denied]),
    ("/grpc.health.v1.Health/Check", [Served, Denied, Served, Denied, Served]),
    ("/grpc.health.v1.Health/Watch", [Served, Denied, Served, Denied, Served]),
    ("/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", [Invalid, Denied, Invalid, Denied, Invalid]),
    ("/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", [Invalid, Denied, Invalid, Denied, Invalid]),
    (UNDECLARED, [Code::Unimplemented; 5]),
];
/// Served to anyone on the attested channel, and to nobody elsewhere.
const STATEMENT: &str = "/cairn.v1.Public/GetStatement";
const UNDECLARED: &str = "/cairn.v1.Node/Undeclared";

#[test]
fn every_rpc_serves_only_its_callers() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let rows = ANSWERS.iter().map(|(path, _)| path.to_string());
    let own_rows: BTreeSet<_> = rows.filter(|path| path.starts_with("/cairn.") && path != UNDECLARED).collect();
    assert_eq!(own_rows, declared_rpcs(), "every RPC needs a row");

    let (removed, candidate) = (lab.worker("removed"), Candidate::new(lab, lab.tpm()));
    lab.cairn("node remove removed").json();
    // First, since a stranger's connection is soon closed.
    let stranger = lab.attest(first, None).0;
    for (path, _) in ANSWERS {
        let (code, cause) =
            if *path == STATEMENT { (Invalid, "32 bytes") } else { (Code::Unauthenticated, "owner key") };
        assert_code(call(lab, &stranger, path), code, cause);
    }
    let callers = [
        ("a worker", lab.dial(first, &worker.credentials())),
        ("a removed node", lab.dial(first, &removed.credentials())),
        ("a control plane", lab.dial(first, &first.credentials())),
        ("a candidate", candidate.dial(lab, first)),
        ("the owner", lab.dial(first, &lab.owner().credentials())),
    ];
    for (path, answers) in ANSWERS {
        for ((caller, channel), answer) in callers.iter().zip(answers) {
            let outcome = call(lab, channel, path);
            assert_eq!(
                outcome.as_ref().map_or_else(Status::code, |()| Served),
                *answer,
                "{path} by {caller}: {outcome:?}"
            );
        }
    }
    let newer = call(lab, &lab.dial(first, &worker.credentials()), "/cairn.v1.Registry/OfALaterRelease");
    assert_code(newer, tonic::Code::Unimplemented, "upgrade the node");
    let report = lab.run(lab.registry(first, &removed.credentials()).update_node_status(heartbeat(&removed)));
    assert_code(report, NotFound, "it was removed");
}

/// Sends one empty message, and awaits the first reply.
pub fn call(lab: &Lab, channel: &Channel, path: &str) -> Result<(), Status> {
    lab.run(async {
        let mut client = tonic::client::Grpc::new(channel.clone());
        client.ready().await.unwrap();
        let codec = tonic_prost::ProstCodec::<(), ()>::default();
        let replies = client.server_streaming(Request::new(()), path.parse().unwrap(), codec).await?;
        replies.into_inner().message().await.map(drop)
    })
}

pub fn declared_rpcs() -> BTreeSet<String> {
    // As much of descriptor.proto as it takes.
    #[derive(Message)]
    struct Files {
        #[prost(message, repeated, tag = 1)]
        files: Vec<File>,
    }
    #[derive(Message)]
    struct File {
        #[prost(string, tag = 2)]
        package: String,
        #[prost(message, repeated, tag = 6)]
        services: Vec<Service>,
    }
    #[derive(Message)]
    struct Service {
        #[prost(string, tag = 1)]
        name: String,
        #[prost(message, repeated, tag = 2)]
        methods: Vec<Method>,
    }
    #[derive(Message)]
    struct Method {
        #[prost(string, tag = 1)]
        name: String,
    }

    let mut paths = BTreeSet::new();
    for File { package, services } in Files::decode(api::DESCRIPTORS).unwrap().files {
        for Service { name, methods } in services {
            paths.extend(methods.iter().map(|method| format!("/{package}.{name}/{}", method.name)));
        }
    }
    paths
}

#[test]
fn grpcurl_lists_and_calls_with_a_certificate_only() {
    let Cluster { lab, first, .. } = &*CLUSTERS.shared();
    let mut as_documented = Command::new("sh");
    as_documented.arg("-ec").arg(Page::read("docs/reference/api.md").offline_script()).current_dir(lab.path(""));
    Running::start(&mut as_documented, "").finish().text();
    let fetched = Path::new(env!("CARGO_MANIFEST_DIR")).join("build/bin/grpcurl");
    assert!(fetched.exists(), "grpcurl is missing; run `make setup`");
    let grpcurl = |certified: bool, verb: &str| {
        let mut command = lab.desk.command(&fetched);
        command.args(["-max-time", "30", "-servername", CONTROL_PLANE_NAME, "-cacert"]).arg(lab.path("root.pem"));
        if certified {
            command.arg("-cert").arg(lab.path("owner.pem")).arg("-key").arg(lab.path("secrets/owner.key"));
        } else {
            // It would dial again for ten seconds.
            command.args(["-connect-timeout", "3"]);
        }
        Running::start(command.arg(format!("{}:9000", first.address)).arg(verb), "").finish()
    };
    let listed = grpcurl(true, "list");
    for service in ["cairn.v1.Node", "cairn.v1.Registry", "grpc.health.v1.Health"] {
        assert!(listed.text().lines().any(|line| line == service), "{listed:#?}");
    }
    assert_eq!(grpcurl(true, "cairn.v1.Registry/GetCluster").json()["leader"], first.id().to_string());
    assert_eq!(grpcurl(true, "grpc.health.v1.Health/Check").json()["status"], "SERVING");
    let refused = grpcurl(false, "list");
    assert!(!refused.succeeded() && refused.stdout.is_empty(), "{refused:#?}");
}

#[test]
fn a_worker_holds_no_secret_of_the_cluster() {
    let cluster = &*CLUSTERS.shared();
    let ticket = cluster.worker.ticket();
    assert!(ticket.secrets.is_none() && ticket.pki.is_none());
    assert_holds_none("the worker's ticket", &ticket.encode_to_vec(), &cluster_secrets(cluster));
    let files = fs::read_dir(cluster.worker.kubernetes().pki("")).unwrap().map(|file| file.unwrap().file_name());
    assert_eq!(files.collect::<BTreeSet<_>>(), ["ca.crt", "kubelet.crt", "kubelet.key"].map(Into::into).into());
}

#[test]
fn no_log_or_console_holds_a_secret() {
    let cluster = &*CLUSTERS.shared();
    let secrets = all_secrets(cluster);
    for node in [&cluster.first, &cluster.worker] {
        let logs = cluster.lab.cairn(&format!("logs {}", node.name));
        assert!(logs.text().contains("measuring the node's identity") && node.log("console").contains("member"));
        assert_holds_none("a log", logs.text().as_bytes(), &secrets);
        assert_holds_none("a disk's header", &fs::read(node.disk()).unwrap(), &secrets);
        assert_holds_none("a console", node.log("console").as_bytes(), &secrets);
    }
}

/// After each test, so that whatever a test has the agents do is covered.
pub fn assert_nothing_logged_a_secret(cluster: &Cluster) {
    let secrets = all_secrets(cluster);
    for node in [&cluster.first, &cluster.worker] {
        assert_holds_none("an agent's log", node.log("agent").as_bytes(), &secrets);
        assert_holds_none("a console", node.log("console").as_bytes(), &secrets);
    }
}

/// The cluster's, and each node's own.
fn all_secrets(cluster: &Cluster) -> Vec<Vec<u8>> {
    let mut secrets = cluster_secrets(cluster);
    for node in [&cluster.first, &cluster.worker] {
        let keys = node.keys();
        secrets.extend(
            ["identity", "wireguard", "volume"].iter().flat_map(|name| spellings(&hex::decode(&keys[*name]).unwrap())),
        );
        secrets.extend(spellings(&node.ticket().disk_key.unwrap().secret));
        secrets.push(key_line(&keys["kubelet"]));
    }
    secrets
}

pub fn cluster_secrets(Cluster { lab, first, .. }: &Cluster) -> Vec<Vec<u8>> {
    let owner = lab.owner();
    let seed = |key: &cairn_model::SigningKey| key.to_pkcs8().last_chunk::<32>().copied().unwrap();
    let raw = [
        *owner.secrets.master.expose(),
        seed(&owner.key),
        seed(&owner.secrets.ca_key_of(0)),
        *owner.secrets.kms_key(0).expose(),
    ];
    let files = ["ca.key", "etcd/ca.key", "front-proxy-ca.key", "sa.key"];
    let keys = files.map(|name| key_line(&fs::read_to_string(first.kubernetes().pki(name)).unwrap()));
    raw.iter().flat_map(|secret| spellings(secret)).chain(keys).chain([b"PRIVATE KEY".into()]).collect()
}

fn spellings(secret: &[u8]) -> [Vec<u8>; 4] {
    [secret.into(), hex::encode(secret).into(), BASE64_STANDARD.encode(secret).into(), format!("{secret:?}").into()]
}

/// The line of a PEM key that has most of its private part.
fn key_line(pem: &str) -> Vec<u8> {
    pem.lines().nth(2).unwrap().into()
}

pub fn assert_holds_none(what: &str, bytes: &[u8], secrets: &[Vec<u8>]) {
    for (index, secret) in secrets.iter().enumerate() {
        assert!(!bytes.windows(secret.len()).any(|window| window == secret), "{what} holds secret number {index}");
    }
}
