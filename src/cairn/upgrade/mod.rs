//! `cairn upgrade`: moves the nodes to another image, in place. The cluster's own state says how far it has got.

mod node;
mod plan;
mod retire;
mod session;
mod skew;

use std::cell::Cell;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context as _, Result, bail, ensure};
use cairn_api::{self as api, field};
use cairn_image::measure;
use cairn_model::text::{one_line, some_of};
use cairn_model::{ClusterFile, Components, ImageMeasurements, ImagePrograms, Invalid, Role};
use cairn_slots::{self as slots, Payload};
use clap::Args;
use futures::StreamExt;
use plan::{Plan, Step};
use serde_json::json;
use session::Session;

use super::backup;
use super::context::Context;
use super::workspace::{CLUSTER_FILE, cloud_images, edit};

const BACKUPS: &str = "backups";
const KUBEADM_LIMIT: Duration = Duration::from_secs(900);

#[derive(Args)]
pub struct Arguments {
    /// The folder that `cairn image build` wrote, or its cairn.raw
    #[arg(required_unless_present_any = ["rollback", "retire"], conflicts_with_all = ["rollback", "retire"])]
    image: Option<PathBuf>,
    /// Undo the last upgrade: boot the image in each node's other slot
    #[arg(long, conflicts_with = "retire")]
    rollback: bool,
    /// Take this image out of the policy, the slots and the seals, once no node runs it
    #[arg(long, value_name = "NAME")]
    retire: Option<String>,
    /// Only the nodes of this role: worker or control-plane
    #[arg(long, conflicts_with = "retire")]
    role: Option<Role>,
    /// How many workers are upgraded at once
    #[arg(long, value_name = "N", default_value = "1")]
    max_unavailable: NonZeroUsize,
    /// Take no backup first, for a cluster that cannot make one
    #[arg(long, conflicts_with = "retire")]
    no_backup: bool,
    /// Print the plan, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// How long each drain may take
    #[arg(long, value_name = "SECONDS", default_value_t = 1800)]
    drain_timeout: u32,
    /// How long to wait for each node to come back
    #[arg(long, value_name = "SECONDS", default_value_t = 3600)]
    wait: u32,
}

struct Image {
    measurements: ImageMeasurements,
    programs: ImagePrograms,
    payload: Payload,
}

pub async fn run(arguments: Arguments, context: &Context) -> Result<()> {
    let session = Session::open(&arguments, context)?;
    let image = arguments.image.as_deref().map(|path| read_image(path, context)).transpose()?;
    let survey = session.survey().await?;
    if let Some(name) = &arguments.retire {
        return retire::run(&session, &survey, name).await;
    }
    let policy = session.cluster.workspace.policy()?;
    let plan = match &image {
        Some(image) => Plan::upgrade(&survey, policy, image, arguments.role)?,
        None => Plan::rollback(&survey, policy, arguments.role)?,
    };
    if let Some(image) = image.as_ref().filter(|_| arguments.role != Some(Role::Worker)) {
        skew::check_arguments(&session, &survey, &image.programs.kubernetes.version).await?;
    }
    session.preview(&plan.policy).await?;
    let mut value = plan.to_json();
    value["dry_run"] = arguments.dry_run.into();
    if arguments.dry_run {
        return context.output.result(&value, format_args!("{plan}Nothing was changed."));
    }
    context.output.step(plan.to_string().trim_end());

    if plan.steps.iter().any(Step::moves) && !arguments.no_backup {
        let backup = back_up(&session).await.context("no backup was taken; to go on without one, add --no-backup")?;
        value["backup"] = json!(backup.to_string_lossy());
    }
    session.save_policy(&plan.policy)?;
    session.send_policy(&plan.policy).await.context("policy.toml is not in force; `cairn policy apply` tries again")?;
    let payload = image.as_ref().map(|image| &image.payload);
    let (planes, workers): (Vec<&Step>, Vec<&Step>) =
        plan.steps.iter().partition(|step| step.node.record.is_control_plane());
    let move_one = async |step: &Step<'_>| {
        let moved = node::take_through(&session, step, payload).await;
        moved.with_context(|| format!("the rollout stopped at {}", step.node.record.name))
    };
    in_turns(planes.into_iter().map(&move_one), 1).await?;
    let has_new_planes = !arguments.rollback && arguments.role != Some(Role::Worker);
    let has_cloud = session.cluster.workspace.cluster_alone()?.cloud.is_some();
    let images = if has_new_planes && has_cloud { pinned_controllers(&session).await? } else { String::new() };
    settle_kubernetes(&session, images).await?;
    in_turns(workers.into_iter().map(&move_one), arguments.max_unavailable.get()).await?;

    if arguments.rollback && plan.steps.is_empty() {
        let none = format!("no node runs {} with an accepted image in its other slot", plan.image);
        bail!(Invalid(format!("there is nothing to roll back: {none}")));
    }
    let mut text = summary(&plan, &arguments);
    let left_behind = plan.left_behind();
    if !arguments.rollback && !left_behind.is_empty() {
        let survey = session.survey().await.context("the nodes have moved, but the cluster no longer answers")?;
        text += &retire::advice(&survey, &plan.policy, left_behind);
    }
    context.output.result(&value, text)?;
    let skipped: Vec<String> = plan.skipped.keys().cloned().collect();
    ensure!(skipped.is_empty(), "{} did not move; mend or remove each, and run this again", some_of(&skipped));
    Ok(())
}

fn summary(plan: &Plan, arguments: &Arguments) -> String {
    let other = if plan.skipped.is_empty() { "" } else { "other " };
    let nodes = match arguments.role {
        None => "nodes",
        Some(Role::Worker) => "workers",
        Some(Role::ControlPlane) => "control planes",
    };
    let state = if arguments.rollback { "are rolled back from" } else { "run" };
    format!("{}The {other}{nodes} {state} {}.\n", plan.omissions(), plan.image)
}

fn read_image(path: &Path, context: &Context) -> Result<Image> {
    context.output.step(format_args!("Measuring {}", path.display()));
    let measured = measure::measure(path)?;
    let foreign =
        || Invalid(format!("{} is no disk image from `cairn image build`; give its cairn.raw", path.display()));
    let root_hash = slots::root_hash(&measured.measurements.cmdline).ok_or_else(foreign)?;
    let payload = Payload::open(&measure::image_file(path)?, root_hash).with_context(foreign)?;
    let (kubernetes, etcd_version) = measured.kubernetes.zip(measured.etcd_version).ok_or_else(foreign)?;
    Ok(Image { programs: ImagePrograms { kubernetes, etcd_version }, measurements: measured.measurements, payload })
}

async fn back_up(session: &Session<'_>) -> Result<PathBuf> {
    let (cluster, time) = (&session.cluster, SystemTime::UNIX_EPOCH.elapsed()?.as_millis());
    let folder = cluster.workspace.path(BACKUPS);
    std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    let path = folder.join(format!("before-upgrade-{time}.backup"));
    backup::take(&path, &cluster.workspace, &session.owner, session.context).await?;
    session.context.output.step(format_args!("Backed up to {}", path.display()));
    Ok(path)
}

/// After a failure no move is begun, and those under way are finished.
async fn in_turns<F: Future<Output = Result<()>>>(moves: impl Iterator<Item = F>, at_once: usize) -> Result<()> {
    let failed = &Cell::new(false);
    let turns = moves.map(|one| async move {
        if failed.get() {
            return Ok(());
        }
        one.await.inspect_err(|_| failed.set(true))
    });
    let outcomes: Vec<Result<()>> = futures::stream::iter(turns).buffer_unordered(at_once).collect().await;
    outcomes.into_iter().collect()
}

/// The images of a cloud's controllers by digest, for a cluster that still has them by their tags.
async fn pinned_controllers(session: &Session<'_>) -> Result<String> {
    let workspace = &session.cluster.workspace;
    // The endpoint plays no part.
    let mut spec = workspace.cluster()?.into_spec(&"localhost".parse()?);
    if spec.cloud.as_ref().is_some_and(|cloud| cloud.check_pinned().is_err()) {
        cloud_images::pin(workspace, &mut spec, None, &session.context.output).await?;
    }
    Ok(spec.cloud.map(|cloud| toml::to_string(&cloud.images)).transpose()?.unwrap_or_default())
}

async fn settle_kubernetes(session: &Session<'_>, cloud_images: String) -> Result<()> {
    session.context.output.step("Settling the version of Kubernetes");
    let request = api::SettleKubernetesRequest { cloud_images };
    let settled =
        session.ask(KUBEADM_LIMIT, async |mut client| client.settle_kubernetes(request.clone()).await).await?;
    for object in &settled.kept_addons {
        session
            .context
            .output
            .note(format_args!("Not updated, to keep a change or deletion of yours: {}", one_line(object)));
    }
    let mut kubernetes = Components { version: settled.version, components: Default::default() };
    for (name, digest) in settled.components {
        kubernetes.components.insert(name, field("components", &digest)?);
    }
    let path = session.cluster.workspace.path(CLUSTER_FILE);
    if let Err(error) = edit(&path, ClusterFile::parse, |file| file.kubernetes.clone_from(&kubernetes)) {
        let version = &kubernetes.version;
        session.context.output.step(format_args!("warning: put Kubernetes {version} in cluster.toml: {error:#}"));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;

    #[derive(Default)]
    struct Nodes {
        down: Cell<usize>,
        most_down: Cell<usize>,
        ended: RefCell<Vec<usize>>,
    }

    impl Nodes {
        /// A move that fails is the quicker one.
        async fn move_one(&self, node: usize, fails: bool) -> Result<()> {
            self.down.set(self.down.get() + 1);
            self.most_down.set(self.most_down.get().max(self.down.get()));
            let pauses = if fails { 2 } else { 10 };
            for _ in 0..pauses {
                tokio::task::yield_now().await;
            }
            self.down.set(self.down.get() - 1);
            self.ended.borrow_mut().push(node);
            ensure!(!fails, "node {node} failed");
            Ok(())
        }
    }

    #[tokio::test]
    async fn as_many_nodes_move_at_once_as_may_be_unavailable() {
        for at_once in [1, 3] {
            let nodes = Nodes::default();
            in_turns((0..7).map(|node| nodes.move_one(node, false)), at_once).await.unwrap();
            assert_eq!((nodes.most_down.get(), nodes.ended.take().len()), (at_once, 7));
        }
    }

    #[tokio::test]
    async fn a_failure_lets_the_moves_under_way_finish_and_begins_no_other() {
        let nodes = Nodes::default();
        let error = in_turns((0..7).map(|node| nodes.move_one(node, node == 1)), 2).await.unwrap_err();
        assert_eq!(error.to_string(), "node 1 failed");
        assert_eq!(nodes.ended.take(), [1, 0]);
    }
}
