//! The owner's arguments for the control plane's programs.

use std::path::PathBuf;

use anyhow::Result;
use cairn_model::settings::{ADMISSION_PLUGINS, FEATURE_GATES, OIDC_CA_FILE};
use cairn_model::{Digest, Settings};
use cairn_os::files;

use super::Paths;

/// Adds the owner's to the API server's `flags`. No name comes twice, since kubeadm would pass on both.
pub fn extend<'a>(flags: &mut Vec<(&'a str, String)>, paths: &Paths, settings: &'a Settings) {
    for (name, value) in &settings.api_server_args {
        match flags.iter().position(|(own, _)| *own == name.as_str()) {
            Some(index) if name == ADMISSION_PLUGINS => flags[index].1.push_str(&format!(",{value}")),
            // Cairn's own value wins.
            Some(_) => {}
            None if name == OIDC_CA_FILE => {
                flags.push((OIDC_CA_FILE, oidc_ca(paths, settings.files.get(value)).display().to_string()));
            }
            None => flags.push((name.as_str(), value.clone())),
        }
    }
}

/// Most features need the controller manager or the scheduler too.
pub(super) fn for_controllers(settings: &Settings) -> Option<(&str, &str)> {
    settings.api_server_args.get(FEATURE_GATES).map(|gates| (FEATURE_GATES, gates.as_str()))
}

/// Writes the files that the arguments name.
pub(super) fn write_files(paths: &Paths, settings: &Settings) -> Result<()> {
    let Some(name) = settings.api_server_args.get(OIDC_CA_FILE) else { return Ok(()) };
    let certificates = settings.files.get(name);
    files::write(&oidc_ca(paths, certificates), certificates, files::PUBLIC)
}

/// Named by its content, so that another CA makes another argument, and the API server starts again.
fn oidc_ca(paths: &Paths, certificates: &str) -> PathBuf {
    paths.control_plane().join(format!("oidc-{}.crt", Digest::of(certificates)))
}
