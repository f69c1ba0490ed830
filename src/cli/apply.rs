//! `cairn apply`: makes a running cluster what the workspace's `cluster.toml` and `policy.toml` say.

use std::io::{self, IsTerminal};
use std::net::Ipv4Addr;
use std::time::Duration;

use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::Context;
use super::cluster::{CALL_LIMIT, Cluster};
use super::policy::{self, some_of};
use super::workspace::{CLUSTER_FILE, POLICY_FILE};
use crate::channel::api::{self, specification_client::SpecificationClient};
use crate::model::Host;
use crate::model::changes::Change;

const POLL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Arguments {
    /// Show the difference and make the checks, but change nothing
    #[arg(long)]
    dry_run: bool,
    /// Do not ask, even on a terminal
    #[arg(long, short)]
    yes: bool,
    /// How long to wait until the running nodes have the change
    #[arg(long, value_name = "SECONDS", default_value_t = 900)]
    timeout: u32,
}

#[derive(Default, Serialize)]
struct Applied {
    changed: bool,
    dry_run: bool,
    cluster: Vec<Change>,
    policy: Vec<Change>,
    /// The nodes that run, and lack the change.
    waiting: Vec<String>,
    /// Those that get it when they return.
    down: Vec<String>,
    failure: Option<String>,
}

pub async fn run(Arguments { dry_run, yes, timeout }: Arguments, context: &Context) -> Result<()> {
    let (cluster, output) = (Cluster::open(context)?, &context.output);
    // Each file is read once, so that what is shown is what is sent.
    let (file, wanted_policy) = (cluster.workspace.cluster()?, cluster.workspace.policy()?);
    let keep_endpoint = file.endpoint.is_none();
    let spec = file.into_spec(&Host::Ip(Ipv4Addr::LOCALHOST.into()));
    let trial = api::ApplySpecRequest { spec: Some((&spec).into()), keep_endpoint, dry_run: true, replaces: 0 };

    let planned = send(&cluster, &trial).await?;
    let checked = policy::send(&cluster, &wanted_policy, true).await?;
    policy::warn(&checked, context);
    let mut applied = Applied {
        changed: checked.changed || !planned.changes.is_empty(),
        dry_run,
        cluster: planned.changes.into_iter().map(Into::into).collect(),
        policy: checked.changes.into_iter().map(Into::into).collect(),
        ..Applied::default()
    };
    let difference = listed(CLUSTER_FILE, &applied.cluster) + &listed(POLICY_FILE, &applied.policy);
    if dry_run {
        let end = if applied.changed { "Nothing was changed." } else { "The cluster has these files already." };
        return output.result(&applied, difference + end);
    }
    if applied.changed {
        output.note(difference.trim_end());
        ensure!(yes || is_confirmed(context)?, "nothing was changed; answer yes, or give --yes, to go ahead");
    }

    if checked.changed {
        policy::send(&cluster, &wanted_policy, false).await?;
    }
    // With no difference too, since that resumes what an earlier run began.
    let sent = send(&cluster, &api::ApplySpecRequest { dry_run: false, replaces: planned.version, ..trial }).await;
    let sent = if checked.changed { sent.context("only the policy is known to have changed") } else { sent };
    let progress = wait(&cluster, sent?.version, Duration::from_secs(timeout.into()), context).await;
    let api::GetSpecProgressResponse { waiting, down, failure, .. } =
        progress.context("the cluster has taken the change, but cannot say which nodes have it")?;
    (applied.waiting, applied.down, applied.failure) = (waiting, down, Some(failure).filter(|it| !it.is_empty()));
    report(&applied, context)
}

pub fn listed(file: &str, changes: &[Change]) -> String {
    let lines: Vec<_> = changes.iter().map(|change| format!("  {change}\n")).collect();
    if lines.is_empty() { String::new() } else { format!("{file}\n{}", lines.concat()) }
}

async fn send(cluster: &Cluster, request: &api::ApplySpecRequest) -> Result<api::ApplySpecResponse> {
    cluster
        .call_service(CALL_LIMIT, SpecificationClient::new, async |mut it| it.apply_spec(request.clone()).await)
        .await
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

async fn wait(
    cluster: &Cluster,
    version: u64,
    limit: Duration,
    context: &Context,
) -> Result<api::GetSpecProgressResponse> {
    let (deadline, request, mut shown) = (Instant::now() + limit, api::SpecProgressRequest { version }, 0);
    loop {
        let asked = cluster
            .call_service(CALL_LIMIT, SpecificationClient::new, async |mut it| it.get_spec_progress(request).await);
        let progress = asked.await?;
        if progress.waiting.is_empty() || !progress.failure.is_empty() || Instant::now() >= deadline {
            return Ok(progress);
        }
        if std::mem::replace(&mut shown, progress.waiting.len()) != progress.waiting.len() {
            context.output.step(format_args!("Waiting for {}", some_of(&progress.waiting)));
        }
        sleep(POLL).await;
    }
}

fn report(applied: &Applied, context: &Context) -> Result<()> {
    let mut text = match (applied.waiting.is_empty(), applied.changed) {
        (false, _) => format!("These nodes do not have the change yet: {}.", some_of(&applied.waiting)),
        (true, true) => "Every running node has the change.".into(),
        (true, false) => "The cluster has these files already.".into(),
    };
    if !applied.down.is_empty() {
        text += &format!("\nThese nodes are down, and catch up when they return: {}.", some_of(&applied.down));
    }
    context.output.result(applied, text)?;
    if let Some(cause) = &applied.failure {
        bail!(
            "an API server did not come up with the new settings ({cause}). It goes back to its earlier ones, and no \
             other tries them. See `cairn logs`, correct {CLUSTER_FILE}, and run `cairn apply` again"
        );
    }
    ensure!(applied.waiting.is_empty(), "the change goes on by itself; run `cairn apply` again to wait for it");
    Ok(())
}
