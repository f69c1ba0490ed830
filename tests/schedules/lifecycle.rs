//! Each transition of the lifecycle, one at a time.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use cairn_api::{self as api, NodeState};
use cairn_host::state_disk::header;
use cairn_model::{Approval, Identity, Role, Secret, SigningKey};
use cairn_trust::{Boot, Booted, Enrolled, Exit, Found, Locked, Mark, Node, Unprovisioned};
use tokio::time::timeout;
use tonic::{Code, Status};

use crate::world::owner::Owner;
use crate::world::process::Outage;
use crate::world::{FOUNDER, WORKER, World, simulate};

const FOR_EVER: Duration = Duration::from_secs(600);

/// An agent whose steps the test takes.
struct Agent {
    boot: Arc<Boot>,
    node: Node,
}

async fn start(world: &Arc<World>, number: u8) -> (Agent, Booted) {
    let boot = world.machine(number).boot(world).unwrap();
    let booted = Booted::new(boot.clone()).await.unwrap();
    (Agent { boot, node: booted.node() }, booted)
}

async fn unprovisioned(world: &Arc<World>, number: u8) -> (Agent, Unprovisioned) {
    let (agent, booted) = start(world, number).await;
    let Found::Unprovisioned(found) = booted.look_at_disk().await.unwrap() else { panic!("its disk is not blank") };
    (agent, found)
}

async fn locked(world: &Arc<World>, number: u8) -> (Agent, Locked) {
    world.stop(number, Outage::PowerCut);
    let (agent, booted) = start(world, number).await;
    let Found::Locked(found) = booted.look_at_disk().await.unwrap() else { panic!("it is not locked") };
    (agent, found)
}

async fn founder(world: &Arc<World>) -> (Agent, Enrolled) {
    let (agent, found) = unprovisioned(world, FOUNDER).await;
    world.ledger().note_founder(FOUNDER, agent.node.id());
    agent.node.init(&world.as_owner(), world.owner.init_request()).await.unwrap();
    (agent, found.enrol().await.unwrap())
}

/// The founder's, once its disk has a header.
async fn founded(world: &Arc<World>) -> Identity {
    founder(world).await.1.mount().await.into_member().await.unwrap().measured.identity()
}

fn has_identity(world: &World, number: u8) -> bool {
    world.machine(number).state().guest.as_ref().unwrap().has_identity()
}

fn is_blank(world: &World, number: u8) -> bool {
    header::read(&world.machine(number).state().disk.device()).unwrap() == header::Found::Blank
}

fn code<T>(outcome: Result<T, Status>) -> Code {
    outcome.map_or_else(|status| status.code(), |_| Code::Ok)
}

#[test]
fn a_node_measures_then_mounts_and_writes_its_header_last() {
    simulate(0, Owner::new(0), async |world| {
        let (agent, enrolled) = founder(world).await;
        assert!(has_identity(world, FOUNDER) && !world.machine(FOUNDER).state().is_mounted);
        assert_eq!(agent.boot.status.state(), NodeState::Joining);

        let mounted = enrolled.mount().await;
        assert!(world.machine(FOUNDER).state().is_mounted && is_blank(world, FOUNDER));
        assert_eq!(code(agent.node.member()), Code::Unavailable);
        mounted.check_image().await.unwrap();

        let member = mounted.into_member().await.unwrap();
        assert!(!is_blank(world, FOUNDER) && !member.is_returning && agent.node.member().is_ok());
        assert_eq!((member.peers.id, member.bundle.role), (agent.node.id(), Role::ControlPlane));
        assert_eq!(code(agent.node.authority()), Code::Unavailable);
    });
}

#[test]
fn a_node_that_has_not_looked_at_its_disk_takes_no_init_and_no_key() {
    simulate(0, Owner::new(0), async |world| {
        let (agent, _booted) = start(world, FOUNDER).await;
        assert_eq!(code(agent.node.init(&world.as_owner(), world.owner.init_request()).await), Code::Unavailable);
        assert_eq!(code(agent.node.recover((&Secret::random()).into())), Code::Unavailable);
    });
}

#[test]
fn an_init_that_is_refused_leaves_the_node_unprovisioned() {
    simulate(0, Owner::new(0), async |world| {
        let (agent, found) = unprovisioned(world, FOUNDER).await;
        let mut other_image = world.owner.init_request();
        let secrets = other_image.secrets.as_mut().unwrap();
        secrets.policy = secrets.policy.replace("control_plane = true", "control_plane = false");
        for request in [other_image, Owner::new(0).init_request()] {
            assert_eq!(code(agent.node.init(&world.as_owner(), request).await), Code::InvalidArgument);
        }
        assert!(timeout(FOR_EVER, found.enrol()).await.is_err());
        assert!(!has_identity(world, FOUNDER) && agent.boot.status.state() == NodeState::Unprovisioned);
    });
}

#[test]
fn the_same_init_resumes_and_another_is_refused() {
    simulate(0, Owner::new(0), async |world| {
        let (agent, _enrolled) = founder(world).await;
        let mut request = world.owner.init_request();
        assert_eq!(code(agent.node.init(&world.as_owner(), request.clone()).await), Code::Ok);
        request.spec.as_mut().unwrap().name = "another".into();
        assert_eq!(code(agent.node.init(&world.as_owner(), request).await), Code::FailedPrecondition);
    });
}

#[test]
fn an_agent_that_dies_after_the_extend_is_followed_by_the_same_node() {
    simulate(0, Owner::new(0), async |world| {
        let first = founder(world).await.0.node.observer().identity().unwrap();
        let (_, found) = unprovisioned(world, FOUNDER).await;
        let enrolled = timeout(FOR_EVER, found.enrol()).await.expect("it waits for another Init").unwrap();
        assert_eq!(enrolled.mount().await.into_member().await.unwrap().measured.identity(), first);
    });
}

#[test]
fn a_power_cut_before_the_header_leaves_a_new_node() {
    simulate(0, Owner::new(0), async |world| {
        let (first, enrolled) = founder(world).await;
        enrolled.mount().await;
        world.stop(FOUNDER, Outage::PowerCut);
        let (second, _) = unprovisioned(world, FOUNDER).await;
        assert_ne!(second.node.id(), first.node.id());
    });
}

#[test]
fn a_locked_node_takes_only_its_own_key_and_measures_before_it_serves_again() {
    simulate(0, Owner::new(0), async |world| {
        let identity = founded(world).await;
        let (agent, found) = locked(world, FOUNDER).await;
        assert_eq!(agent.node.observer().identity(), Some(identity));
        assert_ne!(agent.node.id(), identity.node);
        for wrong in [Secret::random(), world.owner.disk_key(agent.node.id())] {
            assert_eq!(code(agent.node.recover((&wrong).into())), Code::InvalidArgument);
        }
        agent.node.recover((&world.owner.disk_key(identity.node)).into()).unwrap();
        timeout(FOR_EVER, found.unlock()).await.unwrap();
        assert!(!has_identity(world, FOUNDER));

        let booted = Booted::new(agent.boot.clone()).await.unwrap();
        assert!(has_identity(world, FOUNDER) && booted.node().id() == identity.node);
        let Found::Enrolled(enrolled) = booted.look_at_disk().await.unwrap() else { panic!("it is not enrolled") };
        let member = enrolled.mount().await.into_member().await.unwrap();
        assert!(member.is_returning && member.measured.identity() == identity);
    });
}

#[test]
fn the_same_init_unlocks_a_founder_that_lost_power() {
    simulate(0, Owner::new(0), async |world| {
        founded(world).await;
        let (agent, found) = locked(world, FOUNDER).await;
        assert_eq!(code(agent.node.init(&world.as_owner(), world.owner.init_request()).await), Code::Unavailable);
        timeout(FOR_EVER, found.unlock()).await.unwrap();
    });
}

#[test]
fn another_machines_disk_is_neither_opened_nor_overwritten_until_a_reset() {
    simulate(0, Owner::new(0), async |world| {
        let identity = founded(world).await;
        let disk = world.machine(FOUNDER).state().disk.copy();
        let bytes = fs::read(disk.device()).unwrap();
        world.machine(WORKER).state().disk = disk;

        let (agent, booted) = start(world, WORKER).await;
        assert!(timeout(FOR_EVER, booted.look_at_disk()).await.is_err());
        assert!(agent.boot.status.error().contains("on another machine"));
        assert_eq!(code(agent.node.recover((&world.owner.disk_key(identity.node)).into())), Code::FailedPrecondition);
        assert_eq!(
            code(agent.node.init(&world.as_owner(), world.owner.init_request()).await),
            Code::FailedPrecondition
        );
        assert!(fs::read(world.machine(WORKER).state().disk.device()).unwrap() == bytes);

        agent.node.reset().await.unwrap();
        assert!(is_blank(world, WORKER));
        assert_eq!(agent.boot.shutdown.requested().await, Exit::Reboot);
    });
}

#[test]
fn once_a_reset_has_begun_no_header_is_written_and_the_next_agent_finishes_it() {
    simulate(0, Owner::new(0), async |world| {
        let (agent, enrolled) = founder(world).await;
        let member = enrolled.mount().await.into_member().await.unwrap();
        agent.boot.saved.folder.mark(Mark::RESET_BEGUN).unwrap();
        member.write_header(Vec::new()).await.unwrap_err();

        let (next, booted) = start(world, FOUNDER).await;
        assert!(timeout(FOR_EVER, booted.look_at_disk()).await.is_err());
        assert!(is_blank(world, FOUNDER) && next.boot.shutdown.is_requested());
    });
}

#[test]
fn a_node_joins_with_the_owners_approval_and_keeps_that_role() {
    simulate(0, Owner::new(0), async |world| {
        world.grow(&[FOUNDER]).await;
        let (agent, found) = unprovisioned(world, WORKER).await;
        let (id, owner) = (agent.node.id(), world.as_owner());
        let forged = Approval::sign(&SigningKey::random(), world.owner.cluster(), id, Role::Worker);
        let request = world.activate_request(id, Role::Worker);
        let unsigned = api::ActivateRequest { approval: Some((&forged).into()), ..request.clone() };
        assert_eq!(code(agent.node.activate(&owner, unsigned)), Code::InvalidArgument);

        agent.node.activate(&owner, request.clone()).unwrap();
        let member = found.enrol().await.unwrap().mount().await.into_member().await.unwrap();
        assert!(member.bundle.role == Role::Worker && member.bundle.issuer.is_none());
        assert_eq!(code(agent.node.authority()), Code::FailedPrecondition);
        assert_eq!(code(agent.node.activate(&owner, request)), Code::Ok);
        let promotion = world.activate_request(id, Role::ControlPlane);
        assert_eq!(code(agent.node.activate(&owner, promotion)), Code::FailedPrecondition);
    });
}

#[test]
fn a_locked_worker_gets_its_key_from_a_control_plane_until_it_is_removed() {
    simulate(0, Owner::new(0), async |world| {
        world.grow(&[FOUNDER, WORKER]).await;
        let (_, found) = locked(world, WORKER).await;
        timeout(FOR_EVER, found.unlock()).await.unwrap();

        world.remove_member(WORKER).await;
        let (agent, found) = locked(world, WORKER).await;
        assert!(timeout(Duration::from_secs(30), found.unlock()).await.is_err());
        assert_eq!(agent.boot.status.state(), NodeState::Removed);
    });
}
