//! Heartbeats and watches, as their callers see them.

use std::thread::sleep;

use cairn_api as api;
use cairn_api::watch_event::Event;
use cairn_channel::{ClusterCa, Credentials};
use cairn_model::{Role, Secret, SigningKey};
use tonic::Code;

use super::{CLUSTERS, Cluster};
use crate::cluster::{heartbeat, watch_all};
use crate::support::cluster::{TIMING, assert_code};
use crate::support::netns::eventually;

#[test]
fn an_idle_cluster_writes_nothing() {
    let Cluster { first, .. } = &*CLUSTERS.shared();
    // A starved machine may cost a lease or a node's health, so one quiet spell is enough.
    eventually("many heartbeats and a whole lease pass without a write", || {
        let keys = || first.etcdctl("get --prefix /cairn/")["kvs"].clone();
        let before = keys();
        sleep(TIMING.lease + TIMING.heartbeat);
        before.is_array() && keys() == before
    });
}

#[test]
fn a_node_reports_only_a_whole_status_of_its_own() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let report =
        |credentials: &Credentials, request| lab.run(lab.registry(first, credentials).update_node_status(request));
    let own = worker.credentials();
    report(&own, heartbeat(worker)).unwrap();
    assert_code(report(&own, heartbeat(first)), Code::PermissionDenied, "only its own");
    let from = |address: &str| Some(api::NodeStatus { external_address: address.into(), api_ready: false });
    let in_mesh = first.record().addresses.mesh.to_string();
    for (status, cause) in [(None, "status"), (from(""), "external_address"), (from(&in_mesh), "cannot be")] {
        let request = api::UpdateNodeStatusRequest { status, ..heartbeat(worker) };
        assert_code(report(&own, request), Code::InvalidArgument, cause);
    }

    let (owner, key) = (lab.owner(), SigningKey::random());
    let ca = ClusterCa::certify(&owner.key, &owner.secrets, 0).unwrap();
    let chain = ca.issue_node(&key.public(), Role::Worker, TIMING.certificate);
    let request = api::UpdateNodeStatusRequest { node_id: key.public().node_id().to_string(), ..heartbeat(worker) };
    let unknown = Credentials::for_node(owner.key.public(), owner.cluster(), key, chain.unwrap()).unwrap();
    assert_code(report(&unknown, request), Code::NotFound, "not in the registry");
    assert_eq!(first.stored()[&worker.id()].status().unwrap().address, worker.address);
}

#[test]
fn a_watch_checks_its_request_and_waits_for_an_absent_node() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let watch = |node, request| lab.run(lab.registry(node, &worker.credentials()).watch(request));
    let one =
        |id: &str| api::WatchRequest { kind: api::WatchKind::OneNode.into(), node_id: id.into(), after_revision: 0 };
    assert_code(watch(first, one("not an ID")), Code::InvalidArgument, "node_id");
    assert_code(watch(first, api::WatchRequest::default()), Code::InvalidArgument, "kind");
    assert_code(watch(first, api::WatchRequest { kind: 99, ..watch_all(0) }), Code::Unimplemented, "kind 99");
    assert_code(watch(worker, watch_all(0)), Code::FailedPrecondition, "not a control plane");

    let key = Secret::random().wireguard_key();
    let id = key.peer_id().to_string();
    let mut events = watch(first, one(&id)).unwrap().into_inner();
    let mut next = || lab.run(events.message()).unwrap().unwrap().event.unwrap();
    assert!(matches!(next(), Event::SnapshotEnd(_)));
    lab.cairn("vpn --name unwatched").json();
    let request = api::EnrolPeerRequest { name: "watched".into(), wireguard_key: key.to_string() };
    let record =
        lab.run(lab.registry(first, &lab.owner().credentials()).enrol_peer(request)).unwrap().into_inner().record;
    assert_eq!(next(), Event::Changes(api::Changes { updated: vec![record.unwrap()], removed: Vec::new() }));
    lab.cairn("node remove unwatched").json();
    lab.cairn("node remove watched").json();
    // It may be seen leaving first.
    let tombstone = Event::Changes(api::Changes { updated: Vec::new(), removed: vec![id] });
    assert!(next() == tombstone || next() == tombstone);
}

#[test]
fn a_worker_has_a_limited_number_of_calls_open() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let mut clients = [(); 2].map(|()| lab.registry(first, &worker.credentials()));
    let mut held = Vec::new();
    let refusal = (0..=64).find_map(|n| lab.run(clients[n % 2].watch(watch_all(0))).map(|it| held.push(it)).err());
    assert_code(refusal.map_or(Ok(()), Err), Code::ResourceExhausted, "limit of 64 open calls");
    // Its own agent has the rest.
    assert!(held.len() > 48, "only {} watches were served", held.len());
    lab.cairn("node list").json();
    drop(held);
    eventually("the places are free again", || lab.run(clients[0].watch(watch_all(0))).is_ok());
}
