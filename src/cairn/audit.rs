//! `cairn audit`: the nodes' audit logs, merged by time.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context as _, Result, ensure};
use cairn_api as api;
use cairn_api::audit_client::AuditClient;
use cairn_channel::{self as channel, Credentials, Expect, Unreachable};
use cairn_model::{AuditEntry, Endpoint, NodeId};
use clap::Args;
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::cluster::{Cluster, error_of, locate};
use super::context::Context;
use super::output::{known, table};
use super::times;

const NODES_AT_ONCE: usize = 32;
const NODE_LIMIT: Duration = Duration::from_secs(300);
/// Above what an honest node keeps. A worker may have been taken over.
const MAX_NODE_BYTES: usize = 64 << 20;
const MAX_ENTRY_BYTES: usize = 8 << 10;
/// No entry is shorter, and a shorter one takes as much memory.
const MIN_ENTRY_BYTES: usize = 128;

#[derive(Args)]
pub struct Arguments {
    /// Names or IDs [default: every member]
    nodes: Vec<String>,
    /// Such as 12h, 30d or 2030-01-31T08:00:00Z
    #[arg(long, value_name = "TIME", value_parser = times::moment)]
    since: Option<i64>,
}

pub async fn run(Arguments { nodes, since }: Arguments, context: &Context) -> Result<()> {
    let cluster = Cluster::open(context)?;
    let (credentials, since) = (&cluster.user.credentials, since.unwrap_or(0) * 1000);
    let asked = sources(&cluster, nodes, context).await?.into_iter().map(|(name, id, endpoint)| async move {
        let fetched = timeout(NODE_LIMIT, fetch(&endpoint, id, credentials, since)).await;
        (name, fetched.unwrap_or_else(|_| Err(Unreachable("the log has no end".into()).into())))
    });
    let logs: Vec<_> = futures::stream::iter(asked).buffer_unordered(NODES_AT_ONCE).collect().await;

    let (mut entries, mut missing) = (Vec::new(), Vec::new());
    for (node, log) in &logs {
        match log {
            Ok(log) => entries.extend(log.iter().map(|entry| (node, entry))),
            Err(error) => {
                context.output.note(format_args!("warning: {node}: {error:#}"));
                missing.push(node);
            }
        }
    }
    entries.sort_by_key(|(node, entry)| (entry.time, *node));
    let rows: Vec<_> = entries.into_iter().map(|(node, entry)| row(node, entry)).collect();
    let text =
        table(&rows, &["time", "node", "caller", "address", "action", "outcome", "subject", "reason", "omitted"]);
    context.output.result(&json!({ "entries": rows, "missing": missing }), text)?;
    let lacking = format!("the logs of {} of {} nodes are missing", missing.len(), logs.len());
    ensure!(missing.is_empty(), Unreachable(format!("{lacking}; `cairn status` shows their state")));
    Ok(())
}

async fn sources(cluster: &Cluster, nodes: Vec<String>, context: &Context) -> Result<Vec<(String, NodeId, Endpoint)>> {
    let mut sources = Vec::new();
    if nodes.is_empty() {
        let contacts = cluster.workspace.contacts()?.nodes.into_iter();
        let mut known: HashMap<_, _> = contacts.map(|contact| (contact.id, contact.endpoint)).collect();
        for record in cluster.overview().await?.records.iter().filter(|record| record.is_live()) {
            let endpoint = known.remove(&record.id).or_else(|| record.agent());
            sources.extend(endpoint.map(|endpoint| (record.name.to_string(), record.id, endpoint)));
        }
    }
    for node in nodes {
        let (id, endpoint) = locate(&node, context).await?;
        sources.push((node, id, endpoint));
    }
    Ok(sources)
}

/// One entry for each call, in the order in which the node has them.
async fn fetch(endpoint: &Endpoint, id: NodeId, credentials: &Credentials, since: i64) -> Result<Vec<AuditEntry>> {
    let channel = channel::dial_member(endpoint, credentials, Expect::Node(id)).await?;
    let mut client = AuditClient::new(channel).max_decoding_message_size(MAX_ENTRY_BYTES);
    let reply = client.export_audit(api::ExportAuditRequest { since }).await;
    let mut lines = reply.map_err(error_of)?.into_inner();
    let (mut entries, mut places, mut bytes) = (Vec::<AuditEntry>::new(), HashMap::new(), 0);
    while let Some(line) = lines.message().await.map_err(error_of)? {
        bytes += line.json.len().max(MIN_ENTRY_BYTES);
        ensure!(bytes <= MAX_NODE_BYTES, "it sends over {} MiB, which is more than a node keeps", MAX_NODE_BYTES >> 20);
        let entry: AuditEntry = serde_json::from_str(&line.json).context("it sends something that is no entry")?;
        let place = *places.entry(entry.id.clone()).or_insert(entries.len());
        match entries.get_mut(place) {
            Some(held) if held.outcome == AuditEntry::BEGUN => *held = entry,
            Some(_) => {}
            None => entries.push(entry),
        }
    }
    Ok(entries)
}

/// The node is the one that proved its certificate, whatever the entry says.
fn row(node: &str, entry: &AuditEntry) -> Value {
    json!({
        "id": entry.id,
        "time": times::show(entry.time.div_euclid(1000)),
        "node": node,
        "caller": entry.caller,
        "address": known(&entry.address),
        "action": entry.action,
        "subject": known(&entry.subject),
        "outcome": entry.outcome,
        "reason": known(&entry.reason),
        "omitted": (entry.omitted > 0).then_some(entry.omitted),
    })
}
