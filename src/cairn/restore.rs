//! `cairn restore`: an Init with a backup's PKI and a higher generation, and then the backup's data.

use std::collections::BTreeSet;
use std::error::Error as _;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyhow::{Context as _, Result, bail, ensure};
use cairn_api as api;
use cairn_api::node_client::NodeClient;
use cairn_attest::AttestationResult;
use cairn_channel::{self as channel, Error, Expect, Unreachable};
use cairn_model::changes::{self, Change};
use cairn_model::{CloudSpec, ClusterSpec, Invalid, MachineId, NodeId, Record, Role};
use clap::Args;
use futures::future::join_all;
use futures::{StreamExt, stream};
use prost::Message;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;
use tonic::transport::Channel;

use super::backup::{self, Backup};
use super::cluster::error_of;
use super::context::Context;
use super::direct;
use super::enrol::{Enrolled, Enrolment, Target};
use super::init::{self, Kubeconfig};
use super::output::Output;
use super::workspace::{CLUSTER_FILE, Founding, Owner, Workspace, cloud_images};

/// Parts that are read ahead of the node.
const READ_AHEAD: usize = 2;

#[derive(Args)]
pub struct Arguments {
    /// A file from `cairn backup`
    file: PathBuf,
    #[command(flatten)]
    target: Target,
    /// Go on although a control plane of the old cluster still answers
    #[arg(long)]
    force: bool,
}

struct Restore<'a> {
    arguments: &'a Arguments,
    workspace: &'a Workspace,
    owner: &'a Owner,
    backup: &'a Backup,
    removed: Vec<NodeId>,
}

pub async fn run(arguments: Arguments, context: &Context) -> Result<()> {
    let enrolment = Enrolment::open(&arguments.target, Role::ControlPlane, context)?;
    let Enrolment { workspace, owner, .. } = &enrolment;
    let mut spec = workspace.cluster()?.into_spec(&arguments.target.endpoint.host);
    let credential = init::cloud_credential(workspace, &spec)?;
    context.output.step(format_args!("Verifying {}", arguments.file.display()));
    let backup = Backup::verify(&arguments.file, &owner.secrets)?;
    check_spec(&spec, &backup.spec)?;
    cloud_images::pin(workspace, &mut spec, Some(&backup.spec), &context.output).await?;
    backup.warn_if_behind(context);
    let changes = Change::summary(changes::of_spec(&backup.spec, &spec)?);
    if !changes.is_empty() {
        let title = format!("The restored cluster follows {CLUSTER_FILE}, which differs from the backup:");
        context.output.note(super::policy::listed(&title, &changes).trim_end());
    }

    let removed = workspace.contacts()?.removed;
    let restore = Restore { arguments: &arguments, workspace, owner, backup: &backup, removed };
    let (kubeconfig, restore) = (Kubeconfig::default(), &restore);
    let start = async |mut client: NodeClient<Channel>, verdict: &AttestationResult| {
        let (plan, earlier) = (restore.plan(verdict.machine)?, workspace.contacts()?);
        let generation = restore.reserve(&mut client, verdict).await?;
        let request = init::request(&enrolment, &spec, credential.as_ref(), generation)?;
        let reply = client.init(api::InitRequest { restore: Some(plan), ..request }).await;
        // A refusal changes nothing on the node. After a broken connection there is no telling.
        if reply.as_ref().is_err_and(|status| status.source().is_none()) {
            workspace.set_generation(earlier.generation, earlier.founding)?;
        }
        let events = reply.map_err(error_of)?.into_inner();
        restore.retire_control_planes(verdict.node_id())?;
        let (kubeconfig, machine) = (&kubeconfig, verdict.machine);
        Ok(events.flat_map(move |event| {
            let progress = kubeconfig.take_from(event);
            let wanted = progress.as_ref().is_ok_and(|progress| progress.wants_backup).then(|| client.clone());
            let failure = stream::iter(wanted).filter_map(move |client| async move {
                restore.send(client, machine, &context.output).await.err().map(Err)
            });
            stream::iter([progress]).chain(failure).boxed_local()
        }))
    };
    let node = enrolment.run(start).await?;

    let (path, generation) = (kubeconfig.write(workspace)?, workspace.generation()?);
    let returning = restore.returning(node.machine).filter(|record| record.node.is_some());
    let workers: Vec<_> = returning.map(|record| &record.name).collect();
    let Enrolled { name, cluster_id, .. } = &node;
    let mut text = format!(
        "{name} is the control plane of {}, as it was at {}.\n\
         cluster ID  {cluster_id}\ngeneration  {generation}\nkubeconfig  {path}",
        spec.name,
        backup.time()
    );
    if !workers.is_empty() {
        text += &format!("\nWorkers in the backup: {}. `cairn node approve` lets them back in.", workers.len());
    }
    let mut value = serde_json::to_value(&node)?;
    value["kubeconfig"] = path.into();
    (value["generation"], value["workers"]) = (generation.into(), json!(workers));
    context.output.result(&value, text)
}

/// What the data and the surviving workers depend on.
fn check_spec(wanted: &ClusterSpec, stored: &ClusterSpec) -> Result<(), Invalid> {
    let settings = |ClusterSpec { ranges, kubernetes, cloud, .. }: &ClusterSpec| {
        [
            ("ranges.mesh", ranges.mesh.to_string()),
            ("ranges.pods", ranges.pods.to_string()),
            ("ranges.services", ranges.services.to_string()),
            ("kubernetes.version", kubernetes.version.trim_start_matches('v').to_owned()),
            ("the place in [cloud]", cloud.as_ref().map_or("none".into(), CloudSpec::place)),
        ]
    };
    match settings(wanted).into_iter().zip(settings(stored)).find(|(wanted, stored)| wanted != stored) {
        Some(((key, wanted), (_, stored))) => {
            Err(Invalid(format!("{key} is {stored} in the backup, and {wanted} in {CLUSTER_FILE}; correct that file")))
        }
        None => Ok(()),
    }
}

impl Restore<'_> {
    /// A worker whose `machine` becomes the control plane is gone.
    fn returning(&self, machine: MachineId) -> impl Iterator<Item = &Record> {
        self.backup.records.iter().filter(move |record| {
            let is_replaced = record.node.as_ref().is_some_and(|node| node.machine == machine);
            record.outlives_restore() && !self.removed.contains(&record.id) && !is_replaced
        })
    }

    fn plan(&self, machine: MachineId) -> Result<api::RestorePlan> {
        let returning = || self.returning(machine);
        let taken: BTreeSet<_> = returning().map(|record| record.addresses.mesh).collect();
        let mut slots = (0..).map_while(|slot| self.backup.spec.ranges.addresses(slot));
        let slot = slots.position(|addresses| !taken.contains(&addresses.mesh)).context("the ranges are full")?;
        Ok(api::RestorePlan {
            backup: self.backup.id.to_string(),
            pki: self.backup.header.pki.clone(),
            taken_names: returning().map(|record| record.name.to_string()).collect(),
            taken_provider_ids: returning().filter_map(Record::provider_id).map(ToString::to_string).collect(),
            slot: slot.try_into()?,
        })
    }

    /// The generation for this node. A new one is in the workspace before any node sees it.
    async fn reserve(&self, client: &mut NodeClient<Channel>, verdict: &AttestationResult) -> Result<u32, Error> {
        let (workspace, machine, backup) = (self.workspace, verdict.machine, Some(self.backup.id));
        let (current, founding) = (workspace.generation()?, workspace.contacts()?.founding);
        // A node with an identity takes no new join bundle. It knows whether this restore gave it the one that it has.
        if verdict.identity.is_some() {
            return Ok(current);
        }
        if founding.as_ref().is_some_and(|begun| (begun.machine, begun.backup) == (machine, backup)) {
            let node = direct::reply(client.describe(api::DescribeRequest {})).await?;
            if node.node_state() == api::NodeState::Starting {
                return Err(Unreachable("the node is still starting".into()).into());
            }
            // On a blank disk the restore begins again. The host may have kept the disk of the first attempt.
            if node.deed.is_some() {
                return Ok(current);
            }
        }
        if !self.arguments.force {
            self.check_old_cluster_is_gone(founding).await?;
        }
        let generation = current.max(self.backup.header.generation).checked_add(1).context("no generation is left")?;
        let endpoint = self.arguments.target.endpoint.clone();
        workspace.set_generation(Some(generation), Some(Founding { machine, endpoint, backup }))?;
        Ok(generation)
    }

    async fn check_old_cluster_is_gone(&self, founding: Option<Founding>) -> Result<()> {
        let planes = self.workspace.control_planes()?.into_iter().map(|contact| contact.endpoint);
        let known: Vec<_> = planes.chain(founding.map(|begun| begun.endpoint)).collect();
        let dial = |endpoint| channel::dial_member(endpoint, &self.owner.credentials, Expect::ControlPlane);
        let answers = join_all(known.iter().map(dial)).await;
        if let Some((endpoint, _)) = known.iter().zip(answers).find(|(_, answer)| answer.is_ok()) {
            bail!(
                "a control plane of this cluster still answers at {endpoint}, and a restore would make a second \
                 cluster beside it; power it off, or add --force"
            );
        }
        Ok(())
    }

    /// So that no command asks them any more, and `cairn recover` does not unlock them.
    fn retire_control_planes(&self, new: NodeId) -> Result<()> {
        // After the restore has ended, the workspace's control planes are the new ones.
        if self.workspace.contacts()?.founding.is_none() {
            return Ok(());
        }
        let known = self.workspace.control_planes()?.into_iter();
        let stored = self.backup.records.iter().filter(|record| record.is_control_plane());
        let old = known.map(|contact| contact.id).chain(stored.map(|record| record.id));
        old.filter(|id| *id != new).try_for_each(|id| self.workspace.forget(id))
    }

    async fn send(&self, mut client: NodeClient<Channel>, machine: MachineId, output: &Output) -> Result<(), Status> {
        let returning: BTreeSet<_> = self.returning(machine).map(|record| record.id.to_string()).collect();
        let nodes = self.backup.records.iter().filter(|record| record.node.is_some());
        let departed = nodes.filter(|record| !returning.contains(&record.id.to_string()));
        let departed_names = departed.map(|record| record.name.to_string()).collect();
        let (path, secrets, id) = (self.arguments.file.clone(), self.owner.secrets.clone(), self.backup.id);
        let read = move |requests: &mpsc::Sender<_>| {
            let mut reader = backup::open(&path, &secrets)?;
            let mut request = api::RestoreRequest { backup: id.to_string(), departed_names, part: None };
            loop {
                let mut part = api::BackupPart { header: None, ..reader.read()? };
                let last = part.last;
                ensure!(!last || reader.id() == id, "it has changed since it was verified");
                part.records.retain(|record| returning.contains(&record.id));
                request.part = Some(part);
                if requests.blocking_send(std::mem::take(&mut request)).is_err() || last {
                    return anyhow::Ok(());
                }
            }
        };
        let (requests, queue) = mpsc::channel::<api::RestoreRequest>(READ_AHEAD);
        let (report, mut reported) = oneshot::channel();
        // The report comes before the queue closes, and so before the node answers.
        std::thread::spawn(move || report.send(read(&requests)));
        let sent = Arc::new(AtomicUsize::new(0));
        let counter = sent.clone();
        let parts = ReceiverStream::new(queue).inspect(move |request| {
            counter.fetch_add(request.encoded_len(), Ordering::Relaxed);
        });
        let news = || format!("Sent {} KiB so far", sent.load(Ordering::Relaxed) >> 10);
        let outcome = output.with_news(news, client.restore(parts)).await;
        if let Err(status) = &outcome {
            // The command tries again after most causes, and would not show them.
            output.step(format_args!("The node did not take the data: {}", api::explain(status)));
        }
        outcome.map(drop).map_err(|status| match reported.try_recv() {
            Ok(Err(error)) => {
                Status::invalid_argument(format!("cannot use {}: {error:#}", self.arguments.file.display()))
            }
            _ => status,
        })
    }
}
