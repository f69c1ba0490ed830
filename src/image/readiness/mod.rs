//! What a host needs to build images and to run local clusters, and how it gets what it lacks.

mod machine;
mod programs;

use std::fmt::{self, Display};
use std::path::Path;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::cache;

const GIB: u64 = 1 << 30;
/// With nothing in it yet, and with the roots and Kubernetes in it.
const COLD_CACHE_BYTES: u64 = 6 * GIB;
const WARM_CACHE_BYTES: u64 = GIB;
/// The image's copy, and what two nodes write at first.
const WORKSPACE_BYTES: u64 = 2 * GIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    Ok,
    /// Commands work, but less well.
    Warning,
    /// Too little memory or disk by an estimate, so a command may try all the same.
    Low,
    Missing,
}

#[derive(Clone, Debug, Serialize)]
pub struct Check {
    pub name: &'static str,
    pub status: Status,
    pub found: String,
    /// What to do, unless all is well.
    pub advice: Option<String>,
}

impl Check {
    fn ok(name: &'static str, found: impl Into<String>) -> Self {
        Self { name, status: Status::Ok, found: found.into(), advice: None }
    }

    fn lack(name: &'static str, status: Status, found: impl Into<String>, advice: impl Into<String>) -> Self {
        Self { name, status, found: found.into(), advice: Some(advice.into()) }
    }

    pub fn passes(&self) -> bool {
        matches!(self.status, Status::Ok | Status::Warning)
    }
}

impl Display for Check {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}: {}", self.name, self.found)?;
        self.advice.iter().try_for_each(|advice| write!(formatter, "; {advice}"))
    }
}

/// All that is known of a host, by what it is needed for.
pub struct Survey {
    pub common: Vec<Check>,
    pub images: Vec<Check>,
    pub clusters: Vec<Check>,
}

impl Survey {
    pub fn take(compiles_agent: bool, workspace: &Path) -> Self {
        let (mut common, mut images, mut clusters) = (common(), images(compiles_agent), clusters(workspace));
        common.push(programs::apt_sources());
        images.push(programs::conda());
        clusters.extend([machine::kvm(), programs::kubectl()]);
        Self { common, images, clusters }
    }
}

/// Fails unless this host can build an image. What only a download needs is passed over once the cache has its result.
pub(crate) fn require_for_images(compiles_agent: bool, progress: &dyn Fn(&str)) -> Result<()> {
    let mut checks = [common(), images(compiles_agent)].concat();
    checks.extend((!cache::has_any("tools")).then(programs::apt_sources));
    checks.extend((!cache::has_any("kubernetes")).then(programs::conda));
    require("build an image", &checks, progress)
}

/// Fails unless this host can run a local cluster from an image.
pub(crate) fn require_for_clusters(workspace: &Path, progress: &dyn Fn(&str)) -> Result<()> {
    let mut checks = [common(), clusters(workspace)].concat();
    checks.extend((!cache::has_any("tools")).then(programs::apt_sources));
    require("run a local cluster", &checks, progress)
}

fn require(work: &str, checks: &[Check], progress: &dyn Fn(&str)) -> Result<()> {
    let with = |status: Status| checks.iter().filter(move |check| check.status == status);
    let missing: String = with(Status::Missing).map(|check| format!("\n  {check}")).collect();
    ensure!(missing.is_empty(), "this host cannot {work} yet:{missing}\n`cairn doctor` checks it again");
    with(Status::Low).for_each(|check| progress(&format!("This may fail for lack of {check}")));
    Ok(())
}

fn common() -> Vec<Check> {
    vec![machine::architecture(), programs::installed(), programs::sandbox(), machine::cache_folder()]
}

fn images(compiles_agent: bool) -> Vec<Check> {
    let needed = if cache::has_any("base") { WARM_CACHE_BYTES } else { COLD_CACHE_BYTES };
    let mut checks = vec![machine::disk("cache space", &cache::dir(), needed, "set CAIRN_CACHE to a folder")];
    checks.extend(compiles_agent.then(programs::rust));
    checks
}

fn clusters(workspace: &Path) -> Vec<Check> {
    let disk = machine::disk("workspace space", workspace, WORKSPACE_BYTES, "give --workspace a folder");
    vec![programs::network_namespace(), machine::tun(), machine::memory(), disk]
}
