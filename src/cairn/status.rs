//! `cairn status` and `cairn node list`: the registry, as tables or JSON.

use anyhow::{Result, bail, ensure};
use cairn_api as api;
use cairn_model::text::printable;
use cairn_model::{Phase, Record};
use serde_json::{Value, json};

use super::cluster::{Cluster, Overview};
use super::context::Context;
use super::output::{known, table};
use super::times;

pub async fn list(cluster: &Cluster, context: &Context) -> Result<()> {
    let overview = overview(cluster, context).await?;
    let (nodes, attempts) = (nodes(&overview), overview.report.attempts.iter().map(attempt).collect::<Vec<_>>());
    let mut text = table(&nodes, &["name", "id", "role", "state", "ready", "address", "mesh_address", "standing"]);
    text += &troubles(&nodes);
    text += &section("Not admitted", &attempts, &["name", "id", "address", "state", "machine", "reason"]);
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
    text += &troubles(&nodes);
    if waiting > 0 {
        text += &format!("\nWaiting for approval: {waiting}. See `cairn node list`.");
    }
    let problem = printable(&report.manifests_problem);
    if !problem.is_empty() {
        text += &format!("\nThe manifests are not all applied: {problem}");
    }
    if !report.dns_problem.is_empty() {
        text += &format!("\nDNS does not serve: {}", report.dns_problem);
    }
    let api_serves = report.kubernetes_error.is_empty() || report.another_api_serves;
    let value = json!({
        "cluster_id": cluster_id, "leader": leader, "etcd": etcd(report), "nodes": nodes, "waiting": waiting,
        "manifests_problem": known(&problem), "dns_problem": known(&report.dns_problem), "api": api_serves,
    });
    context.output.result(&value, text)?;
    ensure!(report.quorum, "etcd has no quorum; bring back a majority of the control planes");
    if !api_serves {
        let advice = "after a boot it needs a while; otherwise see `cairn status NODE` on a control plane";
        bail!("the Kubernetes API is down ({}); {advice}", report.kubernetes_error);
    }
    Ok(())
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
    let overview = cluster.get(api::GetClusterRequest { roll_call: true }).await?;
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
        let problem = overview.report.problems.get(record.name.as_str());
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
            "healthy": node.map(|_| record.healthy && problem.is_none()),
            "problem": problem,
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

fn troubles(nodes: &[Value]) -> String {
    let unhealthy: Vec<_> = nodes.iter().filter(|node| node["problem"].is_string()).cloned().collect();
    let failure = |node: &Value| {
        let mut row = node["failure"].as_object()?.clone();
        row.insert("since".into(), json!(times::date(row["time"].as_i64()?)));
        row.insert("name".into(), node["name"].clone());
        Some(Value::Object(row))
    };
    let failed: Vec<_> = nodes.iter().filter_map(failure).collect();
    section("Not healthy", &unhealthy, &["name", "problem"])
        + &section("Failed attestation", &failed, &["name", "since", "isolated", "pardoned", "reason"])
}

fn section(title: &str, rows: &[Value], columns: &[&str]) -> String {
    if rows.is_empty() { String::new() } else { format!("\n{title}:\n{}", table(rows, columns)) }
}

fn attempt(attempt: &api::JoinAttempt) -> Value {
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
