//! Whose a node is, and whose word on a cluster counts.

use cairn_attest::{Findings, Policy};
use cairn_channel::statement::{Member, Statement, Vouched};
use cairn_model::{Assurance, ClusterId, Digest, Identity, NodeId, Role, SigningKey};

use super::fixture::{Node, World, assert_refused};

fn member(world: &World, role: Role) -> (Node, Findings, Member) {
    let node = world.node();
    node.hardware.measure_identity(world.identity(&node.key, role)).unwrap();
    let findings = (*node.verify(&world.policy).unwrap()).clone();
    let (name, id) = (role.as_str().parse().unwrap(), node.key.public().node_id());
    (node, findings, Member { name, id, role, address: [192, 0, 2, 1].into(), failed: false })
}

#[test]
fn a_policy_may_name_the_owner_the_cluster_and_the_least_assurance() {
    let world = World::new();
    let node = world.node();
    let own =
        Policy { owner_key: Some(world.owner.public()), cluster_id: Some(world.cluster()), ..world.policy.clone() };
    let other_owner = Policy { owner_key: Some(SigningKey::random().public()), ..own.clone() };
    let other_cluster = Policy { cluster_id: Some(ClusterId([1; 32])), ..own.clone() };
    node.verify(&own).unwrap();
    node.verify(&other_cluster).unwrap();
    assert_refused(node.verify(&other_owner), "names another owner key");
    let confidential = Policy { minimum_assurance: Assurance::Confidential, ..own.clone() };
    assert_refused(node.verify(&confidential), "the assurance tpm, and the policy's minimum_assurance is confidential");

    node.hardware.measure_identity(world.identity(&node.key, Role::ControlPlane)).unwrap();
    node.verify(&own).unwrap();
    assert_refused(node.verify(&other_owner), "has another owner");
    assert_refused(node.verify(&other_cluster), "another cluster");
    let mut workers_only = own;
    workers_only.images[0].control_plane = false;
    assert_refused(node.verify(&workers_only), "be a control plane");
}

#[test]
fn only_a_control_plane_vouches_and_only_for_its_own_evidence() {
    let world = World::new();
    let (plane, of_plane, listed_plane) = member(&world, Role::ControlPlane);
    let (worker, of_worker, listed_worker) = member(&world, Role::Worker);
    let pristine = world.node();
    let of_pristine = (*pristine.verify(&world.policy).unwrap()).clone();
    let listing = |members: &[&Member]| Statement {
        policy: world.policy.clone(),
        kubernetes_ca: "a certificate".into(),
        members: members.iter().copied().cloned().collect(),
    };
    let statement = listing(&[&listed_plane, &listed_worker]);
    let check = |statement: &Statement, node: &Node, of: &Findings| {
        Vouched::check(of, &statement.sign(&node.key, of.quoted_value))
    };

    let vouched = check(&statement, &plane, &of_plane).unwrap();
    assert_eq!(vouched.statement(), &statement);
    assert_refused(check(&statement, &worker, &of_worker), "is a worker");
    assert_refused(check(&statement, &pristine, &of_pristine), "is pristine");
    assert_refused(check(&statement, &worker, &of_plane), "not signed by the attested key");
    assert_refused(Vouched::check(&of_plane, &statement.sign(&plane.key, Digest::ZERO)), "not for this evidence");
    assert_refused(check(&listing(&[&listed_worker]), &plane, &of_plane), "no longer a member");
    assert_refused(check(&listing(&[&listed_plane, &listed_plane]), &plane, &of_plane), "twice");

    vouched.check_member(&listed_worker, &of_worker).unwrap();
    assert_refused(vouched.check_member(&listed_worker, &of_pristine), "has no identity");
    for other in [
        Member { id: NodeId([1; 16]), ..listed_worker.clone() },
        Member { role: Role::ControlPlane, ..listed_worker.clone() },
    ] {
        assert_refused(vouched.check_member(&other, &of_worker), "the list has");
    }
    let identity = of_worker.identity.map(|identity| Identity { cluster: ClusterId([1; 32]), ..identity });
    assert_refused(
        vouched.check_member(&listed_worker, &Findings { identity, ..of_worker }),
        "belongs to cluster 0101",
    );
}
