//! From an empty folder to a cluster that serves. Each step is skipped once it is done.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_attest::AcceptedImage;
use cairn_model::{Digest, ImageMeasurements, Invalid, Role, Unlock};
use cairn_os::files;
use serde::Deserialize;

use super::accelerator::Accelerator;
use super::control::Tether;
use super::form::form;
use super::{Cairn, Cluster, Node, Progress, Size, machine, power};
use crate::tools::Tools;
use crate::{cache, readiness};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Without a count, a new cluster gets one node of the role and an existing one keeps what it has.
    pub control_planes: Option<u8>,
    pub workers: Option<u8>,
    /// Without it, a new cluster builds one.
    pub image: Option<PathBuf>,
    /// For a new cluster. Without it, workers boot the same image.
    pub worker_image: Option<PathBuf>,
    pub online: bool,
    /// For a new cluster. Without it, the TPMs.
    pub unlock: Option<Unlock>,
    /// For nodes that do not exist yet.
    pub size: Size,
}

/// Makes or resumes the cluster. If that fails, or is interrupted, a cluster that was not running is powered off.
pub async fn up(cairn: &Cairn, workspace: &Path, options: &Options, progress: Progress<'_>) -> Result<Cluster> {
    let (mut cluster, _lock) = prepare(cairn, workspace, options, progress).await?;
    super::ranges::check(cluster.workspace())?;
    let accelerator = Accelerator::choose(&Tools::ensure(progress)?, progress)?;
    let tether = Tether::start(cairn, &cluster).await?;
    let outcome = power::unless_interrupted(async {
        let mut watch = power::boot(&cluster, &cluster.plan.nodes, accelerator, progress).await?;
        tokio::select! {
            Err(failure) = watch.until_failure() => Err(failure),
            outcome = form(cairn, &mut cluster, progress) => outcome,
        }
    });
    let outcome = outcome.await;
    tether.settle(&cluster, outcome).await?;
    Ok(cluster)
}

/// Makes the workspace and the machines, and powers nothing on. The file is the cluster's lock.
pub async fn prepare(
    cairn: &Cairn,
    workspace: &Path,
    options: &Options,
    progress: Progress<'_>,
) -> Result<(Cluster, File)> {
    let existing = Cluster::find(workspace)?;
    if existing.is_none() {
        Cluster::check_vacant(workspace)?;
    }
    let mut image = match &options.image {
        Some(path) => Some(disk_image(cairn, workspace, path).await?),
        None => None,
    };
    let worker_image = match &options.worker_image {
        Some(path) => Some(disk_image(cairn, workspace, path).await?),
        None => None,
    };
    // The memory and disk that seem to be lacking may be those that this cluster has.
    readiness::require_for_clusters(workspace, &|warning| {
        if existing.is_none() {
            progress(warning);
        }
    })?;
    if image.is_none() && existing.as_ref().is_none_or(|cluster| cluster.plan.image.is_none()) {
        let folder = cache::dir().join("image");
        cairn.run(workspace, &[&"image", &"build", &"--output", &folder], progress).await?;
        image = Some(disk_image(cairn, workspace, &folder).await?);
    }
    let tools = Tools::ensure(progress)?;
    let accelerator = Accelerator::choose(&tools, progress)?;

    let mut cluster = existing.map_or_else(|| Cluster::create(workspace, options.online), Ok)?;
    let lock = cluster.lock()?;
    check_unchanged(&cluster, options, [&image, &worker_image].map(|image| Some(image.as_ref()?.1.uki)))?;
    let new_nodes = missing_nodes(&cluster.plan.nodes, options)?;
    if let Some((file, measurements)) = image.filter(|_| cluster.plan.image.is_none()) {
        progress(&format!("Copying the image into {}", cluster.folder().display()));
        machine::copy_image(&tools, &cluster, &file, &cluster.image())?;
        if let Some((file, measurements)) = worker_image {
            machine::copy_image(&tools, &cluster, &file, &cluster.worker_image())?;
            cluster.plan.worker_image = Some(measurements);
        }
        cluster.plan.image = Some(measurements.uki);
        cluster.save()?;
    }
    for node in new_nodes {
        let node = Node { port: cluster.unused_port()?, ..node };
        progress(&format!("Making the disks and the TPM of {}", node.name()));
        let made = machine::create(&tools, &cluster, &node, options.size, accelerator);
        made.with_context(|| format!("cannot make {}", node.name()))?;
        // A node enters the plan only when it is whole, and the first one brings the CA that the policy needs.
        if cluster.plan.nodes.is_empty() {
            new_workspace(cairn, &mut cluster, options.unlock.unwrap_or(Unlock::Tpm), progress).await?;
        }
        let config = cluster.node_folder(&node).join(machine::CONFIG);
        cairn
            .run(cluster.workspace(), &[&"config", &"node", &"--name", &node.name(), &"--output", &config], progress)
            .await?;
        cairn.run(cluster.workspace(), &[&"config", &"check", &config], progress).await?;
        cluster.plan.nodes.push(node);
        cluster.save()?;
    }
    Ok((cluster, lock))
}

/// The image's file, and what it measures as.
async fn disk_image(cairn: &Cairn, workspace: &Path, path: &Path) -> Result<(PathBuf, ImageMeasurements)> {
    #[derive(Deserialize)]
    struct Measured {
        file: PathBuf,
        measurements: ImageMeasurements,
    }

    let measured = cairn.run(workspace, &[&"image", &"measure", &std::path::absolute(path)?], &|_| ()).await?;
    let Measured { file, measurements } = serde_json::from_value(measured)?;
    if measurements.loader.is_none() {
        let file = file.display();
        return Err(Invalid(format!("{file} has no boot loader; give the disk image, cairn.raw, or its folder")).into());
    }
    Ok((file, measurements))
}

fn check_unchanged(cluster: &Cluster, options: &Options, [image, workers]: [Option<Digest>; 2]) -> Result<(), Invalid> {
    let planned = cluster.plan.worker_image.as_ref().map(|image| image.uki);
    let difference = if cluster.plan.image.zip(image).is_some_and(|(ours, given)| ours != given) {
        "from another image"
    } else if cluster.plan.image.is_some() && workers.is_some() && workers != planned {
        "without this --worker-image"
    } else if options.online && !cluster.plan.online {
        "without --online"
    } else {
        return Ok(());
    };
    let workspace = cluster.workspace().display();
    Err(Invalid(format!("the cluster in {workspace} was made {difference}; remove it first with `cairn local down`")))
}

/// Control planes come first.
fn missing_nodes(nodes: &[Node], options: &Options) -> Result<Vec<Node>, Invalid> {
    let mut missing = Vec::new();
    for (role, wanted) in [(Role::ControlPlane, options.control_planes), (Role::Worker, options.workers)] {
        let present = nodes.iter().filter(|node| node.role == role).count();
        let formed = nodes.iter().any(|node| node.member);
        let wanted = wanted.map_or(if formed { present } else { present.max(1) }, usize::from);
        if wanted < present {
            return Err(Invalid(format!(
                "the cluster has {present} {role} nodes, and `up` only adds; remove it first with `cairn local down`"
            )));
        }
        missing.extend(Node::all_possible().filter(|node| node.role == role).take(wanted).skip(present));
    }
    Ok(missing)
}

async fn new_workspace(cairn: &Cairn, cluster: &mut Cluster, unlock: Unlock, progress: Progress<'_>) -> Result<()> {
    progress("Making the cluster's secrets and policy");
    cluster.claim_workspace_files()?;
    let (workspace, image, ca) = (cluster.workspace(), cluster.image(), machine::endorsement_ca(cluster));
    let api = format!("127.0.0.1:{}", cluster.plan.api_port);
    let unlock = unlock.as_str();
    let new: &[&dyn AsRef<OsStr>] =
        &[&"new", &"local", &"--image", &image, &"--endpoint", &api, &"--endorsement-ca", &ca, &"--unlock", &unlock];
    cairn.run(workspace, new, progress).await?;
    if let Some(image) = cluster.plan.worker_image.clone().filter(|image| Some(image.uki) != cluster.plan.image) {
        let file = workspace.join("policy.toml");
        let entry = BTreeMap::from([("images", [AcceptedImage { control_plane: false, ..AcceptedImage::new(image) }])]);
        // Appended, to keep the file's comments.
        let policy = format!("{}\n{}", fs::read_to_string(&file)?, toml::to_string(&entry)?);
        files::write(&file, policy, files::PUBLIC)?;
    }
    cairn.run(workspace, &[&"config", &"check", &workspace.join("cluster.toml")], progress).await.map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn missing(nodes: &[Node], control_planes: Option<u8>, workers: Option<u8>) -> Result<Vec<String>, Invalid> {
        let options = Options { control_planes, workers, ..Options::default() };
        Ok(missing_nodes(nodes, &options)?.iter().map(Node::name).collect())
    }

    #[test]
    fn up_adds_nodes_and_never_takes_one_away() {
        assert_eq!(missing(&[], None, None).unwrap(), ["control-plane-1", "worker-1"]);
        let nodes = [Node { member: true, ..Node::new(Role::ControlPlane, 1) }, Node::new(Role::Worker, 1)];
        assert!(missing(&nodes[..1], None, None).unwrap().is_empty());
        assert_eq!(missing(&nodes, Some(3), Some(2)).unwrap(), ["control-plane-2", "control-plane-3", "worker-2"]);
        assert!(missing(&nodes, None, Some(0)).is_err());
    }
}
