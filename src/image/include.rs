//! Writes the mkosi include that makes someone else's systemd image a node.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use cairn_model::Invalid;
use cairn_os::files;

use crate::agent::Agent;
use crate::base::Base;
use crate::overlay::Overlay;
use crate::pins::Fetcher;
use crate::platform::Kernel;
use crate::programs::{Choice, Programs};
use crate::sbom::Sbom;
use crate::tools::Tools;
use crate::{readiness, recipe, tree};

const MODULES: &str = include_str!("../../initramfs/root-modules");
const SYSCTLS: &str = include_str!("../../initramfs/sysctls");

/// `output` appears whole or not at all. A folder with something in it is never replaced.
pub fn write(agent: Option<&Path>, choice: &Choice, output: &Path, progress: &dyn Fn(&str)) -> Result<()> {
    let output = std::path::absolute(output)?;
    if output.exists() && !fs::read_dir(&output).is_ok_and(|mut entries| entries.next().is_none()) {
        bail!(Invalid(format!("{} exists; remove it first, or name another folder with --output", output.display())));
    }
    let found = Agent::find(agent, false)?;
    let mut programs = Programs::choose(choice)?;
    readiness::require_for_images(found.is_none(), progress)?;
    let parent = output.parent().unwrap_or(&output);
    let partial = fs::create_dir_all(parent).and_then(|()| tempfile::tempdir_in(parent));
    let partial = partial.map_err(|error| Invalid(format!("cannot make {}: {error}", output.display())))?;

    let fetcher = Fetcher { locked: false, progress };
    let agent = found.map_or_else(|| Agent::compile(fetcher), Ok)?;
    let base = Base::ensure(&Tools::fetch(fetcher)?, fetcher, Kernel::Stable)?;
    let mut overlay = Overlay::on(base.root());
    let stated = programs.add_to(&mut overlay, &mut Sbom::default(), fetcher)?;
    overlay.put("usr/bin/cairnd", agent.bytes, recipe::EXECUTABLE);
    overlay.put("usr/lib/modules-load.d/cairn.conf", MODULES, files::PUBLIC);
    overlay.put("usr/lib/sysctl.d/50-cairn.conf", SYSCTLS, files::PUBLIC);
    overlay.put("usr/share/cairn/images.tar", base.container_images()?, files::PUBLIC);
    overlay.put("usr/share/cairn/os-release", stated.to_os_release(), files::PUBLIC);

    recipe::write(recipe::INCLUDE, partial.path())?;
    overlay.write_to(&partial.path().join("mkosi.extra"))?;
    // mkosi gives their modes to the image's `/usr` and its folders, so the user's umask must not show.
    let folders = tree::list(partial.path())?.into_iter().filter(|(_, found)| found.is_dir()).map(|(path, _)| path);
    for folder in folders.chain([PathBuf::new()]) {
        fs::set_permissions(partial.path().join(folder), Permissions::from_mode(0o755))?;
    }
    fs::rename(partial.path(), &output).with_context(|| format!("cannot make {}", output.display()))
}
