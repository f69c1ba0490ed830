//! Hands the targets to libFuzzer.

mod support;
pub mod targets;

use std::path::PathBuf;
use std::{env, fs};

use cairn_model::Digest;
use targets::Target;

#[macro_export]
macro_rules! target {
    ($name:ident) => {
        use $crate::targets::$name::TARGET;

        libfuzzer_sys::fuzz_target!(init: $crate::prepare(&TARGET), |input: &[u8]| {
            TARGET.run(input);
        });
    };
}

/// Makes the seeds, and with them the keys, before any input is timed. Writes them where `CAIRN_SEEDS` says.
pub fn prepare(target: &Target) {
    let seeds = [target.seeds(), target.captures()].concat();
    let Some(folder) = env::var_os("CAIRN_SEEDS").map(PathBuf::from) else { return };
    for seed in seeds {
        fs::write(folder.join(Digest::of(&seed).to_string()), seed).expect("CAIRN_SEEDS names a folder");
    }
}
