//! The static `cairnd` for an image: the one that is named, the one beside this program, or one compiled for it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_model::Invalid;
use cairn_os::{files, namespace};
use sha2::{Digest, Sha256};

use crate::pins::{self, Fetcher, Pin};
use crate::recipe::{self, SOURCE};
use crate::{cache, elf};

const AGENT: &str = "cairnd";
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
        let beside = beside.with_file_name(AGENT);
        // The one that cargo puts there is not static.
        let is_static = || files::read(&beside, MAX_BYTES).is_ok_and(|file| elf::static_program(&file).is_ok());
        if SOURCE.is_empty() || is_static() {
            return Self::read(&beside, locked).map(Some);
        }
        let compiled = cache::path(&cache::dir(), "agent", cache_key(locked)).join(AGENT);
        compiled.exists().then(|| Self::read(&compiled, locked)).transpose()
    }

    /// `cargo install` cannot give a static agent, so this compiles one into the cache as `make dist` would.
    pub(super) fn compile(fetcher: Fetcher) -> Result<Self> {
        let fill = |folder: &Path| {
            (fetcher.progress)(&format!(
                "There is no static cairnd beside this program, so one is compiled in {}. That takes minutes, once",
                cache::dir().display()
            ));
            let checkout = folder.join("source");
            recipe::write(SOURCE, &checkout)?;
            let mut dist = fetcher.command(&checkout, "dist");
            // Where `make` compiles too, so that the two share their dependencies.
            dist.env("CARGO_TARGET_DIR", cache::dir().join("target")).env_remove("CARGO_INCREMENTAL");
            namespace::die_with_parent(&mut dist);
            fetcher.finish(dist)?;
            fs::rename(checkout.join("build/dist").join(AGENT), folder.join(AGENT))?;
            Ok(fs::remove_dir_all(checkout)?)
        };
        let failed = "cannot compile cairnd; run this again, or name the one from a package with --agent";
        let folder = cache::folder("agent", cache_key(fetcher.locked), fill).context(failed)?;
        Self::read(&folder.join(AGENT), fetcher.locked)
    }

    fn read(path: &Path, locked: bool) -> Result<Self> {
        let bytes = files::read(path, MAX_BYTES).map_err(|error| Invalid(format!("{error:#}; {ADVICE}")))?;
        elf::static_program(&bytes)
            .map_err(|cause| Invalid(format!("the agent {} {cause}; {ADVICE}", path.display())))?;
        let record = elf::section(&bytes, INPUTS_SECTION).unwrap_or_default();
        let inputs = Pin::parse_all(&String::from_utf8_lossy(record));
        let causes = departures(&inputs).join("; ");
        if locked && !causes.is_empty() {
            let agent = path.display();
            return Err(Invalid(format!("{agent} is not the locked agent ({causes}); run `make dist LOCKED=1`")).into());
        }
        Ok(Self { path: path.into(), bytes, inputs })
    }
}

/// A locked build has its own, since the other may have departed from the lock.
fn cache_key(locked: bool) -> Vec<u8> {
    let mut hash = Sha256::new_with_prefix([u8::from(locked)]);
    for (path, content) in SOURCE {
        hash.update(format!("{path} {}\n", content.len()));
        hash.update(content);
    }
    hash.finalize().to_vec()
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
