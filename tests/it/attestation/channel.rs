//! The three protocols, between our own client and server.

use cairn_channel::{
    Chain, ClusterCa, Credentials, Expect, Principal, Via, Who, dial_attested, dial_join, dial_member, dial_renew,
};
use cairn_model::{ClusterId, Role, Secret, SigningKey};
use cairn_trust::Attester;
use tokio::io::{AsyncReadExt, copy};
use tokio::net::{TcpListener, TcpStream};

use super::certificates::{mint, naming};
use super::fixture::{DAY, Node, World, assert_refused, assert_unreachable, call, eventually};
use crate::support::tpm::{Image, Swtpm};

#[tokio::test]
async fn a_pristine_node_attests_to_anyone_and_knows_only_its_owner() {
    let world = World::new();
    let node = world.node();
    let serving = world.serve(&node);

    let (channel, verdict) = dial_attested(&serving.endpoint, &world.policy, Some(&world.as_owner())).await.unwrap();
    assert_eq!(verdict.keys.identity, node.key.public());
    assert_eq!(verdict.pristine(&world.owner.public()).unwrap().config().owner_key, world.owner.public());
    let caller = serving.caller(&channel).await;
    assert_eq!(caller.via, Via::Attested);
    assert!(
        matches!(caller.who, Who::Certified { principal: Principal::Owner, cluster } if cluster == world.cluster())
    );

    let other_owner = Credentials::for_owner(&SigningKey::random(), world.cluster(), 0).unwrap();
    let control_plane = world.credentials(&SigningKey::random(), Role::ControlPlane);
    for credentials in [None, Some(&other_owner), Some(&control_plane)] {
        let (channel, _) = dial_attested(&serving.endpoint, &world.policy, credentials).await.unwrap();
        assert!(matches!(serving.caller(&channel).await.who, Who::Unauthenticated));
    }
    assert_unreachable(dial_member(&serving.endpoint, &world.as_owner(), Expect::AnyNode).await);
}

#[tokio::test]
async fn from_the_extend_on_only_its_own_clusters_certificates_count() {
    let world = World::new();
    let node = world.node();
    let serving = world.serve(&node);
    let elsewhere = Credentials::for_owner(&world.owner, ClusterId([9; 32]), 0).unwrap();
    let is_known = async |credentials: &Credentials| {
        let (channel, _) = dial_attested(&serving.endpoint, &world.policy, Some(credentials)).await.unwrap();
        matches!(serving.caller(&channel).await.who, Who::Certified { .. })
    };
    assert!(is_known(&elsewhere).await);
    node.hardware.measure_identity(world.identity(&node.key, Role::Worker)).unwrap();
    assert!(!is_known(&elsewhere).await && is_known(&world.as_owner()).await);
    serving.server.set_credentials(world.credentials(&node.key, Role::Worker));
    assert!(!is_known(&elsewhere).await && is_known(&world.as_owner()).await);
}

#[tokio::test]
async fn refused_evidence_gives_no_channel() {
    let world = World::new();
    let node = Node::on(Swtpm::booted(&world.ek_ca, &Image::new("other")), &world.configuration());
    let serving = world.serve(&node);
    assert_refused(dial_attested(&serving.endpoint, &world.policy, Some(&world.as_owner())).await, "the UKI differs");
}

#[tokio::test]
async fn only_a_pristine_node_of_our_owner_gets_through_join() {
    let world = World::new();
    let (control_plane, node) = (world.node(), world.node());
    let serving = world.serve_member(&control_plane, Role::ControlPlane);
    let join =
        async |node: &Node| dial_join(&serving.endpoint, &node.attester, world.owner.public(), world.cluster()).await;

    let caller = serving.caller(&join(&node).await.unwrap()).await;
    assert_eq!(caller.via, Via::Join);
    assert!(matches!(caller.who, Who::Candidate(pristine) if pristine.verdict().keys.identity == node.key.public()));

    node.hardware.measure_identity(world.identity(&node.key, Role::Worker)).unwrap();
    assert_refused(join(&node).await, "the node is not pristine");

    let node = node.reboot(&world.image.boot(), &World::new().configuration());
    assert_refused(join(&node).await, "names another owner key");
    assert_eq!(serving.refusals.lock().unwrap().len(), 2);
}

#[tokio::test]
async fn only_a_node_of_this_cluster_gets_through_renew() {
    let world = World::new();
    let (control_plane, node) = (world.node(), world.node());
    let serving = world.serve_member(&control_plane, Role::ControlPlane);
    let credentials = world.credentials(&node.key, Role::Worker);
    let renew = async |node: &Node| dial_renew(&serving.endpoint, &node.attester, &credentials).await;

    assert_refused(renew(&node).await, "has not measured an identity in this cluster");
    node.hardware.measure_identity(world.identity(&node.key, Role::Worker)).unwrap();
    let channel = renew(&node).await.unwrap();
    assert!(matches!(serving.caller(&channel).await.who, Who::Attested(_)));
    serving.server.close_attesters();
    eventually(async || call(&channel, "/").await.is_err()).await;
    let node = node.reboot(&world.image.boot(), &world.configuration());
    node.hardware.measure_identity(world.sibling().identity(&node.key, Role::Worker)).unwrap();
    assert_refused(renew(&node).await, "has not measured an identity in this cluster");
}

#[tokio::test]
async fn a_node_whose_clock_has_jumped_past_every_expiry_joins_and_renews() {
    let world = World::new();
    let (control_plane, node) = (world.node(), world.node());
    let serving = world.serve_member(&control_plane, Role::ControlPlane);
    // The test cannot move the clock, so it moves the dates.
    let expired = |key: &SigningKey, role: Role| {
        let mut params = naming(world.cluster(), &format!("{role}/{}", key.public().node_id()));
        params.not_after = rcgen::date_time_ymd(2001, 1, 1);
        Credentials::for_node(world.owner.public(), world.cluster(), key.clone(), mint(&world, key, &params)).unwrap()
    };
    serving.server.set_credentials(expired(&control_plane.key, Role::ControlPlane));
    assert_refused(dial_member(&serving.endpoint, &world.as_owner(), Expect::ControlPlane).await, "has expired");

    let joined = dial_join(&serving.endpoint, &node.attester, world.owner.public(), world.cluster()).await.unwrap();
    assert!(matches!(serving.caller(&joined).await.who, Who::Candidate(_)));
    node.hardware.measure_identity(world.identity(&node.key, Role::Worker)).unwrap();
    let renewing = dial_renew(&serving.endpoint, &node.attester, &expired(&node.key, Role::Worker)).await.unwrap();
    assert!(matches!(serving.caller(&renewing).await.who, Who::Attested(_)));
}

#[tokio::test]
async fn a_balancer_that_hangs_up_within_any_message_is_worth_a_retry() {
    let world = World::new();
    let (node, owner) = (world.node(), world.as_owner());
    let serving = world.serve(&node);
    // Of the node's bytes: two cuts in its part of the TLS handshake, and two in the exchange of evidence.
    for passed in [100, 400, 1500, 2500] {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = listener.local_addr().unwrap().into();
        let balancer = async {
            let mut outer = listener.accept().await.unwrap().0;
            let mut inner = TcpStream::connect(serving.endpoint.to_string()).await.unwrap();
            let ((mut from_client, mut to_client), (from_node, mut to_node)) = (outer.split(), inner.split());
            let mut start = from_node.take(passed);
            tokio::select! {
                _ = copy(&mut from_client, &mut to_node) => {}
                _ = copy(&mut start, &mut to_client) => {}
            }
        };
        let (dialled, ()) = tokio::join!(dial_attested(&endpoint, &world.policy, Some(&owner)), balancer);
        assert_unreachable(dialled);
    }
    dial_attested(&serving.endpoint, &world.policy, Some(&owner)).await.unwrap();
}

#[tokio::test]
async fn a_node_refuses_generations_below_its_own() {
    let world = World::new();
    let (control_plane, node) = (world.node(), world.node());
    let serving = world.serve_member(&control_plane, Role::ControlPlane);
    let restored = ClusterCa::certify(&world.owner, &world.secrets, 1).unwrap();
    let hold =
        |key: &SigningKey, chain| Credentials::for_node(world.owner.public(), world.cluster(), key.clone(), chain);
    let issue = |key: &SigningKey, role| hold(key, restored.issue_node(&key.public(), role, DAY).unwrap()).unwrap();
    let (old, new) = (world.credentials(&node.key, Role::Worker), issue(&node.key, Role::Worker));

    assert_refused(dial_member(&serving.endpoint, &new, Expect::ControlPlane).await, "from before a restore");
    assert_refused(dial_renew(&serving.endpoint, &node.attester, &new).await, "from before a restore");
    serving.server.set_credentials(issue(&control_plane.key, Role::ControlPlane));
    dial_member(&serving.endpoint, &new, Expect::ControlPlane).await.unwrap();
    assert_refused(dial_member(&serving.endpoint, &old, Expect::ControlPlane).await, "does not accept our certificate");
    let spliced = Chain::from_der(vec![old.chain().to_der().remove(0), restored.certificate().to_vec()]);
    assert_refused(hold(&node.key, spliced), "does not lead to the owner key");
}

#[tokio::test]
async fn one_tpm_holds_few_join_connections_under_any_number_of_keys() {
    let world = World::new();
    let (control_plane, node, other) = (world.node(), world.node(), world.node());
    let serving = world.serve_member(&control_plane, Role::ControlPlane);
    let join = async |node: &Node| {
        let attester = Attester::new(node.hardware.clone(), SigningKey::random(), Secret::random().wireguard_key());
        dial_join(&serving.endpoint, &attester, world.owner.public(), world.cluster()).await
    };
    let mut held = Vec::new();
    for _ in 0..8 {
        held.push(join(&node).await.unwrap());
    }
    assert_unreachable(join(&node).await);
    join(&other).await.unwrap();
    held.pop();
    eventually(async || join(&node).await.is_ok()).await;
}

#[tokio::test]
async fn a_worker_cannot_pose_as_a_control_plane_or_as_another_node() {
    let world = World::new();
    let (worker, node) = (world.node(), world.node());
    let serving = world.serve_member(&worker, Role::Worker);
    let (endpoint, owner) = (&serving.endpoint, world.as_owner());

    let joined = dial_join(endpoint, &node.attester, world.owner.public(), world.cluster()).await;
    assert_refused(joined, "not a control plane: its certificate names worker");
    assert_refused(dial_member(endpoint, &owner, Expect::ControlPlane).await, "not a control plane");
    assert_refused(dial_member(endpoint, &owner, Expect::Node(node.key.public().node_id())).await, "is not node");
    dial_member(endpoint, &owner, Expect::Node(worker.key.public().node_id())).await.unwrap();
}

#[tokio::test]
async fn a_control_plane_of_another_cluster_or_owner_is_refused() {
    let world = World::new();
    let (control_plane, node) = (world.node(), world.node());
    let serving = world.serve_member(&control_plane, Role::ControlPlane);
    for (other, cause) in [(world.sibling(), "belongs to another cluster"), (World::new(), "lead to the owner key")] {
        assert_refused(
            dial_join(&serving.endpoint, &node.attester, other.owner.public(), other.cluster()).await,
            cause,
        );
        assert_refused(dial_member(&serving.endpoint, &other.as_owner(), Expect::AnyNode).await, cause);
    }
}

#[tokio::test]
async fn disconnect_ends_one_nodes_connections_and_they_stay_ended() {
    let world = World::new();
    let (control_plane, key) = (world.node(), SigningKey::random());
    let serving = world.serve_member(&control_plane, Role::ControlPlane);
    let dial = async |key| {
        dial_member(&serving.endpoint, &world.credentials(key, Role::Worker), Expect::ControlPlane).await.unwrap()
    };
    let (removed, kept) = (dial(&key).await, dial(&control_plane.key).await);
    let (caller, worker) =
        (serving.caller(&removed).await, Principal::Node { id: key.public().node_id(), role: Role::Worker });
    assert_eq!(caller.via, Via::Mutual);
    assert!(matches!(caller.who, Who::Certified { principal, .. } if principal == worker));

    serving.server.disconnect(key.public().node_id());
    eventually(async || call(&removed, "/").await.is_err()).await;
    for _ in 0..3 {
        call(&removed, "/").await.unwrap_err();
    }
    call(&kept, "/").await.unwrap();
}

#[tokio::test]
async fn a_pause_closes_other_attested_connections_and_takes_no_new_ones() {
    let world = World::new();
    let node = world.node();
    let serving = world.serve_member(&node, Role::ControlPlane);
    let dial = async || dial_attested(&serving.endpoint, &world.policy, Some(&world.as_owner())).await;
    let (kept, other) = (dial().await.unwrap().0, dial().await.unwrap().0);
    let mutual = dial_member(&serving.endpoint, &world.as_owner(), Expect::AnyNode).await.unwrap();
    let id = serving.caller(&kept).await.connection;
    let in_flight = tokio::spawn(async move { call(&other, "/hang").await });
    eventually(async || serving.callers.lock().unwrap().len() == 2).await;

    let paused = serving.server.pause_attested(Some(id)).await;
    eventually(async || in_flight.is_finished()).await;
    in_flight.await.unwrap().unwrap_err();
    assert_unreachable(dial().await);
    call(&kept, "/").await.unwrap();
    call(&mutual, "/").await.unwrap();
    drop(paused);
    dial().await.unwrap();
}

#[tokio::test]
async fn a_connection_that_closes_mid_handshake_is_worth_a_retry() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = listener.local_addr().unwrap().into();
    let policy = Default::default();
    let (dialled, ()) = tokio::join!(dial_attested(&endpoint, &policy, None), async { drop(listener.accept().await) });
    assert_unreachable(dialled);
}
