//! Writes the mkosi include that makes someone else's systemd image a node.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use cairn_model::Invalid;
use cairn_os::files;

use super::agent::Agent;
use super::base::Base;
use super::build::{container_images, stated_components};
use super::overlay::Overlay;
use super::platform::Kernel;
use super::{kubernetes, recipe};
use crate::pins::Fetcher;
use crate::tools::Tools;
use crate::{readiness, tree};

const MODULES: &str = include_str!("../../initramfs/root-modules");

/// `output` appears whole or not at all. A folder with something in it is never replaced.
pub fn write(
    agent: Option<&Path>,
    own_kubernetes: Option<&Path>,
    output: &Path,
    progress: &dyn Fn(&str),
) -> Result<()> {
    let output = std::path::absolute(output)?;
    if output.exists() && !fs::read_dir(&output).is_ok_and(|mut entries| entries.next().is_none()) {
        let output = output.display();
        return Err(Invalid(format!("{output} exists; remove it first, or name another folder with --output")).into());
    }
    let found = Agent::find(agent, false)?;
    let own_kubernetes = own_kubernetes.map(kubernetes::Own::read).transpose()?;
    readiness::require_for_images(found.is_none(), progress)?;
    let parent = output.parent().unwrap_or(&output);
    let partial = fs::create_dir_all(parent).and_then(|()| tempfile::tempdir_in(parent));
    let partial = partial.map_err(|error| Invalid(format!("cannot make {}: {error}", output.display())))?;

    let fetcher = Fetcher { locked: false, progress };
    let agent = found.map_or_else(|| Agent::compile(fetcher), Ok)?;
    let base = Base::ensure(&Tools::fetch(fetcher)?, fetcher, Kernel::Stable)?;
    let mut overlay = Overlay::on(base.root());
    let programs = kubernetes::add(own_kubernetes, &mut overlay, fetcher)?;
    overlay.put("usr/bin/cairnd", agent.bytes, recipe::EXECUTABLE);
    // Not from the image's own packages, so that its version and digest are the stated ones.
    overlay.link("usr/bin/etcd", base.root().join("usr/bin/etcd"));
    overlay.put("usr/lib/modules-load.d/cairn.conf", MODULES, files::PUBLIC);
    overlay.put("usr/share/cairn/images.tar", container_images(&base.folder)?, files::PUBLIC);
    overlay.put("usr/share/cairn/os-release", stated_components(&base, programs.components)?, files::PUBLIC);

    recipe::INCLUDE.write_to(partial.path())?;
    overlay.write_to(&partial.path().join("mkosi.extra"))?;
    open_folders(partial.path())?;
    fs::rename(partial.path(), &output).with_context(|| format!("cannot make {}", output.display()))
}

/// mkosi gives their modes to the image's `/usr` and its folders, so the user's umask must not show.
fn open_folders(top: &Path) -> Result<()> {
    let folders = tree::list(top)?.into_iter().filter(|(_, found)| found.is_dir()).map(|(path, _)| top.join(path));
    for folder in folders.chain([top.into()]) {
        fs::set_permissions(folder, Permissions::from_mode(0o755))?;
    }
    Ok(())
}
