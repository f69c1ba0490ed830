//! Makes a node image from an agent and the cached base.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use super::oci::{self, Image};
use super::{base, checks, recipe};
use crate::host::tools::Tools;
use crate::host::{cache, files, program};
use crate::model::{Digest, Invalid};

pub const DISK_FILE: &str = "cairn.raw";
pub const UKI_FILE: &str = "cairn.efi";
/// Says what the other two were made from.
const STAMP_FILE: &str = "cairn.stamp";

/// Far above an agent's size even with debug information, and small enough for two UKIs on the ESP.
const MAX_AGENT_BYTES: usize = 256 << 20;

#[derive(Debug, Serialize)]
pub struct Built {
    pub disk: PathBuf,
    pub uki: PathBuf,
    /// False if the files were already up to date.
    pub rebuilt: bool,
}

pub fn build(agent: &Path, output: &Path, progress: &dyn Fn(&str)) -> Result<Built> {
    let agent = read_agent(agent)?;
    let output = std::path::absolute(output)?;
    fs::create_dir_all(&output)
        .map_err(|error| Invalid(format!("cannot make the output folder {}: {error}", output.display())))?;
    let tools = Tools::ensure(progress)?;
    let base = base::ensure(&tools, progress)?;
    let added = [
        ("usr/bin/cairnd", agent, recipe::EXECUTABLE),
        ("usr/share/cairn/images.tar", container_images(&base)?, files::PUBLIC),
    ];
    let digests = added.each_ref().map(|(path, content, _)| (path, Digest::of(content)));
    let inputs = Digest::of(format!("{base:?} {digests:?} {}", recipe::DISK.fingerprint()));

    let _lock = cache::lock(&cache::dir().join("assemble.lock")).context("cannot lock the cache")?;
    let rebuilt = stamp(&output, inputs).is_none_or(|now| fs::read(output.join(STAMP_FILE)).ok() != Some(now.into()));
    if rebuilt {
        progress("Assembling the image");
        assemble(&tools, &base, &added, &output).context("cannot assemble the image")?;
        files::write(&output.join(STAMP_FILE), stamp(&output, inputs).unwrap_or_default(), files::PUBLIC)?;
    }
    Ok(Built { disk: output.join(DISK_FILE), uki: output.join(UKI_FILE), rebuilt })
}

fn read_agent(path: &Path) -> Result<Vec<u8>> {
    let advice = "`make dist` builds one as build/dist/cairnd; name it with --agent";
    let agent = files::read(path, MAX_AGENT_BYTES).map_err(|error| Invalid(format!("{error:#}; {advice}")))?;
    checks::static_program(&agent)
        .map_err(|cause| Invalid(format!("the agent {} {cause}; {advice}", path.display())))?;
    Ok(agent)
}

/// The only container images that a node has by itself.
fn container_images(base: &Path) -> Result<Vec<u8>> {
    let catatonit = fs::read(base.join("catatonit"))?;
    let pause = Image::new("cairn.invalid/pause:1", &["/pause", "-P"]).file("pause", catatonit, recipe::EXECUTABLE);
    // System pods mount the node's /usr here, which keeps their programs under dm-verity.
    let mut empty = Image::new("cairn.invalid/base:1", &[]).env("PATH=/usr/sbin:/usr/bin");
    empty = empty.folder("usr", 0o755).folder("tmp", 0o1777);
    for name in ["bin", "sbin", "lib", "lib64"] {
        empty = empty.symlink(name, &format!("usr/{name}"));
    }
    for path in ["etc/passwd", "etc/group", "etc/nsswitch.conf", "etc/protocols"] {
        empty = empty.file(path, fs::read(base.join("root").join(path))?, files::PUBLIC);
    }
    oci::archive(&[pause, empty])
}

/// Covers the outputs' sizes and times too, so that a file that was changed by hand is made again.
fn stamp(output: &Path, inputs: Digest) -> Option<String> {
    let state = |name| fs::metadata(output.join(name)).and_then(|file| Ok((file.len(), file.modified()?))).ok();
    Some(format!("{}\n", Digest::of(format!("{inputs} {:?} {:?}", state(DISK_FILE)?, state(UKI_FILE)?))))
}

fn assemble(tools: &Tools, base: &Path, added: &[(&str, Vec<u8>, u32)], output: &Path) -> Result<()> {
    checks::no_way_in(&base.join("root"))?;
    let (work, partial) = (cache::dir().join("assemble"), output.join(".partial"));
    cache::make_empty(&work)?;
    cache::make_empty(&partial)?;
    recipe::DISK.write_to(&work)?;
    for (path, content, mode) in added {
        files::write(&work.join("added").join(path), content, *mode)?;
    }
    program::output(tools.command(work.join("assemble"), &[&cache::dir(), &partial]).args([base, &work, &partial]))?;
    for name in [UKI_FILE, DISK_FILE] {
        fs::rename(partial.join(name), output.join(name))?;
    }
    fs::remove_dir(partial)?;
    Ok(fs::remove_dir_all(work)?)
}
