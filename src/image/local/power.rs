//! The commands for a cluster that exists.

use std::ffi::OsStr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use cairn_model::Invalid;
use serde_json::Value;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{Instant, sleep};

use super::console::Watch;
use super::control::{self, POLL, Request, Tether};
use super::{Accelerator, Cairn, Cluster, Node, Progress};
use crate::tools::Tools;

/// A node gives its pods time to end before it powers off.
const SHUTDOWN_TIME: Duration = Duration::from_secs(300);

/// Powers nodes on, and waits until their agents have addresses.
pub async fn start(cairn: &Cairn, cluster: &mut Cluster, nodes: &[Node], progress: Progress<'_>) -> Result<()> {
    let _lock = cluster.lock()?;
    boot(cairn, cluster, nodes, progress, async |_| Ok(())).await
}

/// Cuts the nodes' power.
pub async fn stop(cluster: &Cluster, nodes: &[Node]) -> Result<()> {
    for node in powered(cluster, nodes).await? {
        control::call(cluster, Request::PowerOff(node)).await?;
    }
    Ok(())
}

/// Presses the nodes' power buttons, and waits until they are off.
pub async fn shutdown(cluster: &Cluster, nodes: &[Node], progress: Progress<'_>) -> Result<()> {
    for node in powered(cluster, nodes).await? {
        progress(&format!("Pressing the power button of {}", node.name()));
        control::call(cluster, Request::PressButton(node)).await?;
    }
    let deadline = Instant::now() + SHUTDOWN_TIME;
    while let Some(node) = powered(cluster, nodes).await?.first() {
        if Instant::now() > deadline {
            let name = node.name();
            bail!("{name} is still on after {SHUTDOWN_TIME:?}; `cairn local stop {name}` cuts its power");
        }
        sleep(POLL).await;
    }
    Ok(())
}

/// Puts an OCI archive on every member that has power, and returns those.
pub async fn load(
    cairn: &Cairn,
    cluster: &Cluster,
    archive: &Path,
    progress: Progress<'_>,
) -> Result<(Vec<Node>, Value)> {
    if !archive.is_file() {
        return Err(Invalid(format!("there is no file {}; name an OCI archive", archive.display())).into());
    }
    on_members(cairn, cluster, "load", std::path::absolute(archive)?.as_os_str(), progress).await
}

/// Deletes a loaded image from every member that has power, and returns those.
pub async fn unload(cairn: &Cairn, cluster: &Cluster, image: &str, progress: Progress<'_>) -> Result<Vec<Node>> {
    on_members(cairn, cluster, "unload", image.as_ref(), progress).await.map(|(nodes, _)| nodes)
}

/// Runs `cairn node COMMAND ARGUMENT NODE...`. Returns those nodes, and its result.
async fn on_members(
    cairn: &Cairn,
    cluster: &Cluster,
    command: &str,
    argument: &OsStr,
    progress: Progress<'_>,
) -> Result<(Vec<Node>, Value)> {
    let mut nodes = powered(cluster, &cluster.plan.nodes).await?;
    nodes.retain(|node| node.member);
    if nodes.is_empty() {
        bail!("no member of the cluster is running; `cairn local up` starts them");
    }
    let endpoints: Vec<String> = nodes.iter().map(|node| node.endpoint().to_string()).collect();
    let mut arguments: Vec<&dyn AsRef<OsStr>> = vec![&"node", &command, &"--", &argument];
    arguments.extend(endpoints.iter().map(|endpoint| endpoint as &dyn AsRef<OsStr>));
    Ok((nodes, cairn.run(&cluster.workspace, &arguments, progress).await?))
}

/// Ends the cluster's processes and deletes what `up` made. Returns whether there was a cluster.
pub async fn down(workspace: &Path) -> Result<bool> {
    let Some(mut cluster) = Cluster::find(workspace)? else {
        Cluster::check_vacant(workspace).map_err(|_| {
            let (workspace, advice) = (workspace.display(), "name the cluster's folder with --workspace");
            Invalid(format!("`cairn local up` did not make {workspace}, so nothing in it was deleted; {advice}"))
        })?;
        return Ok(false);
    };
    let _lock = cluster.lock()?;
    control::end(&cluster).await?;
    cluster.delete().map(|()| true)
}

/// Powers nodes on, and once their agents have addresses does `work`, unless a node fails meanwhile.
pub(super) async fn boot(
    cairn: &Cairn,
    cluster: &mut Cluster,
    nodes: &[Node],
    progress: Progress<'_>,
    work: impl AsyncFnOnce(&mut Cluster) -> Result<()>,
) -> Result<()> {
    let accelerator = Accelerator::choose(&Tools::ensure(progress)?, progress)?;
    let how =
        if accelerator == Accelerator::Kvm { "with KVM" } else { "under emulation, since KVM does not work here" };
    let tether = Tether::start(cairn, cluster).await?;
    let booting = async {
        let running = powered(cluster, nodes).await?;
        let mut watch = Watch::new(cluster, nodes, &running, progress);
        for node in nodes.iter().filter(|node| !running.contains(node)) {
            progress(&format!("Powering on {} {how}", node.name()));
            control::call(cluster, Request::PowerOn(*node, accelerator)).await?;
        }
        watch.until_booted().await?;
        tokio::select! {
            // Work that is done already, as `start`'s is, wins.
            biased;
            outcome = work(cluster) => outcome,
            Err(failure) = watch.until_failure() => Err(failure),
        }
    };
    let outcome = unless_interrupted(booting).await;
    tether.settle(cluster, outcome).await
}

/// Turns a signal into an error, so that the command can wait for its children before it ends.
async fn unless_interrupted(work: impl Future<Output = Result<()>>) -> Result<()> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    tokio::select! {
        biased;
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("terminated")),
        outcome = work => outcome,
    }
}

async fn powered(cluster: &Cluster, nodes: &[Node]) -> Result<Vec<Node>> {
    let names = if control::is_running(cluster)? { control::call(cluster, Request::Status).await? } else { Vec::new() };
    Ok(nodes.iter().filter(|node| names.contains(&node.name())).copied().collect())
}
