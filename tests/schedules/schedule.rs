//! Runs seeded schedules on every core.
//!
//! `CAIRN_SCHEDULES` sets how many. `CAIRN_SCHEDULE_SEED` runs that one alone, and prints its history. A seed
//! fixes the steps, the nodes' IDs and the back-off. Only tokio's order of tasks that wake together is left to chance.

use std::panic::catch_unwind;
use std::sync::Mutex;
use std::thread;

use crate::steps::Stepper;
use crate::world::hostile::Attack;
use crate::world::ledger::Tally;
use crate::world::owner::Owner;
use crate::world::{FOUNDER, simulate};

/// So many must reach everything in [`expected_events`].
const SCHEDULES: u64 = 200;
const STEPS: u32 = 32;

#[derive(Default)]
struct Outcome {
    history: Vec<String>,
    tally: Tally,
    violation: Option<String>,
}

fn run(seed: u64) -> Outcome {
    simulate(seed, Owner::new(0), async |world| {
        let mut stepper = Stepper::new(world, seed);
        let holds = || world.ledger().violation.is_none();
        world.start(FOUNDER);
        for _ in (0..STEPS).take_while(|_| holds()) {
            stepper.advance().await;
            world.probe();
        }
        if holds() {
            world.ledger().note("the faults stop".into());
            world.mend().await;
        }
        let mut ledger = world.ledger();
        Outcome { history: ledger.history.clone(), tally: ledger.tally.clone(), violation: ledger.violation.take() }
    })
}

/// If the schedules never came to one of these, the rules would hold for no good reason.
fn expected_events() -> Vec<String> {
    let plain = [
        "join bundles given",
        "join bundles given again",
        "first boots as a member",
        "interrupted joins cleared away",
        "disk keys given",
        "disk keys given without quorum",
        "disk keys given by the owner",
        "disk keys refused to a removed node",
        "returns with a state disk",
        "certificates renewed",
        "nodes removed",
        "operators revoked",
        "revoked credentials refused",
        "resets",
        "requests lost",
        "replies lost",
        "replies of etcd lost",
        "messages lost to a partition",
        "old disks put back",
        "tries to start on old data of etcd, refused",
        "control planes told by the owner that they are behind",
    ];
    let stages = ["Booted", "Unprovisioned", "Locked", "Enrolled", "Mounted", "Member"];
    let outages = stages.iter().flat_map(|stage| ["Crash", "PowerCut"].map(|outage| format!("{outage} while {stage}")));
    let refusals = Attack::ALL.map(|attack| format!("refusals of {attack:?}"));
    plain.map(String::from).into_iter().chain(outages).chain(refusals).collect()
}

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

#[test]
fn the_rules_hold_under_every_schedule() {
    let (only, count) = (setting("CAIRN_SCHEDULE_SEED"), setting("CAIRN_SCHEDULES").unwrap_or(SCHEDULES));
    let seeds = Mutex::new(only.map_or(0..count, |seed| seed..seed + 1));
    let (tally, failures) = (Mutex::new(Tally::new()), Mutex::new(Vec::new()));
    let next = || seeds.lock().unwrap().next().filter(|_| failures.lock().unwrap().is_empty());
    let work = || {
        while let Some(seed) = next() {
            let panicked = |_| Outcome { violation: Some("the test panicked".into()), ..Outcome::default() };
            let outcome = catch_unwind(|| run(seed)).unwrap_or_else(panicked);
            for (event, times) in outcome.tally {
                *tally.lock().unwrap().entry(event).or_default() += times;
            }
            match outcome.violation {
                Some(violation) => failures.lock().unwrap().push((seed, violation, outcome.history)),
                None if only.is_some() => println!("{}", outcome.history.join("\n")),
                None => {}
            }
        }
    };
    thread::scope(|scope| (0..thread::available_parallelism().unwrap().get()).for_each(|_| drop(scope.spawn(work))));

    if let Some((seed, violation, history)) = failures.into_inner().unwrap().into_iter().min() {
        panic!("{}\n\n{violation}\nRun it again with CAIRN_SCHEDULE_SEED={seed}", history.join("\n"));
    }
    let tally = tally.into_inner().unwrap();
    tally.iter().for_each(|(event, times)| println!("{times:9} {event}"));
    if only.is_none() && count >= SCHEDULES {
        let missing: Vec<_> = expected_events().into_iter().filter(|event| !tally.contains_key(event)).collect();
        assert!(missing.is_empty(), "no schedule came to these: {missing:#?}");
    }
}
