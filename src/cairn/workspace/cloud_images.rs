//! `cloud-images.toml`: the digest that each tag of the cloud's controllers had when it was first looked up.

use anyhow::{Context as _, Result};
use cairn_cloud::image_registry;
use cairn_model::{ClusterFile, ClusterSpec, ImageName, text};
use cairn_os::files;
use serde::{Deserialize, Serialize};

use super::{CLUSTER_FILE, Workspace};
use crate::input::read_if_present;
use crate::output::Output;

const FILE: &str = "cloud-images.toml";
const HEADER: &str =
    "# Written by `cairn`: the digest that each tag had when it was looked up. Keep it with cluster.toml.";

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Recorded {
    images: Vec<ImageName>,
}

/// Gives each image in `spec` a digest, for an Init or a restore.
///
/// It asks a registry only about a tag that neither the workspace nor the backup's specification has a digest for.
pub async fn pin(
    workspace: &Workspace,
    spec: &mut ClusterSpec,
    backup: Option<&ClusterSpec>,
    output: &Output,
) -> Result<()> {
    let Some(cloud) = &mut spec.cloud else { return Ok(()) };
    // As written, since what `recall` filled in may be for another version of Kubernetes.
    cloud.images = workspace.cluster_alone()?.cloud.map(|written| written.images).unwrap_or_default();
    let recorded = load(workspace)?;
    let mut known = recorded.clone();
    if let Some(stored) = backup.and_then(|backup| backup.cloud.as_ref()) {
        known.extend(stored.controllers().into_iter().filter_map(|it| stored.pinned_image(it).ok()?.parse().ok()));
    }
    let mut images = Vec::new();
    for controller in cloud.controllers() {
        let mut image = cloud.image(controller, &spec.kubernetes)?;
        if image.digest.is_some() {
            continue;
        }
        image.digest =
            known.iter().find(|it| it.is_in_repository_of(&image) && it.tag == image.tag).and_then(|it| it.digest);
        if image.digest.is_none() {
            output.step(format_args!("Looking up {image}"));
            let advice =
                format!("reach its registry, or write {} as NAME@sha256:DIGEST in {CLUSTER_FILE}", controller.key());
            let found = image_registry::digest_of(&image, &spec.settings).await;
            image.digest = Some(found.with_context(|| format!("cannot look up the digest of {image}; {advice}"))?);
            output.note(format_args!("{} is {image}", controller.key()));
        }
        cloud.images.set(controller, &image);
        images.push(image);
    }
    if images != recorded {
        let text = format!("{HEADER}\n{}", toml::to_string_pretty(&Recorded { images })?);
        files::write(&workspace.path(FILE), text, files::PUBLIC)?;
    }
    Ok(())
}

/// Gives `file` the digests that the running cluster was given. It asks no registry.
pub fn recall(workspace: &Workspace, file: &mut ClusterFile) -> Result<()> {
    let Some(cloud) = &mut file.cloud else { return Ok(()) };
    let recorded = load(workspace)?;
    for controller in cloud.controllers() {
        let Ok(image) = cloud.image(controller, &file.kubernetes) else { continue };
        // An upgrade of Kubernetes changes the default tag, and not what is installed.
        let is_default = cloud.images.get(controller).is_none();
        let is_it = |it: &&ImageName| it.is_in_repository_of(&image) && (is_default || it.tag == image.tag);
        if let Some(pinned) = recorded.iter().find(is_it).filter(|_| image.digest.is_none()) {
            cloud.images.set(controller, pinned);
        }
    }
    Ok(())
}

fn load(workspace: &Workspace) -> Result<Vec<ImageName>> {
    let recorded: Recorded = read_if_present(&workspace.path(FILE), text::parse_toml)?.unwrap_or_default();
    Ok(recorded.images)
}
