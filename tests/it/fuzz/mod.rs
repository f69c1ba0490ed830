//! The fuzz targets, on their seeds and on every input that once made one fail.

mod crafted;
#[path = "../../../fuzz/src/targets/mod.rs"]
mod targets;

use std::fs;
use std::path::Path;

use targets::{ALL, children};

use crate::support::damage::for_any_damage;

#[test]
fn every_parser_accepts_its_seeds_and_not_nothing() {
    let mut refused = Vec::new();
    for target in ALL {
        let seeds = target.seeds();
        for number in (0_u8..).take(target.parsers.len()) {
            assert!(seeds.iter().any(|seed| seed[0] == number), "parser {number} of {} has no seed", target.name);
            assert!(!target.run(&[number]), "parser {number} of {} accepts nothing at all", target.name);
        }
        refused.extend(seeds.iter().filter(|seed| !target.run(seed)).map(|seed| (target.name, seed[0])));
    }
    assert!(refused.is_empty(), "these targets' parsers refuse a seed: {refused:?}");
}

/// The assertions are the targets' own.
#[test]
#[ignore = "needs CAIRN_EVIDENCE"]
fn no_capture_makes_a_target_fail() {
    let mut count = 0;
    for target in ALL {
        for capture in target.captures() {
            target.run(&capture);
            count += 1;
        }
    }
    assert!(count > 0, "CAIRN_EVIDENCE does not name the folder of captures");
}

#[test]
fn no_damaged_seed_makes_a_target_fail() {
    for target in ALL {
        let seeds = target.seeds();
        for_any_damage(30, |which, damage| {
            let mut seed = which.get(&seeds).clone();
            damage(&mut seed);
            target.run(&seed);
        });
    }
}

#[test]
fn no_finding_makes_its_target_fail_again() {
    for folder in children(Path::new("fuzz/findings")) {
        let target = ALL.into_iter().find(|target| folder.ends_with(target.name));
        let target = target.unwrap_or_else(|| panic!("{folder:?} is not named after a target"));
        for finding in children(&folder) {
            println!("{}", finding.display());
            target.run(&fs::read(finding).unwrap());
        }
    }
}

#[test]
fn every_target_has_its_program() {
    let manifest: toml::Table = fs::read_to_string("fuzz/Cargo.toml").unwrap().parse().unwrap();
    let programs: Vec<_> =
        manifest["bin"].as_array().unwrap().iter().map(|bin| bin["name"].as_str().unwrap()).collect();
    assert_eq!(programs, ALL.map(|target| target.name));
    for name in programs {
        let source = fs::read_to_string(format!("fuzz/fuzz_targets/{name}.rs")).unwrap();
        assert!(source.contains(&format!("target!({name})")), "{name}");
    }
}
