//! `make bench`. `docs/reference/performance.md` says what each benchmark measures.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

#[allow(dead_code)]
#[path = "../../tests/it/vm/lab.rs"]
mod lab;
mod native;
mod report;
#[allow(unused_imports)]
#[path = "../../tests/it/support/mod.rs"]
mod support;
mod vm;

use std::env;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Instant;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
pub use report::Report;

const OUTPUT: &str = "build/bench.json";

pub struct Benchmark {
    pub name: &'static str,
    /// It fails by a panic.
    pub run: fn(&mut Report),
}

/// How often to repeat a measurement: `$RUNS`, or else `usual`.
pub fn runs(usual: usize) -> usize {
    number("RUNS").unwrap_or(usual)
}

fn number(variable: &str) -> Option<usize> {
    let text = env::var(variable).ok().filter(|text| !text.is_empty())?;
    let number = text.parse::<usize>().ok().filter(|number| *number > 0);
    Some(number.unwrap_or_else(|| panic!("{variable} must be a whole number above 0, not {text:?}")))
}

fn main() -> ExitCode {
    support::cluster::process::run_if_node();
    native::clients::run_if_clients();

    // `cargo test --all-targets` runs this too, but without the flag.
    let (flags, lists): (Vec<_>, Vec<_>) = env::args().skip(1).partition(|word| word.starts_with('-'));
    if !flags.iter().any(|flag| flag == "--bench") {
        return ExitCode::SUCCESS;
    }
    let all: Vec<&Benchmark> = native::BENCHMARKS.iter().chain(vm::BENCHMARKS).collect();
    let names: Vec<&str> = all.iter().map(|benchmark| benchmark.name).collect();
    let only: Vec<&str> =
        lists.iter().flat_map(|list| list.split([',', ' '])).filter(|name| !name.is_empty()).collect();
    if let Some(unknown) = only.iter().find(|name| !names.contains(name)) {
        eprintln!("error: there is no benchmark {unknown:?}; choose from {}", names.join(", "));
        return ExitCode::from(2);
    }

    // Servers and clients inherit it.
    let (_, descriptors) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, descriptors, descriptors).unwrap();

    let (mut report, mut failed) = (Report::open(OUTPUT.as_ref()), Vec::new());
    for benchmark in all.iter().filter(|benchmark| only.is_empty() || only.contains(&benchmark.name)) {
        eprintln!("== {}", benchmark.name);
        let began = Instant::now();
        let finished = catch_unwind(AssertUnwindSafe(|| (benchmark.run)(&mut report))).is_ok();
        eprintln!("== {}: {} after {:.0?}", benchmark.name, if finished { "done" } else { "FAILED" }, began.elapsed());
        report.conclude(benchmark.name, finished, began.elapsed());
        if !finished {
            failed.push(benchmark.name);
        }
    }
    eprintln!("The figures are in {OUTPUT}.");
    if failed.is_empty() {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: these benchmarks failed: {}", failed.join(", "));
    ExitCode::FAILURE
}
