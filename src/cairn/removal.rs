//! `cairn node remove`, which is also the first half of `cairn node reset`.

use std::cell::Cell;
use std::time::Duration;

use anyhow::Result;
use cairn_api::{self as api, Reason};
use cairn_model::text::some_of;
use cairn_model::{NodeId, NodeName};
use clap::Args;
use serde_json::json;

use super::cluster::{Cluster, Overview};
use super::context::Context;

/// Beyond the drain: the checks of volumes and etcd, the leader's work, and the members' acknowledgements.
const REMOVAL_LIMIT: Duration = Duration::from_secs(600);

#[derive(Args, Clone, Copy)]
pub struct Removal {
    /// Do not wait for its pods to be evicted
    #[arg(long)]
    skip_drain: bool,
    /// How long the drain may take
    #[arg(long, value_name = "SECONDS", default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
    drain_timeout: u32,
    /// Go on although it has volumes, or may have. Their data is lost for good
    #[arg(long)]
    pub delete_volumes: bool,
}

/// A control plane's refusal to remove a node that has volumes.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct HasVolumes(String);

pub async fn remove(cluster: &Cluster, node: &str, removal: Removal, context: &Context) -> Result<()> {
    let overview = cluster.overview().await?;
    // An earlier run may have lost its reply, and left the node known only here.
    let known = cluster.workspace.contact(node)?;
    let (id, name) = match overview.find(node) {
        Ok(record) => (record.id, record.name.clone()),
        Err(unknown) => known.map(|contact| (contact.id, contact.name)).ok_or(unknown)?,
    };
    let unacknowledged = take_out(cluster, &overview, id, &name, removal, context).await??;
    let value = json!({ "name": name, "id": id, "unacknowledged": unacknowledged });
    context.output.result(&value, format_args!("Removed {name}."))
}

/// Returns the names of the members that have not acknowledged the removal.
pub async fn take_out(
    cluster: &Cluster,
    overview: &Overview,
    id: NodeId,
    name: &NodeName,
    Removal { skip_drain, drain_timeout: drain_seconds, delete_volumes }: Removal,
    context: &Context,
) -> Result<Result<Vec<String>, HasVolumes>> {
    if !delete_volumes && !overview.report.guards_volumes {
        let cause = format!("the control plane is too old to tell whether {name} has volumes");
        return Ok(Err(HasVolumes(format!("{cause}; upgrade, or add --delete-volumes"))));
    }
    context.output.step(format_args!("{} {name}", if skip_drain { "Removing" } else { "Draining and removing" }));
    let request = api::RemoveNodeRequest { node_id: id.to_string(), skip_drain, drain_seconds, delete_volumes };
    let limit = REMOVAL_LIMIT + Duration::from_secs(drain_seconds.into());
    let reason = Cell::new(Reason::Unspecified);
    let reply = cluster.call(limit, async |mut client| {
        client.remove_node(request.clone()).await.inspect_err(|status| reason.set(Reason::of(status)))
    });
    let unacknowledged = match reply.await {
        Err(error) if reason.get() == Reason::Volumes => return Ok(Err(HasVolumes(error.to_string()))),
        reply => reply?.unacknowledged,
    };
    cluster.workspace.forget(id)?;
    if !unacknowledged.is_empty() {
        context.output.note(format_args!(
            "warning: the removal is not acknowledged by {}, which may still trust {name}. \
             Its addresses go to no other node until each has acknowledged it, or is removed too.",
            some_of(&unacknowledged)
        ));
    }
    if overview.records.iter().any(|record| record.node.is_none() && unacknowledged.contains(&record.name.to_string()))
    {
        context.output.note(format_args!("Run `cairn vpn` again for each operator: their files still trust {name}."));
    }
    Ok(Ok(unacknowledged))
}
