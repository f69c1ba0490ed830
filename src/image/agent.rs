//! The static `cairnd` for an image: the one that is named, the one beside this program, or one compiled for it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_model::Invalid;
use cairn_os::files;

use crate::pins::{self, Fetcher, Pin};
use crate::{elf, source};

/// Far above an agent's size even with debug information, and small enough for two UKIs on the ESP.
const MAX_BYTES: usize = 256 << 20;
/// Where `scripts/dist` records what the agent was built from, in lines like the lock's.
const INPUTS_SECTION: &str = ".cairn.inputs";
const ADVICE: &str = "Cairn's packages have one, and `make dist` builds one as build/dist/cairnd; name it with --agent";

pub struct Agent {
    pub path: PathBuf,
    pub(super) bytes: Vec<u8>,
    /// Its own record of what it was built from.
    pub(super) inputs: Vec<Pin>,
}

impl Agent {
    /// `None` if it has yet to be compiled.
    pub fn find(named: Option<&Path>, locked: bool) -> Result<Option<Self>> {
        if let Some(path) = named {
            return Self::read(path, locked).map(Some);
        }
        let beside = std::env::current_exe().context("cannot find cairnd; name it with --agent")?;
        let beside = beside.with_file_name("cairnd");
        // The one that cargo puts there is not static.
        let is_static = || files::read(&beside, MAX_BYTES).is_ok_and(|file| elf::static_program(&file).is_ok());
        if !source::is_carried() || is_static() {
            return Self::read(&beside, locked).map(Some);
        }
        source::compiled_agent(locked).map(|path| Self::read(&path, locked)).transpose()
    }

    pub(super) fn compile(fetcher: Fetcher) -> Result<Self> {
        Self::read(&source::compile_agent(fetcher)?, fetcher.locked)
    }

    fn read(path: &Path, locked: bool) -> Result<Self> {
        let bytes = files::read(path, MAX_BYTES).map_err(|error| Invalid(format!("{error:#}; {ADVICE}")))?;
        elf::static_program(&bytes)
            .map_err(|cause| Invalid(format!("the agent {} {cause}; {ADVICE}", path.display())))?;
        let inputs = elf::section(&bytes, INPUTS_SECTION).map(|text| Pin::parse_all(&String::from_utf8_lossy(text)));
        let inputs = inputs.unwrap_or_default();
        let causes = departures(&inputs).join("; ");
        if locked && !causes.is_empty() {
            let agent = path.display();
            return Err(Invalid(format!("{agent} is not the locked agent ({causes}); run `make dist LOCKED=1`")).into());
        }
        Ok(Self { path: path.into(), bytes, inputs })
    }
}

/// How the inputs differ from `image.lock`. Crates are left to `Cargo.lock`.
pub(super) fn departures(inputs: &[Pin]) -> Vec<String> {
    if inputs.is_empty() {
        return vec!["agent: it has no record of its inputs".into()];
    }
    let settings = inputs.iter().filter(|pin| pin.set == "setting");
    let settings = settings.map(|pin| format!("agent: it was compiled with {}={}", pin.name, pin.version));
    settings.chain(pins::departures(inputs.iter().filter(|pin| pin.set != "crate" && pin.set != "setting"))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_agent_is_the_locked_one_only_with_the_pinned_compiler_and_no_setting() {
        let mut inputs: Vec<_> = Pin::locked().into_iter().filter(|pin| pin.set == "rust").collect();
        inputs.extend(Pin::parse_all("crate hex 0.4.3 00"));
        assert_eq!(departures(&inputs), [""; 0]);
        inputs.extend(Pin::parse_all("setting CARGO_INCREMENTAL 1 -\ncompiler gcc 12 00"));
        let departures = departures(&inputs).join("\n");
        assert!(departures.contains("CARGO_INCREMENTAL=1") && departures.contains("gcc is 12, not"), "{departures}");
    }
}
