//! Who gets in, in which role, and what the owner sees of the rest.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cairn_api as api;
use cairn_api::node_client::NodeClient;
use cairn_channel::{self as channel, Server};
use cairn_model::{Approval, NodeId, Role, Secret, SigningKey, ports};
use cairn_trust::Attester;
use serde_json::{Value, json};
use tonic::Code;
use tonic::body::Body;

use super::{CLUSTERS, Cluster};
use crate::cluster::await_peers;
use crate::support::cluster::{Candidate, Lab, Node, assert_code};
use crate::support::netns::eventually;
use crate::support::tpm::{Image, Swtpm};

#[test]
fn only_the_owner_and_the_policy_make_a_control_plane() {
    let Cluster { lab, first, worker_image, .. } = &*CLUSTERS.shared();
    let (owner, before) = (lab.owner(), first.stored().len());
    let sign = |key: &SigningKey, id, role| Approval::sign(key, owner.cluster(), id, role);
    let asking =
        |approval: &Approval| api::JoinRequest { approval: Some(approval.into()), ..Candidate::request("eager") };

    let candidate = Candidate::new(lab, lab.tpm());
    let join = |request| candidate.join(lab, first, request);
    for forged in [
        sign(&SigningKey::random(), candidate.id, Role::ControlPlane),
        sign(&owner.key, NodeId([1; 16]), Role::ControlPlane),
        Approval { role: Role::ControlPlane, ..sign(&owner.key, candidate.id, Role::Worker) },
    ] {
        assert_code(join(asking(&forged)), Code::PermissionDenied, "not the owner's for this node");
    }
    assert_code(join(Candidate::request("eager")), Code::PermissionDenied, "nobody invited");

    let good = asking(&sign(&owner.key, candidate.id, Role::Worker));
    let older = api::JoinRequest { kubernetes_version: "v1.33.0".into(), ..good.clone() };
    assert_code(join(older), Code::FailedPrecondition, "the cluster runs v1.37");
    for (request, cause) in [
        (api::JoinRequest { name: String::new(), ..good.clone() }, "name"),
        (api::JoinRequest { underlay: String::new(), ..good.clone() }, "underlay"),
        (api::JoinRequest { underlay: "10.0.0.1/8".into(), ..good.clone() }, "10.0.0."),
        (api::JoinRequest { components: String::new(), ..good.clone() }, "components"),
        (api::JoinRequest { kubelet_key: Vec::new(), ..good }, "kubelet_key"),
    ] {
        assert_code(join(request), Code::InvalidArgument, cause);
    }

    let unfit = Candidate::new(lab, Swtpm::booted(&lab.ek_ca, worker_image));
    let approved = asking(&sign(&owner.key, unfit.id, Role::ControlPlane));
    assert_code(unfit.join(lab, first, approved), Code::PermissionDenied, "be a control plane");
    assert_eq!(first.stored().len(), before);
}

#[test]
fn a_worker_that_poses_as_a_control_plane_gets_no_evidence() {
    let Cluster { lab, worker, .. } = &*CLUSTERS.shared();
    // A server with the worker's certificate, which would take any evidence.
    let (host, tpm, heard) = (lab.network.host("192.0.2.252/24"), lab.tpm(), Arc::new(AtomicUsize::new(0)));
    let attester = Attester::new(tpm.open(), SigningKey::random(), Secret::random().wireguard_key());
    let server = Server::new(attester, lab.owner().key.public()).unwrap();
    server.set_credentials(worker.credentials());
    let (refused, called) = (heard.clone(), heard.clone());
    let policy = Arc::new(lab.policy());
    server.set_admission(
        Arc::new(move || policy.clone()),
        Arc::new(move |_, _| _ = refused.fetch_add(1, Ordering::Relaxed)),
    );
    let service = tower::service_fn(move |_: http::Request<Body>| {
        called.fetch_add(1, Ordering::Relaxed);
        async { Ok::<_, Infallible>(http::Response::new(Body::empty())) }
    });
    host.spawn(async move { server.serve(channel::listen(([0; 4], ports::AGENT).into()).unwrap(), service).await });

    let misled = lab.machine("misled", lab.tpm(), "--join 192.0.2.252").started();
    misled.await_console("the server is not a control plane");
    assert_eq!(heard.load(Ordering::Relaxed), 0);
    lab.assert_untouched(&misled);
}

#[test]
fn ours_enter_at_once_and_others_wait_for_approval() {
    let Cluster { lab, first, worker, vendor, .. } = &*CLUSTERS.shared();
    let bought = ["a", "b", "c", "d"].map(|name| lab.applicant(name, Swtpm::booted(vendor, &lab.image), first));
    let ours = lab.applicant("ours", lab.tpm(), first);
    ours.await_console("member");
    assert_eq!(lab.listed("nodes", "ours")["role"], "worker");
    for node in &bought {
        assert_eq!(await_attempt(lab, node)["state"], "waiting");
        lab.assert_untouched(node);
    }
    assert_eq!(lab.cairn("status").json()["waiting"], 4);

    let [a, b, c, d] = &bought;
    lab.cairn("node approve c nobody").assert_failed(2, "no machine \"nobody\"");
    let approved = lab.cairn(&format!("node approve a {}", b.id())).json();
    assert_eq!(approved, json!({ "approved": [{ "name": "a", "id": a.id() }, { "name": "b", "id": b.id() }] }));
    a.await_console("member");
    b.await_console("member");
    lab.assert_untouched(c);
    assert_eq!(lab.cairn("node approve --all").json()["approved"].as_array().unwrap().len(), 2);
    c.await_console("member");
    d.await_console("member");
    assert_eq!(lab.cairn("node approve a").json(), json!({ "approved": [] }));
    assert_eq!(lab.listed("attempts", "a"), Value::Null);
    await_peers(first, &[first, worker, &ours, a, b, c, d]);

    for node in bought.iter().chain([&ours]) {
        lab.cairn(&format!("node remove {}", node.id())).json();
    }
}

#[test]
fn a_machine_that_may_be_anyones_is_added_only_by_its_key() {
    let Cluster { lab, vendor, .. } = &*CLUSTERS.shared();
    let bought = lab.machine("bought", Swtpm::booted(vendor, &lab.image), "").started();
    let add = |more: &str| lab.cairn(&format!("node add {} {more}", bought.address));
    add("").assert_failed(3, "nothing proves that this machine is yours");
    add(&format!("--machine {}", "0".repeat(64))).assert_failed(3, "this machine is");
    lab.assert_untouched(&bought);
    add(&format!("--machine {}", lab.attest(&bought, None).1.machine)).json();
    lab.cairn("node remove bought").json();
}

#[test]
fn a_connection_that_saw_a_pristine_node_ends_with_its_join() {
    let Cluster { lab, .. } = &*CLUSTERS.shared();
    let node = lab.pristine("seen");
    let mut client = NodeClient::new(lab.attest(&node, Some(&lab.owner().credentials())).0);
    assert_eq!(lab.run(client.describe(api::DescribeRequest {})).unwrap().get_ref().state, "pristine");
    lab.cairn(&format!("node add {}", node.address)).json();
    assert!(api::is_transient(&lab.run(client.describe(api::DescribeRequest {})).unwrap_err()));
    lab.cairn("node remove seen --skip-drain").json();
}

#[test]
fn refusals_are_listed_with_their_reasons() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let namesake = lab.applicant("worker", lab.tpm(), first);
    let altered = lab.applicant("altered", Swtpm::booted(&lab.ek_ca, &Image::new("altered")), first);
    for (node, reason, name) in
        [(&namesake, "the name worker is taken", json!("worker")), (&altered, "PCR", Value::Null)]
    {
        let attempt = await_attempt(lab, node);
        assert_eq!((&attempt["state"], &attempt["name"]), (&json!("refused"), &name));
        assert!(attempt["reason"].as_str().unwrap().contains(reason), "{attempt}");
        assert!(lab.start_plain("node list").finish().text().contains(reason));
        node.await_console(reason);
        assert_eq!(node.calls(), [""; 0]);
    }
    lab.cairn(&format!("node approve {}", namesake.id())).assert_failed(1, "was refused");
    lab.cairn(&format!("node add {}", namesake.address)).assert_failed(1, "the name worker is taken");
    assert_eq!(lab.listed("nodes", "worker")["id"], json!(worker.id()));
}

fn await_attempt(lab: &Lab, node: &Node) -> Value {
    let mut found = None;
    eventually(&format!("{} is listed", node.name), || {
        let list = lab.cairn("node list").json();
        found = list["attempts"].as_array().unwrap().iter().find(|row| row["address"] == json!(node.address)).cloned();
        found.is_some()
    });
    found.unwrap()
}
