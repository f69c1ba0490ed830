//! `cairn status` and `cairn node list`: the registry, as tables or JSON.

use anyhow::{Result, bail};
use cairn_api as api;
use cairn_model::{Phase, Record};
use serde_json::{Value, json};
use time::format_description::well_known::Rfc3339;

use super::cluster::{Cluster, Overview};
use super::context::Context;

/// A longer cell is shown whole, but does not widen its column.
const MAX_WIDTH: usize = 200;

pub async fn list(cluster: &Cluster, context: &Context) -> Result<()> {
    let overview = overview(cluster, context).await?;
    let (nodes, attempts) = (nodes(&overview), overview.report.attempts.iter().map(attempt).collect::<Vec<_>>());
    let mut text = table(&nodes, &["name", "id", "role", "state", "ready", "address", "mesh_address", "standing"]);
    text += &problems(&nodes);
    text += &failures(&nodes);
    if !attempts.is_empty() {
        text +=
            &format!("\nNot admitted:\n{}", table(&attempts, &["name", "id", "address", "state", "machine", "reason"]));
    }
    context.output.result(&json!({ "nodes": nodes, "attempts": attempts }), text)
}

pub async fn run(context: &Context) -> Result<()> {
    let cluster = Cluster::open(context)?;
    let overview = overview(&cluster, context).await?;
    let (report, nodes, cluster_id) = (&overview.report, nodes(&overview), cluster.user.credentials.cluster());
    let leader = overview.find(&report.leader).ok().map(|record| record.name.as_str());
    let voters = || report.etcd.iter().filter(|member| !member.learner);
    let (total, reachable) = (voters().count(), voters().filter(|member| member.reachable).count());
    let waiting = report.attempts.iter().filter(|attempt| attempt.refusal.is_empty() && !attempt.approved).count()
        + overview.records.iter().filter(|record| record.phase == Phase::Restored).count();

    let mut text = format!(
        "cluster  {cluster_id}\nleader   {}\netcd     {}, {reachable} of {total} members answer\n\n{}",
        leader.unwrap_or("none"),
        if report.quorum { "quorum" } else { "NO QUORUM" },
        table(&nodes, &["name", "role", "state", "healthy", "ready", "image", "assurance", "standing"]),
    );
    text += &problems(&nodes);
    text += &failures(&nodes);
    if waiting > 0 {
        text += &format!("\nWaiting for approval: {waiting}. See `cairn node list`.");
    }
    let problem = Some(cairn_model::text::printable(&report.manifests_problem)).filter(|problem| !problem.is_empty());
    if let Some(problem) = &problem {
        text += &format!("\nThe manifests are not all applied: {problem}");
    }
    let dns_problem = Some(&report.dns_problem).filter(|problem| !problem.is_empty());
    if let Some(problem) = dns_problem {
        text += &format!("\nDNS does not serve: {problem}");
    }
    let api_serves = report.kubernetes_error.is_empty() || report.another_api_serves;
    let etcd = etcd(report);
    let mut value =
        json!({ "cluster_id": cluster_id, "leader": leader, "etcd": etcd, "nodes": nodes, "waiting": waiting });
    value["manifests_problem"] = json!(problem);
    value["dns_problem"] = json!(dns_problem);
    value["api"] = json!(api_serves);
    context.output.result(&value, text)?;
    if !report.quorum {
        bail!("etcd has no quorum; bring back a majority of the control planes");
    }
    if !api_serves {
        let advice = "after a boot it needs a while; otherwise see `cairn status NODE` on a control plane";
        bail!("the Kubernetes API is down ({}); {advice}", report.kubernetes_error);
    }
    Ok(())
}

fn is_healthy(record: &Record, report: &api::GetClusterResponse) -> bool {
    record.healthy && !report.problems.contains_key(record.name.as_str())
}

/// All that the two commands show.
pub fn state(overview: &Overview) -> Value {
    let report = &overview.report;
    json!({
        "leader": report.leader,
        "etcd": etcd(report),
        "kubernetes_error": report.kubernetes_error,
        "nodes": nodes(overview),
        "attempts": report.attempts.iter().map(attempt).collect::<Vec<_>>(),
    })
}

fn etcd(report: &api::GetClusterResponse) -> Value {
    let members = report.etcd.iter().map(|api::EtcdMember { name, mesh_address, learner, reachable }| {
        json!({ "name": name, "mesh_address": mesh_address, "learner": learner, "reachable": reachable })
    });
    json!({ "quorum": report.quorum, "members": members.collect::<Vec<_>>() })
}

async fn overview(cluster: &Cluster, context: &Context) -> Result<Overview> {
    let overview = cluster.roll_call().await?;
    if !overview.report.quorum {
        context.output.note("warning: without quorum, this is the last that one control plane knew");
    } else if !overview.report.kubernetes_error.is_empty() {
        let cause = &overview.report.kubernetes_error;
        context.output.note(format_args!("warning: no node shows as ready, since Kubernetes did not say: {cause}"));
    }
    Ok(overview)
}

fn nodes(overview: &Overview) -> Vec<Value> {
    let ready: std::collections::BTreeSet<_> = overview.report.ready.iter().map(String::as_str).collect();
    let row = |record: &Record| {
        let node = record.node.as_ref();
        json!({
            "name": record.name,
            "id": record.id,
            "role": record.role().map_or("vpn", |role| role.as_str()),
            "state": match record.phase {
                Phase::Joining { .. } => "joining",
                Phase::Member => "member",
                Phase::Leaving => "leaving",
                Phase::Restored => "restored",
            },
            "healthy": node.map(|_| is_healthy(record, &overview.report)),
            "problem": overview.report.problems.get(record.name.as_str()),
            "ready": ready.contains(record.name.as_str()),
            "address": node.map(|node| node.status.address),
            "mesh_address": record.addresses.mesh,
            "pod_range": record.addresses.pods,
            "image": node.map(|node| &node.image),
            "assurance": node.map(|node| node.assurance),
            "machine": node.map(|node| node.machine),
            "provider_id": record.provider_id(),
            "standing": node.map(|node| node.standing.as_str()),
            "failure": record.failure(),
        })
    };
    overview.records.iter().map(row).collect()
}

fn problems(nodes: &[Value]) -> String {
    match &nodes.iter().filter(|node| node["problem"].is_string()).cloned().collect::<Vec<_>>()[..] {
        [] => String::new(),
        rows => format!("\nNot healthy:\n{}", table(rows, &["name", "problem"])),
    }
}

fn failures(nodes: &[Value]) -> String {
    let row = |node: &Value| {
        let mut row = node["failure"].as_object()?.clone();
        let time = time::OffsetDateTime::from_unix_timestamp(row["time"].as_i64()?).ok();
        row.insert("since".into(), json!(time.and_then(|time| time.format(&Rfc3339).ok())));
        row.insert("name".into(), node["name"].clone());
        Some(Value::Object(row))
    };
    match &nodes.iter().filter_map(row).collect::<Vec<_>>()[..] {
        [] => String::new(),
        rows => format!("\nFailed attestation:\n{}", table(rows, &["name", "since", "isolated", "pardoned", "reason"])),
    }
}

fn attempt(attempt: &api::JoinAttempt) -> Value {
    let known = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    json!({
        "name": known(&attempt.name),
        "id": known(&attempt.node_id),
        "machine": known(&attempt.machine),
        "address": attempt.address,
        "time": attempt.time,
        "state": if !attempt.refusal.is_empty() { "refused" } else if attempt.approved { "approved" } else { "waiting" },
        "reason": known(&attempt.refusal),
    })
}

pub fn table(rows: &[Value], columns: &[&str]) -> String {
    let cell = |value: &Value| match value {
        Value::Null => "-".to_owned(),
        Value::Bool(yes) => if *yes { "yes" } else { "no" }.to_owned(),
        // A reason quotes what an unauthenticated peer sent, and must not pass for rows of its own.
        Value::String(text) => text.replace(['\n', '\t'], " "),
        other => other.to_string(),
    };
    let header = columns.iter().map(|column| column.to_uppercase().replace('_', "-")).collect();
    let body = rows.iter().map(|row| columns.iter().map(|column| cell(&row[column])).collect());
    let lines: Vec<Vec<String>> = std::iter::once(header).chain(body).collect();
    let widths: Vec<_> =
        (0..columns.len()).map(|i| lines.iter().map(|line| line[i].len()).max().unwrap_or(0).min(MAX_WIDTH)).collect();
    let padded =
        |line: &Vec<String>| line.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect();
    lines.iter().map(padded).map(|line: String| format!("{}\n", line.trim_end())).collect()
}
