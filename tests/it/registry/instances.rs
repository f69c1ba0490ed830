//! Records of a cloud's instances: one each, and none once the instance is deleted.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Result, anyhow};
use cairn_kube::nodes;
use cairn_kube::pki::{Pki, Subject};
use cairn_model::{Phase, Ranges, Record, Role};
use cairn_registry::admission::{Application, Decision};
use cairn_registry::etcd::Etcd;
use cairn_registry::vanished::Vanished;
use cairn_registry::{Store, Timing};
use k8s_openapi::api::core::v1::{Node, PersistentVolume};
use kube::api::Patch;
use kube::{Api, Client};
use serde_json::{from_value, json};
use tonic::Code;

use super::kubernetes::create_node;
use super::lab::*;
use super::leader::elect;

const LONG: Duration = Duration::from_secs(3600);

pub fn instance(number: u32) -> Application {
    claiming(number, &format!("aws:///eu-west-1a/i-{number}"))
}

fn claiming(number: u32, provider_id: &str) -> Application {
    let mut application = worker(number);
    application.node.provider_id = Some(provider_id.parse().unwrap());
    application
}

/// A member that is not heard.
fn silent(number: u32) -> Record {
    Record { phase: Phase::Member, ..instance(number).record(Ranges::default().addresses(number).unwrap()) }
}

async fn leaving(store: &Store) -> Vec<String> {
    let all = records(store).await.into_values();
    all.filter(|record| record.phase == Phase::Leaving).map(|record| record.name.to_string()).collect()
}

/// With the etcd of the API server behind `client`.
pub async fn check(client: &Client, pki: &Pki) {
    let (own, timing) =
        (pki.etcd.issue(&Subject::agent("cairn")).unwrap(), Timing { lease: LONG, ..Timing::default() });
    let etcd = Etcd::new(pki.etcd.certificate(), &own.certificate, &own.key, timing.etcd);
    let store = Store::new(etcd, Ipv4Addr::LOCALHOST, timing).await.unwrap();
    let checks = async {
        a_provider_id_is_one_nodes_for_life(&store).await;
        only_a_silent_member_without_a_node_leaves(&store, client).await;
    };
    tokio::select! { _ = store.run(|_| {}) => {}, () = checks => {} }
}

async fn a_provider_id_is_one_nodes_for_life(store: &Store) {
    let first = admit(store, &instance(10)).await;
    for taken in ["aws:///eu-west-1a/i-10", "aws:///eu-west-1b/i-10"] {
        let Decision::Refused(status) = apply(store, &claiming(11, taken), &Ranges::default()).await else {
            panic!("two nodes have {taken}");
        };
        assert_status(&status, Code::AlreadyExists, "node-10 has the provider ID");
    }
    assert_eq!(admit(store, &claiming(10, "aws:///eu-west-1a/i-12")).await, first);
}

async fn only_a_silent_member_without_a_node_leaves(store: &Store, client: &Client) {
    let (deleted, finalized, stopped, running, restored, elsewhere, returning) = (20, 21, 22, 23, 24, 25, 26);
    let api = Api::<Node>::all(client.clone());
    for number in [deleted, finalized, stopped, returning] {
        put(store, silent(number)).await;
        create_node(client, &format!("node-{number}")).await;
    }
    put(store, Record { healthy: true, ..silent(running) }).await;
    put(store, Record { phase: Phase::Restored, ..silent(restored) }).await;
    put(store, Record { phase: Phase::Member, ..record(elsewhere) }).await;
    let with_volume = 27;
    put(store, silent(with_volume)).await;
    create_local_volume(client, &format!("node-{with_volume}")).await;
    let finalizer = Patch::Merge(json!({ "metadata": { "finalizers": ["example.org/stay"] } }));
    api.patch(&format!("node-{finalized}"), &Default::default(), &finalizer).await.unwrap();
    for number in [deleted, finalized, returning] {
        api.delete(&format!("node-{number}"), &Default::default()).await.unwrap();
    }

    let (vanished, term) = (Vanished::default(), elect(store, 0).await);
    let all: Vec<_> = store.view().records.values().cloned().collect();
    let sweep = |grace| vanished.sweep(store, &term, grace, nodes::present_or_with_volumes(client, &all));
    sweep(Duration::ZERO).await.unwrap();
    sweep(LONG).await.unwrap();
    vanished.sweep(store, &term, Duration::ZERO, async { Err(anyhow!("Kubernetes is down")) }).await.unwrap_err();
    sweep(Duration::ZERO).await.unwrap();
    assert_eq!(leaving(store).await, [""; 0]);

    let heard_meanwhile = async {
        put(store, Record { healthy: true, ..silent(returning) }).await;
        nodes::present_or_with_volumes(client, &all).await
    };
    vanished.sweep(store, &term, Duration::ZERO, heard_meanwhile).await.unwrap();
    assert_eq!(leaving(store).await, [deleted, finalized].map(|number| format!("node-{number}")));
}

/// As an administrator makes one by hand.
async fn create_local_volume(client: &Client, node: &str) {
    let on_node = json!({ "key": "kubernetes.io/hostname", "operator": "In", "values": [node] });
    let spec = json!({
        "accessModes": ["ReadWriteOnce"],
        "capacity": { "storage": "1Gi" },
        "local": { "path": "/var/lib/data" },
        "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [on_node] }] } },
    });
    let volume = from_value(json!({ "metadata": { "name": "by-hand" }, "spec": spec })).unwrap();
    Api::<PersistentVolume>::all(client.clone()).create(&Default::default(), &volume).await.unwrap();
}

#[test]
fn a_deleted_control_plane_leaves_unless_etcd_needs_it() {
    let lab = Lab::new(3);
    lab.run(async {
        let store = &lab.store(0).await;
        for number in 0..3 {
            let mut plane = Record { healthy: number == 0, ..silent(number) };
            plane.node.as_mut().unwrap().role = Role::ControlPlane;
            put(store, plane).await;
        }
        // Both have lost their Nodes and their heartbeats, but the etcd of the second still votes.
        lab.kill(2);
        until("the removal of node-1 is refused", || async {
            let outcome = lead(&lab, store, "node-2").await;
            assert_eq!(leaving(store).await, [""; 0]);
            outcome.is_err_and(|error| error.to_string().contains("lose quorum without node-1"))
        })
        .await;
        until("a sweep has ended", || async { lead(&lab, store, "node-1").await.is_ok() }).await;
        assert_eq!(leaving(store).await, ["node-2"]);
    });
}

/// Two sweeps in a term of their own, while only the Node `present` exists.
async fn lead(lab: &Lab, store: &Store, present: &'static str) -> Result<()> {
    let (vanished, term) = (Vanished::default(), elect(store, 0).await);
    let sweep = || vanished.sweep(store, &term, Duration::ZERO, async { Ok(HashSet::from([present.to_owned()])) });
    let sweeps = async {
        sweep().await?;
        sweep().await
    };
    let outcome = tokio::select! {
        () = store.hold(&term) => Err(anyhow!("deposed")),
        outcome = sweeps => outcome,
    };
    lab.client(0).await.delete("/cairn/v1/leader", None).await?;
    outcome
}
