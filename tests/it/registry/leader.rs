use cairn_model::{Phase, Record};
use cairn_registry::{Store, Term};
use futures::future::join_all;
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use super::lab::*;

#[test]
fn a_deposed_leader_changes_nothing_and_another_is_elected() {
    let lab = Lab::new(1);
    lab.run(async {
        let stores = [lab.store(0).await, lab.store(0).await];
        let (old, term, new) = tokio::select! {
            term = elect(&stores[0], 0) => (&stores[0], term, &stores[1]),
            term = elect(&stores[1], 1) => (&stores[1], term, &stores[0]),
        };
        let rivals = async { tokio::join!(timeout(LEASE * 2, old.hold(&term)), timeout(LEASE * 2, elect(new, 2))) };
        let (held, rival) = rivals.await;
        assert!(held.is_err() && rival.is_err(), "a term that is renewed did not outlast its lease");
        fenced_put(old, &term, 0).await.unwrap();

        // The old leader stops renewing, as if it were paused.
        let next = elect(new, 2).await;
        assert_status(&fenced_put(old, &term, 1).await.unwrap_err(), Code::Aborted, "no longer the leader");
        assert_status(&old.confirm(&term).await.unwrap_err(), Code::Aborted, "no longer the leader");
        fenced_put(new, &next, 2).await.unwrap();
        assert_eq!(records(old).await.into_keys().collect::<Vec<_>>(), [id(0), id(2)]);
        assert_eq!(old.view().leader, Some(id(2)));

        // A term also ends with its key, and does not return when the same node leads again.
        let mut etcd = lab.client(0).await;
        let (held, deleted) = tokio::join!(timeout(LEASE * 4, new.hold(&next)), etcd.delete("/cairn/v1/leader", None));
        assert!(held.is_ok() && deleted.is_ok());
        elect(new, 2).await;
        assert_eq!(fenced_put(new, &next, 3).await.unwrap_err().code(), Code::Aborted);
        old.hold(&term).await;
    });
}

#[test]
fn etcds_members_follow_the_records() {
    let lab = Lab::idle(3);
    lab.start(0, 1, "new");
    lab.run(async {
        let store = &lab.store(0).await;
        let mut planes = Vec::new();
        for number in 0..3 {
            planes.push(Record { healthy: true, ..admit(store, &control_plane(number)).await });
        }
        join_all(planes.iter().map(|plane| put(store, plane.clone()))).await;
        let deposed = elect(store, 0).await;
        lab.client(0).await.delete("/cairn/v1/leader", None).await.unwrap();
        assert_eq!(store.reconcile_etcd(&deposed).await.unwrap_err().code(), Code::Aborted);
        assert_eq!(store.etcd_members().await.unwrap().len(), 1);

        let leading = async {
            loop {
                let term = elect(store, 0).await;
                let reconciling = async {
                    loop {
                        // etcd refuses a change while a link is new.
                        store.reconcile_etcd(&term).await.ok();
                        sleep(store.timing.round).await;
                    }
                };
                tokio::select! { () = store.hold(&term) => {}, () = reconciling => {} }
            }
        };
        let client = &lab.client(0).await;
        let shape = |voters: usize, learners: usize| {
            until("etcd's members have changed", move || async move {
                let members = store.etcd.members(client).await.unwrap_or_default();
                let found = members.iter().filter(|member| member.learner).count();
                assert!(found <= 1);
                (members.len() - found, found) == (voters, learners)
            })
        };
        let scenario = async {
            for member in 1..3 {
                shape(member as usize, 1).await;
                assert!(store.is_in_etcd(&planes[member as usize]).await.unwrap());
                lab.start(member, member + 1, "existing");
            }
            shape(3, 0).await;
            retried(|| store.check_spare(&planes[1])).await.unwrap();

            lab.kill(2);
            let refusal = retried(|| store.check_spare(&planes[1])).await.unwrap_err();
            assert_status(&refusal, Code::FailedPrecondition, "lose quorum without node-1");
            retried(|| store.check_spare(&planes[2])).await.unwrap();
            put(store, Record { phase: Phase::Leaving, ..planes[2].clone() }).await;
            shape(2, 0).await;
            assert!(!store.is_in_etcd(&planes[2]).await.unwrap());
            admit(store, &worker(3)).await;
        };
        tokio::select! { () = leading => {}, () = scenario => {} }
    });
}

pub async fn elect(store: &Store, number: u32) -> Term {
    loop {
        if let Some(term) = retried(|| store.campaign(id(number))).await.unwrap() {
            return term;
        }
    }
}

async fn fenced_put(store: &Store, term: &Term, number: u32) -> Result<(), Status> {
    let written = store.transact(Some(term), |_, writes| {
        writes.put(&record(number));
        Ok(())
    });
    written.await
}
