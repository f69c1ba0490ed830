//! `cairn apply`: makes a running cluster what the workspace's `cluster.toml` and `policy.toml` say.

use std::io::{self, IsTerminal};
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use cairn_api::specification_client::SpecificationClient;
use cairn_api::{self as api, GetSpecProgressResponse as Progress};
use cairn_channel::Error;
use cairn_model::changes::Change;
use cairn_model::text::some_of;
use cairn_model::{ClusterFile, Host};
use clap::Args;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::cluster::Cluster;
use super::context::Context;
use super::output::known;
use super::policy::{self, listed};
use super::workspace::{CLUSTER_FILE, POLICY_FILE};

const POLL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Arguments {
    /// Show the difference and make the checks, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask, even on a terminal
    #[arg(long, short)]
    yes: bool,
    /// How long to wait until the change is in force on the running nodes
    #[arg(long, value_name = "SECONDS", default_value_t = 2700)]
    timeout: u32,
}

pub async fn run(Arguments { dry_run, yes, timeout }: Arguments, context: &Context) -> Result<()> {
    let (cluster, output) = (Cluster::open(context)?, &context.output);
    // Each file is read once, so that what is shown is what is sent.
    let (file, wanted_policy) = (cluster.workspace.cluster()?, cluster.workspace.policy()?);
    let trial = trial(file);

    let deadline = Instant::now() + Duration::from_secs(timeout.into());
    if !dry_run {
        await_earlier_trial(&cluster, deadline, context).await?;
    }
    let planned = send(&cluster, &trial).await?;
    let checked = policy::send(&cluster, &wanted_policy, true).await?;
    policy::warn(&checked, context);
    let changed = checked.changed || !planned.changes.is_empty();
    let of_cluster: Vec<Change> = planned.changes.into_iter().map(Into::into).collect();
    let of_policy: Vec<Change> = checked.changes.into_iter().map(Into::into).collect();
    let result = |progress: &Progress| {
        let Progress { waiting, faults, down, unapplied, failure, went_back, .. } = progress;
        json!({
            "changed": changed, "dry_run": dry_run, "cluster": of_cluster, "policy": of_policy,
            "waiting": waiting, "faults": faults, "down": down,
            "unapplied": known(unapplied), "failure": known(failure), "went_back": went_back,
        })
    };
    let difference = listed(CLUSTER_FILE, &of_cluster) + &listed(POLICY_FILE, &of_policy);
    if dry_run {
        let end = if changed { "Nothing was changed." } else { "The cluster has these files already." };
        return output.result(&result(&Progress::default()), difference + end);
    }
    if changed {
        output.note(difference.trim_end());
        ensure!(yes || is_confirmed(context)?, "nothing was changed; answer yes, or give --yes, to go ahead");
    }

    // The time that the owner took to answer does not count.
    let deadline = Instant::now() + Duration::from_secs(timeout.into());
    if checked.changed {
        policy::send(&cluster, &wanted_policy, false).await?;
    }
    // With no difference too, since that resumes what an earlier run began.
    let request = api::ApplySpecRequest { dry_run: false, replaces: planned.version, ..trial.clone() };
    let sent = send(&cluster, &request).await;
    let sent = if checked.changed { sent.context("only the policy is known to have changed") } else { Ok(sent?) };
    let progress = wait(&cluster, sent?.version, deadline, context).await;
    let progress = progress.context("the cluster has taken the change, but cannot say how far it is")?;
    output.conclude(result(&progress), summary(&progress, changed), check(&progress))?;
    // The news of a failure lasts only until the next change.
    let is_kept = send(&cluster, &trial).await?.changes.is_empty();
    ensure!(is_kept, "someone else has changed the cluster meanwhile; run the command again");
    Ok(())
}

/// The request that asks how a file differs from the cluster's specification.
pub fn trial(file: ClusterFile) -> api::ApplySpecRequest {
    let keep_endpoint = file.endpoint.is_none();
    let spec = file.into_spec(&Host::Ip(Ipv4Addr::LOCALHOST.into()));
    api::ApplySpecRequest { spec: Some((&spec).into()), keep_endpoint, dry_run: true, replaces: 0 }
}

pub async fn send(cluster: &Cluster, request: &api::ApplySpecRequest) -> Result<api::ApplySpecResponse, Error> {
    cluster.call(SpecificationClient::new, async |mut it| it.apply_spec(request.clone()).await).await
}

fn is_confirmed(context: &Context) -> Result<bool> {
    if !(io::stdin().is_terminal() && io::stderr().is_terminal()) {
        return Ok(true);
    }
    context.output.note("Apply this? [y/N]");
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(["y", "yes"].contains(&answer.trim().to_ascii_lowercase().as_str()))
}

async fn progress(cluster: &Cluster, version: u64) -> Result<Progress, Error> {
    let request = api::SpecProgressRequest { version };
    cluster.call(SpecificationClient::new, async |mut it| it.get_spec_progress(request).await).await
}

/// Its end decides what the difference is.
async fn await_earlier_trial(cluster: &Cluster, deadline: Instant, context: &Context) -> Result<()> {
    let mut shown = String::new();
    // No node has this version, so Kubernetes is not asked.
    while progress(cluster, u64::MAX).await?.on_trial {
        ensure!(
            Instant::now() < deadline,
            "nothing was sent, since an earlier change is still on trial; run this again"
        );
        context.output.step_if_new(&mut shown, "Waiting until the trial of an earlier change has ended".into());
        sleep(POLL).await;
    }
    Ok(())
}

/// After a failed trial, it waits for the way back.
async fn wait(cluster: &Cluster, version: u64, deadline: Instant, context: &Context) -> Result<Progress> {
    let (mut shown, mut since) = (String::new(), Instant::now());
    loop {
        let progress = progress(cluster, version).await?;
        let Some(step) = next_step(&progress) else { return Ok(progress) };
        if step != shown {
            context.output.step(&step);
            (shown, since) = (step, Instant::now());
        }
        // What is left then are faults: of nodes, or of Kubernetes.
        let is_under_way = progress.on_trial || progress.waiting.len() > progress.faults.len();
        let is_stuck = !is_under_way && since.elapsed().as_secs() > progress.patience_seconds;
        if is_stuck || Instant::now() >= deadline {
            return Ok(progress);
        }
        sleep(POLL).await;
    }
}

/// What there still is to wait for.
fn next_step(progress: &Progress) -> Option<String> {
    let Progress { waiting, failure, went_back, trying, on_trial, faults, unapplied, .. } = progress;
    match (on_trial, went_back) {
        (true, _) if trying.is_empty() => Some("Trying the change".into()),
        (true, _) => Some(format!("Trying the change on {}", some_of(trying))),
        (_, true) => (!waiting.is_empty()).then(|| format!("It failed, and {} must go back", some_of(waiting))),
        _ if !failure.is_empty() => None,
        _ if !waiting.is_empty() => {
            let cause = faults.first_key_value().map(|(name, cause)| format!(" ({name}: {cause})"));
            Some(format!("Waiting for {}{}", some_of(waiting), cause.unwrap_or_default()))
        }
        _ => (!unapplied.is_empty()).then(|| format!("Waiting for Kubernetes: {unapplied}")),
    }
}

fn summary(progress: &Progress, changed: bool) -> String {
    let waiting = some_of(&progress.waiting);
    let mut text = match (progress.went_back, progress.waiting.is_empty()) {
        (true, true) => format!("The cluster is back on its earlier {CLUSTER_FILE}."),
        (true, false) => format!("The cluster goes back to its earlier {CLUSTER_FILE}. Not there yet: {waiting}."),
        (false, false) => format!("The change is not in force on {waiting}."),
        _ if check(progress).is_err() => "The change is not all in force.".into(),
        _ if changed => "The change is in force on every running node.".into(),
        _ => "The cluster has these files already.".into(),
    };
    if !progress.down.is_empty() {
        text += &format!("\nThese nodes are down, and catch up when they return: {}.", some_of(&progress.down));
    }
    text
}

/// Fails with the cause unless the change is in force.
fn check(progress: &Progress) -> Result<()> {
    let Progress { waiting, failure, went_back, on_trial, faults, unapplied, .. } = progress;
    let advice = format!("see `cairn logs`, correct {CLUSTER_FILE}, and run `cairn apply` again");
    ensure!(!went_back, "the change failed, and is taken back: {failure}; {advice}");
    ensure!(
        failure.is_empty(),
        "an API server did not come up with the new settings ({failure}), and keeps its earlier ones; {advice}"
    );
    if let Some((name, cause)) = faults.first_key_value().filter(|_| !on_trial) {
        bail!("{name}: {cause}; see `cairn status {name}`, mend that, and run `cairn apply` again");
    }
    ensure!(waiting.is_empty() && !on_trial, "the change goes on by itself; run `cairn apply` again to wait for it");
    ensure!(unapplied.is_empty(), "{unapplied}; the leader keeps trying, and `cairn apply` waits again");
    Ok(())
}
