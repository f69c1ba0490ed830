//! The source that this program was built from. `cargo install` cannot give the static agent that an image needs, so
//! `cairn` compiles it as `make dist` would.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_os::{files, namespace};
use sha2::{Digest, Sha256};

use super::cache;
use super::pins::Fetcher;

/// Paths and contents, listed by `build.rs`. Empty in the programs of `make dist`, which come as a pair.
static FILES: &[(&str, &[u8])] = include!(concat!(env!("OUT_DIR"), "/source.rs"));

const AGENT: &str = "cairnd";

pub(super) fn is_carried() -> bool {
    !FILES.is_empty()
}

/// The static agent of this source, if the cache has it.
pub(super) fn compiled_agent(locked: bool) -> Option<PathBuf> {
    Some(cache::path("agent", key(locked)).join(AGENT)).filter(|agent| agent.exists())
}

/// Compiles the static agent into the cache, unless it is there.
pub(super) fn compile_agent(fetcher: Fetcher) -> Result<PathBuf> {
    let fill = |folder: &Path| {
        (fetcher.progress)(&format!(
            "There is no static cairnd beside this program, so one is compiled in {}. That takes minutes, once",
            cache::dir().display()
        ));
        let checkout = folder.join("source");
        write_to(&checkout)?;
        let mut dist = fetcher.command(&checkout, "dist");
        // Where `make` compiles too, so that the two share their dependencies.
        dist.env("CARGO_TARGET_DIR", cache::dir().join("target")).env_remove("CARGO_INCREMENTAL");
        namespace::die_with_parent(&mut dist);
        fetcher.finish(dist)?;
        fs::rename(checkout.join("build/dist").join(AGENT), folder.join(AGENT))?;
        Ok(fs::remove_dir_all(checkout)?)
    };
    let folder = cache::folder("agent", key(fetcher.locked), fill);
    Ok(folder
        .context("cannot compile cairnd; run this again, or name the one from a package with --agent")?
        .join(AGENT))
}

/// Writes all that `scripts/dist` reads.
pub fn write_to(folder: &Path) -> Result<()> {
    FILES.iter().try_for_each(|(path, content)| {
        files::write(&folder.join(path), content, if content.starts_with(b"#!/") { 0o755 } else { files::PUBLIC })
    })
}

/// A locked build has its own, since the other may have departed from the lock.
fn key(locked: bool) -> Vec<u8> {
    let mut hash = Sha256::new_with_prefix([u8::from(locked)]);
    for (path, content) in FILES {
        hash.update(format!("{path} {}\n", content.len()));
        hash.update(content);
    }
    hash.finalize().to_vec()
}
