//! When a member takes new certificates.

use std::time::Duration;

use cairn_model::Role;
use cairn_registry::Timing;
use cairn_trust::Member;

use crate::world::owner::Owner;
use crate::world::{FOUNDER, WORKER, World, simulate};

/// Far more than a test takes by the real clock, which dates the certificates.
const DAY: Duration = Duration::from_secs(24 * 3600);

/// Has the next renewals bring a certificate of this generation, as it would be issued so much `later`.
fn issue(world: &World, member: &Member, generation: u32, later: Duration) {
    let key = world.ledger().keys[&member.peers.id].public();
    let chain = world.owner.ca(generation).issue_node(&key, Role::Worker, Timing::default().certificate + later);
    world.network().forged_certificates = Some(chain.unwrap().to_der());
}

#[test]
fn certificates_are_replaced_after_a_third_of_their_life() {
    simulate(0, Owner::new(0), async |world| {
        world.grow(&[FOUNDER, WORKER]).await;
        let (worker, third) = (world.member(WORKER).unwrap(), Timing::default().certificate / 3);
        assert!(!worker.is_ageing() && worker.attest(None).await.unwrap().is_none());
        issue(world, &worker, 0, third - DAY);
        assert!(worker.attest(None).await.unwrap().is_none());

        issue(world, &worker, 0, third + DAY);
        // One that is cut short is still due.
        assert!(worker.attest(None).await.unwrap().is_some_and(|renewal| !renewal.is_restored));
        worker.attest(None).await.unwrap().unwrap().adopt().unwrap();
        assert_eq!(Some(worker.peers.credentials().chain().to_der()), world.network().forged_certificates);
        assert!(worker.attest(None).await.unwrap().is_none());
    });
}

#[test]
fn a_certificate_from_before_a_restore_is_refused_and_one_from_after_is_due_at_once() {
    simulate(0, Owner::new(1), async |world| {
        world.grow(&[FOUNDER, WORKER]).await;
        let worker = world.member(WORKER).unwrap();
        issue(world, &worker, 0, Timing::default().certificate);
        let refusal = worker.attest(None).await.map(drop).unwrap_err();
        assert!(refusal.to_string().contains("from before a restore"), "{refusal:#}");

        issue(world, &worker, 2, Duration::ZERO);
        assert!(worker.attest(None).await.unwrap().unwrap().is_restored);
    });
}

#[test]
fn a_removed_node_gets_no_certificates_and_issues_itself_none() {
    simulate(0, Owner::new(0), async |world| {
        let second = FOUNDER + 1;
        world.grow(&[FOUNDER, second, WORKER]).await;
        for number in [WORKER, second] {
            let member = world.member(number).unwrap();
            member.attest(None).await.unwrap();
            world.remove_member(number).await;
            let refusal = member.attest(None).await.map(drop).unwrap_err();
            assert!(refusal.to_string().contains("it was removed"), "{refusal:#}");
        }
    });
}

#[test]
fn a_control_plane_that_reaches_no_other_judges_itself_and_a_worker_cannot() {
    simulate(0, Owner::new(0), async |world| {
        world.grow(&[FOUNDER, WORKER]).await;
        world.partition([WORKER].into());
        world.member(FOUNDER).unwrap().attest(None).await.unwrap();
        assert!(world.member(WORKER).unwrap().attest(None).await.is_err());
    });
}
