//! `cairn policy apply` and `cairn node pardon`: what the cluster holds its members to.

use std::time::Duration;

use anyhow::Result;
use cairn_api as api;
use cairn_attest::{Policy, refuse};
use cairn_channel::Error;
use cairn_model::changes::Change;
use cairn_model::text::some_of;
use cairn_model::{Invalid, Record};
use clap::{Args, Subcommand};
use serde_json::json;

use super::cluster::{CALL_LIMIT, Cluster};
use super::context::Context;
use super::workspace::POLICY_FILE;

/// Every control plane gives evidence, and one may be slow or down.
const APPLY_LIMIT: Duration = Duration::from_secs(300);

#[derive(Subcommand)]
pub enum Command {
    /// Enforce the workspace's policy.toml, unless it would lock out a control plane
    Apply {
        /// Make the checks, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
}

#[derive(Args)]
pub struct Pardon {
    /// Names or IDs from `cairn node list`
    #[arg(required_unless_present = "all", conflicts_with = "all")]
    nodes: Vec<String>,
    /// Every node that has failed
    #[arg(long)]
    all: bool,
}

pub async fn run(Command::Apply { dry_run }: Command, context: &Context) -> Result<()> {
    let api::ApplyPolicyResponse { changed, unchecked, dropped, changes, .. } =
        apply(&Cluster::open(context)?, dry_run, context).await?;
    let text = match (changed, dry_run) {
        (false, _) => "The cluster enforces this policy already.",
        (true, true) => "The control planes accept this change. Nothing was changed.",
        (true, false) => "The cluster enforces the new policy, and its members attest again.",
    };
    let value = json!({ "changed": changed, "dry_run": dry_run, "unchecked": unchecked, "dropped": dropped });
    let changes: Vec<Change> = changes.into_iter().map(Into::into).collect();
    context.output.result(&value, listed(POLICY_FILE, &changes) + text)
}

pub async fn apply(cluster: &Cluster, dry_run: bool, context: &Context) -> Result<api::ApplyPolicyResponse> {
    Ok(send(cluster, &cluster.workspace.policy()?, dry_run).await.inspect(|response| warn(response, context))?)
}

pub async fn send(cluster: &Cluster, policy: &Policy, dry_run: bool) -> Result<api::ApplyPolicyResponse, Error> {
    let request = api::ApplyPolicyRequest { policy: policy.to_toml(), dry_run };
    let response = cluster.call(APPLY_LIMIT, async |mut client| client.apply_policy(request.clone()).await).await?;
    if !response.refusals.is_empty() {
        let causes = response.refusals.join("\n");
        refuse!(PolicyLockout, "this policy would lock out a control plane, so nothing was changed:\n{causes}");
    }
    Ok(response)
}

pub fn warn(response: &api::ApplyPolicyResponse, context: &Context) {
    for (names, warning) in [
        (&response.unchecked, "these control planes are down, so only their images were checked"),
        (&response.dropped, "these nodes fail under this policy, since it lacks their images"),
    ] {
        if !names.is_empty() {
            context.output.note(format_args!("warning: {warning}: {}", some_of(names)));
        }
    }
}

pub async fn pardon(cluster: &Cluster, Pardon { nodes, all }: Pardon, context: &Context) -> Result<()> {
    let overview = cluster.overview().await?;
    let mut chosen: Vec<&Record> = nodes.iter().map(|node| overview.find(node)).collect::<Result<_, Invalid>>()?;
    chosen.extend(overview.records.iter().filter(|_| all));
    chosen.retain(|record| record.is_live() && record.failure().is_some());
    let request = api::PardonNodesRequest { node_ids: chosen.iter().map(|record| record.id.to_string()).collect() };
    let names: Vec<_> = chosen.iter().map(|record| record.name.to_string()).collect();
    let text = if chosen.is_empty() {
        "No node needed a pardon.".into()
    } else {
        cluster.call(CALL_LIMIT, async |mut client| client.pardon_nodes(request.clone()).await).await?;
        format!("Pardoned {}. The next evidence decides; see `cairn node list`.", some_of(&names))
    };
    context.output.result(&json!({ "pardoned": names }), text)
}

pub fn listed(file: &str, changes: &[Change]) -> String {
    let lines: Vec<_> = changes.iter().map(|change| format!("  {change}\n")).collect();
    if lines.is_empty() { String::new() } else { format!("{file}\n{}", lines.concat()) }
}
