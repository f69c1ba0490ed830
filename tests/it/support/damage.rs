//! Seeded damage to bytes, for the parsers' property tests.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// A few overwritten bytes, and perhaps a cut.
type Damage = (Vec<(Index, u8)>, Option<Index>);

pub fn for_any_damage(cases: u32, check: impl Fn(Index, &dyn Fn(&mut Vec<u8>))) {
    let byte = prop_oneof![Just(0), Just(0xff), any::<u8>()];
    let damage = (prop::collection::vec((any::<Index>(), byte), 1..4), prop::option::weighted(0.2, any::<Index>()));
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let test = |(field, (writes, cut)): (Index, Damage)| {
        check(field, &|bytes| {
            writes.iter().for_each(|(at, byte)| *at.get_mut(bytes) = *byte);
            cut.iter().for_each(|at| bytes.truncate(at.index(bytes.len())));
        });
        Ok(())
    };
    TestRunner::new(config).run(&(any::<Index>(), damage), test).unwrap();
}
