//! `cairn node reboot`, `remove` and `reset`, which begins with a removal: the ways to take a node out of service.

use std::cell::Cell;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use cairn_api::volumes_client::VolumesClient;
use cairn_api::{self as api, NodeState, Reason};
use cairn_attest::{Refusal, refusal};
use cairn_channel::{Error, Unreachable};
use cairn_model::text::some_of;
use cairn_model::{Endpoint, Invalid, NodeId, NodeName, VolumeName};
use clap::Args;
use serde_json::json;

use super::cluster::{Cluster, Overview, address_of, registry};
use super::context::Context;
use super::direct::{self, Caller, Reached};
use super::workspace::Workspace;

/// Beyond the drain: the checks of volumes and etcd, the leader's work, and the members' acknowledgements.
const REMOVAL_LIMIT: Duration = Duration::from_secs(600);

#[derive(Args)]
pub struct Target {
    /// A member's name or ID, or any node's endpoint
    node: String,
    /// The node that must answer at that endpoint
    #[arg(long)]
    id: Option<NodeId>,
    /// How long to wait for the node to come back. With 0, do not wait
    #[arg(long, value_name = "SECONDS", default_value_t = 900)]
    wait: u32,
}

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
    delete_volumes: bool,
}

struct Machine<'a> {
    workspace: Workspace,
    caller: Caller,
    endpoint: Endpoint,
    /// Whom the owner named, if anyone.
    named: Option<NodeId>,
    /// As the command found it.
    before: Reached,
    target: &'a Target,
    context: &'a Context,
}

pub async fn reboot(target: &Target, context: &Context) -> Result<()> {
    let machine = Machine::reach(target, context).await?;
    let before = &machine.before;
    let others = machine.workspace.control_planes()?.iter().any(|other| Some(other.id) != before.node());
    context.output.step(format_args!("Rebooting {}", target.node));
    direct::reply(before.client().reboot(machine.this_boot())).await?;
    let is_back = |after: &Reached| match after.description.node_state() {
        NodeState::Member | NodeState::Unprovisioned | NodeState::Removed => Ok(true),
        // Nobody else is there to unlock it.
        NodeState::Locked => Ok(!others || after.identity.is_none()),
        _ => Ok(false),
    };
    machine.await_boot(before.node(), is_back).await
}

pub async fn remove(cluster: &Cluster, node: &str, removal: Removal, context: &Context) -> Result<()> {
    let overview = cluster.overview().await?;
    // An earlier run may have lost its reply, and left the node known only here.
    let known = cluster.workspace.contact(node)?;
    let (id, name) = match overview.find(node) {
        Ok(record) => (record.id, record.name.clone()),
        Err(unknown) => known.map(|contact| (contact.id, contact.name)).ok_or(unknown)?,
    };
    let unacknowledged = remove_from_registry(cluster, &overview, id, &name, removal, context).await??;
    let value = json!({ "name": name, "id": id, "unacknowledged": unacknowledged });
    context.output.result(&value, format_args!("Removed {name}."))
}

pub async fn reset(target: &Target, removal: Removal, force: bool, context: &Context) -> Result<()> {
    // Or an admin would remove the node, and only then be refused.
    Workspace::open(context)?.require_owner()?;
    let machine = Machine::reach(target, context).await?;
    let before = &machine.before;
    if let Some(id) = before.node() {
        machine.take_out(id, removal, force).await?;
    }
    context.output.step(format_args!("Destroying the keys of {}", target.node));
    // A new connection, since the drain may have taken long.
    let again = machine.caller.reach(&machine.endpoint, before.node()).await?;
    ensure!(again.machine == before.machine && again.node() == before.node(), machine.impostor());
    let advice = format!("to try again, run `cairn node reset {}`", machine.endpoint);
    direct::reply(again.client().reset(machine.this_boot())).await.context(advice.clone())?;
    // By its evidence, since a node that was taken over could only pretend.
    let is_clean = |after: &Reached| match after.description.node_state() {
        NodeState::Starting => Ok(false),
        NodeState::Locked | NodeState::Removed => bail!("its disk was not wiped; {advice}"),
        _ if after.node().is_some() && after.node() == before.node() => bail!("its disk was not wiped; {advice}"),
        _ => Ok(true),
    };
    machine.await_boot(None, is_clean).await
}

impl<'a> Machine<'a> {
    async fn reach(target: &'a Target, context: &'a Context) -> Result<Self> {
        let workspace = Workspace::open(context)?;
        let caller = Caller::of(&workspace)?;
        let (id, endpoint) = address_of(&target.node, context).await?;
        let named = target.id.or(id);
        let before = caller.reach(&endpoint, named).await?;
        Ok(Self { workspace, caller, endpoint, named, before, target, context })
    }

    async fn take_out(&self, id: NodeId, removal: Removal, force: bool) -> Result<()> {
        // The node's own word, for where no control plane checks. A locked node has none.
        let on_disk = if removal.delete_volumes { Ok(Vec::new()) } else { self.list_volumes().await };
        // Nobody unlocks a node that is out of the registry, so a locked one has nothing left to lose.
        if self.workspace.contacts()?.removed.contains(&id) {
            return self.refuse_volumes(&on_disk.unwrap_or_default());
        }
        let listed = async {
            let cluster = Cluster::open(self.context)?;
            let overview = cluster.overview().await?;
            let name = overview.records.iter().find(|record| record.id == id).map(|record| record.name.clone());
            anyhow::Ok(name.map(|name| (cluster, overview, name)))
        };
        // This is for a node that the registry is known to lack. A registry that cannot be asked is handled below.
        let Some(listed) = listed.await.transpose() else {
            // A restore of a later backup would unlock it.
            let advice = "nothing was wiped: it is in no registry, and does not say whether it has volumes; \
                          add --delete-volumes to wipe it with any that it has";
            self.refuse_volumes(&on_disk.ok().context(advice)?)?;
            return self.workspace.forget(id);
        };
        // The network decides who answers at an address, so that alone must not cost a member its disk.
        if self.named.is_none() {
            let name = listed.map(|(_, _, name)| format!(" ({name})")).unwrap_or_default();
            bail!(Invalid(format!("node {id}{name} answers at {}; if you mean it, add --id {id}", self.endpoint)));
        }
        let left = match listed {
            Ok((cluster, overview, name)) => {
                remove_from_registry(&cluster, &overview, id, &name, removal, self.context).await
            }
            Err(error) => Err(error),
        };
        match left {
            Ok(removed) => drop(removed.context("nothing was wiped")?),
            Err(error) if force => {
                let Ok(on_disk) = on_disk else {
                    bail!(
                        "nothing was wiped: it cannot be removed ({error:#}), and it does not say whether it has \
                         volumes ({}); add --delete-volumes to wipe it with any that it has",
                        self.before.state()
                    )
                };
                self.refuse_volumes(&on_disk)?;
                self.context.output.note(format_args!("warning: it stays in the registry: {error:#}"))
            }
            Err(error) => return Err(error.context("nothing was wiped, and --force would wipe it all the same")),
        }
        self.workspace.forget(id)
    }

    async fn list_volumes(&self) -> Result<Vec<VolumeName>> {
        let mut client = VolumesClient::new(self.before.channel.clone());
        Ok(api::fields("names", &direct::reply(client.list_volumes(api::ListVolumesRequest {})).await?.names)?)
    }

    fn refuse_volumes(&self, on_disk: &[VolumeName]) -> Result<()> {
        let names: Vec<_> = on_disk.iter().map(|name| format!("the volume {name}")).collect();
        ensure!(
            names.is_empty(),
            "nothing was wiped: {} has the only copy of {}; add --delete-volumes to wipe it all the same",
            self.target.node,
            some_of(&names)
        );
        Ok(())
    }

    /// `id` is who it should come back as.
    async fn await_boot(&self, id: Option<NodeId>, is_back: impl Fn(&Reached) -> Result<bool>) -> Result<()> {
        let (name, output) = (&self.target.node, &self.context.output);
        if self.target.wait == 0 {
            return output.result(&json!({ "node": name, "state": null }), format_args!("{name} is rebooting."));
        }
        let mut last_state = String::new();
        let back = async || {
            let after = match self.caller.reach(&self.endpoint, id).await {
                // Until it has gone down, its evidence may be what called for this.
                Err(Error::Refused(refusal)) if last_state.is_empty() => return Err(Unreachable(refusal.cause).into()),
                other => other?,
            };
            if after.machine != self.before.machine {
                return Err(self.impostor().into());
            }
            if after.description.boot_id == self.before.description.boot_id {
                return Err(Unreachable("it has not gone down".into()).into());
            }
            output.step_if_new(&mut last_state, format!("{name}: {}", after.state()));
            if is_back(&after)? { Ok(after) } else { Err(Unreachable(after.state()).into()) }
        };
        let after = direct::persist(self.target.wait, back).await;
        let after = after.with_context(|| format!("{name} is not back at {}; look at its console", self.endpoint))?;
        let state = after.description.node_state();
        let awaits_key = state == NodeState::Locked && after.identity.is_some();
        let advice = if awaits_key { " Unlock it with `cairn recover`." } else { "" };
        let text = format!("{name} is back, and {}.{advice}", after.state());
        output.result(&json!({ "node": name, "state": state.to_string() }), text)
    }

    fn impostor(&self) -> Refusal {
        refusal!(WrongNode, "another machine answers at {} now; something may be relaying it", self.endpoint)
    }

    fn this_boot(&self) -> api::PowerRequest {
        api::PowerRequest { boot_id: self.before.description.boot_id.clone() }
    }
}

/// Returns the names of the members that have not acknowledged the removal.
/// The inner error is the refusal to remove a node that has volumes, or may have.
async fn remove_from_registry(
    cluster: &Cluster,
    overview: &Overview,
    id: NodeId,
    name: &NodeName,
    Removal { skip_drain, drain_timeout: drain_seconds, delete_volumes }: Removal,
    context: &Context,
) -> Result<Result<Vec<String>>> {
    if !delete_volumes && !overview.report.guards_volumes {
        let cause = format!("the control plane is too old to tell whether {name} has volumes");
        return Ok(Err(anyhow!("{cause}; upgrade, or add --delete-volumes")));
    }
    context.output.step(format_args!("{} {name}", if skip_drain { "Removing" } else { "Draining and removing" }));
    let request = api::RemoveNodeRequest { node_id: id.to_string(), skip_drain, drain_seconds, delete_volumes };
    let limit = REMOVAL_LIMIT + Duration::from_secs(drain_seconds.into());
    let reason = Cell::new(Reason::Unspecified);
    let reply = cluster.call_within(limit, registry, async |mut client| {
        client.remove_node(request.clone()).await.inspect_err(|status| reason.set(Reason::of(status)))
    });
    let unacknowledged = match reply.await {
        Err(error) if reason.get() == Reason::Volumes => return Ok(Err(anyhow!("{error}"))),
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
