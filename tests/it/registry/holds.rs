//! A removed node's addresses, from its removal until every member has acknowledged that.

use cairn_model::{Phase, Ranges, Record, WireguardKey};
use cairn_registry::admission::{self, Decision};
use cairn_registry::holds::{self, Acknowledgements};
use cairn_registry::{Store, Writes};
use tonic::Code;

use super::lab::*;

#[test]
fn addresses_are_held_back_until_every_member_has_acknowledged_the_removal() {
    let lab = Lab::new(1);
    lab.run(async {
        let store = &lab.store(0).await;
        let (removed, prompt, late, restored) = (0, 1, 2, 3);
        for number in [removed, prompt, late] {
            admit(store, &worker(number)).await;
        }
        put(store, Record { phase: Phase::Restored, ..record(restored) }).await;
        enrol_laptop(store).await;
        let before = store.view().revision;
        write(store, |view, writes| holds::replace_record(id(removed), view, writes)).await;
        let removal = store.view().revision;

        // As a control plane that has started since, and has only etcd and new heartbeats to go by.
        let (store, heard) = (&lab.store(0).await, &Acknowledgements::default());
        let missing = async || {
            write(store, |view, writes| heard.release(view, writes)).await;
            let members = heard.missing(id(removed), &store.view());
            let mut names: Vec<_> = members.iter().map(|member| member.name.to_string()).collect();
            names.sort();
            names
        };
        assert_eq!(missing().await, ["laptop", "node-1", "node-2"]);
        heard.hear(id(prompt), removal);
        heard.hear(id(prompt), 0);
        heard.hear(id(late), before);
        assert_eq!(missing().await, ["laptop", "node-2"]);
        assert_eq!(store.view().revision, removal, "waiting wrote to etcd");

        let full = Ranges { pods: "10.32.0.0/22".parse().unwrap(), ..Ranges::default() };
        let Decision::Refused(status) = apply(store, &worker(9), &full).await else { panic!("it took the addresses") };
        assert_status(&status, Code::ResourceExhausted, "held back until all members have heard");

        heard.hear(id(late), removal);
        assert_eq!(missing().await, ["laptop"]);
        enrol_laptop(store).await;
        assert_eq!(missing().await, [""; 0]);
        assert_eq!(admit(store, &worker(9)).await.addresses, record(removed).addresses);
    });
}

#[test]
fn a_silent_members_removal_frees_all_that_it_held_back() {
    const REMOVED: u32 = Writes::BATCH as u32 + 1;
    let lab = Lab::new(1);
    lab.run(async {
        let (store, heard) = (&lab.store(0).await, &Acknowledgements::default());
        let (silent, prompt) = (REMOVED, REMOVED + 1);
        for number in 0..=prompt {
            put(store, record(number)).await;
        }
        let held_after_removing = async |numbers: std::ops::Range<u32>| {
            for number in numbers {
                write(store, |view, writes| holds::replace_record(id(number), view, writes)).await;
            }
            heard.hear(id(prompt), store.view().revision);
            for _ in 0..2 {
                write(store, |view, writes| heard.release(view, writes)).await;
            }
            store.view().holds.count()
        };
        assert_eq!(held_after_removing(0..REMOVED).await, REMOVED as usize);
        assert_eq!(held_after_removing(silent..silent + 1).await, 0);
    });
}

async fn enrol_laptop(store: &Store) {
    let (name, key) = ("laptop".parse().unwrap(), WireguardKey([7; 32]));
    write(store, |view, writes| drop(admission::enrol_peer(&name, key, &Ranges::default(), view, writes).unwrap()))
        .await;
}
