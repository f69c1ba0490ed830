//! `cairn node reboot` and `cairn node reset`.

use anyhow::{Context as _, Result, bail, ensure};
use cairn_api::{self as api, NodeState};
use cairn_attest::{Policy, Refusal, refusal};
use cairn_channel::{Error, Unreachable};
use cairn_model::text::some_of;
use cairn_model::{Endpoint, Invalid, NodeId, Role, VolumeName};
use clap::Args;
use serde_json::json;

use super::cluster::{Cluster, address_of};
use super::context::Context;
use super::direct::{self, Reached};
use super::removal::{self, Removal};
use super::workspace::Workspace;
use super::workspace::user::User;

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

struct Machine<'a> {
    workspace: Workspace,
    user: User,
    policy: Policy,
    endpoint: Endpoint,
    /// Whom the owner named, if anyone.
    named: Option<NodeId>,
    target: &'a Target,
    context: &'a Context,
}

pub async fn reboot(target: &Target, context: &Context) -> Result<()> {
    let machine = Machine::locate(target, context).await?;
    let before = machine.reach(machine.named).await?;
    let contacts = machine.workspace.contacts()?;
    let others = contacts.iter().any(|other| other.role == Role::ControlPlane && Some(other.id) != before.node());
    context.output.step(format_args!("Rebooting {}", target.node));
    direct::reply(before.client.clone().reboot(this_boot(&before))).await?;
    let is_back = |after: &Reached| match after.description.node_state() {
        NodeState::Member | NodeState::Unprovisioned | NodeState::Removed => Ok(true),
        // Nobody else is there to unlock it.
        NodeState::Locked => Ok(!others || after.identity.is_none()),
        _ => Ok(false),
    };
    machine.await_boot(&before, before.node(), is_back).await
}

pub async fn reset(target: &Target, removal: Removal, force: bool, context: &Context) -> Result<()> {
    // Or an admin would remove the node, and only then be refused.
    Workspace::open(context)?.require_owner()?;
    let machine = Machine::locate(target, context).await?;
    let before = machine.reach(machine.named).await?;
    if let Some(id) = before.node() {
        machine.take_out(&before, id, removal, force).await?;
    }
    context.output.step(format_args!("Destroying the keys of {}", target.node));
    // A new connection, since the drain may have taken long.
    let mut again = machine.reach(before.node()).await?;
    ensure!(again.machine == before.machine && again.node() == before.node(), machine.impostor());
    let advice = format!("to try again, run `cairn node reset {}`", machine.endpoint);
    direct::reply(again.client.reset(this_boot(&before))).await.context(advice.clone())?;
    // By its evidence, since a node that was taken over could only pretend.
    let is_clean = |after: &Reached| match after.description.node_state() {
        NodeState::Starting => Ok(false),
        state
            if matches!(state, NodeState::Locked | NodeState::Removed)
                || (after.node().is_some() && after.node() == before.node()) =>
        {
            bail!("its disk was not wiped; {advice}")
        }
        _ => Ok(true),
    };
    machine.await_boot(&before, None, is_clean).await
}

impl<'a> Machine<'a> {
    async fn locate(target: &'a Target, context: &'a Context) -> Result<Self> {
        let workspace = Workspace::open(context)?;
        let (user, policy) = (workspace.user()?, workspace.policy()?);
        let (id, endpoint) = address_of(&target.node, context).await?;
        Ok(Self { workspace, user, policy, endpoint, named: target.id.or(id), target, context })
    }

    async fn reach(&self, id: Option<NodeId>) -> Result<Reached, Error> {
        match id {
            Some(id) => direct::reach(&self.endpoint, id, &self.user, &self.policy).await,
            None => direct::attest(&self.endpoint, &self.user, &self.policy).await,
        }
    }

    async fn take_out(&self, node: &Reached, id: NodeId, removal: Removal, force: bool) -> Result<()> {
        // The node's own word, for where no control plane checks. A locked node has none.
        let on_disk = if removal.delete_volumes { Ok(Vec::new()) } else { list_volumes(node).await };
        // Nobody unlocks a node that is out of the registry, so a locked one has nothing left to lose.
        if self.workspace.removed()?.contains(&id) {
            return self.refuse_volumes(&on_disk.unwrap_or_default());
        }
        let listed = async {
            let cluster = Cluster::open(self.context)?;
            let overview = cluster.overview().await?;
            let name = overview.records.iter().find(|record| record.id == id).map(|record| record.name.clone());
            Ok(name.map(|name| (cluster, overview, name)))
        };
        let listed: Result<_> = listed.await;
        // The network decides who answers at an address, so that alone must not cost a member its disk.
        if self.named.is_none() && !matches!(listed, Ok(None)) {
            let name = listed.iter().flatten().map(|(_, _, name)| format!(" ({name})")).collect::<String>();
            bail!(Invalid(format!("node {id}{name} answers at {}; if you mean it, add --id {id}", self.endpoint)));
        }
        let left = match listed {
            Ok(Some((cluster, overview, name))) => {
                removal::take_out(&cluster, &overview, id, &name, removal, self.context)
                    .await
                    .map(|outcome| outcome.map(drop))
            }
            Ok(None) => {
                // A restore of a later backup would unlock it.
                let advice = "nothing was wiped: it is in no registry, and does not say whether it has volumes; \
                              add --delete-volumes to wipe it with any that it has";
                self.refuse_volumes(on_disk.as_deref().map_err(|_| anyhow::anyhow!(advice))?)?;
                Ok(Ok(()))
            }
            Err(error) => Err(error),
        };
        match left {
            Ok(removed) => removed.context("nothing was wiped")?,
            Err(error) if force => {
                let Ok(on_disk) = on_disk else {
                    bail!(
                        "nothing was wiped: it cannot be removed ({error:#}), and it does not say whether it has \
                         volumes ({}); add --delete-volumes to wipe it with any that it has",
                        node.state()
                    )
                };
                self.refuse_volumes(&on_disk)?;
                self.context.output.note(format_args!("warning: it stays in the registry: {error:#}"))
            }
            Err(error) => return Err(error.context("nothing was wiped, and --force would wipe it all the same")),
        }
        self.workspace.forget(id)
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
    async fn await_boot(
        &self,
        before: &Reached,
        id: Option<NodeId>,
        is_back: impl Fn(&Reached) -> Result<bool>,
    ) -> Result<()> {
        let (name, output) = (&self.target.node, &self.context.output);
        if self.target.wait == 0 {
            return output.result(&json!({ "node": name, "state": null }), format_args!("{name} is rebooting."));
        }
        let mut last_state = String::new();
        let back = async || {
            let after = match self.reach(id).await {
                // Until it has gone down, its evidence may be what called for this.
                Err(Error::Refused(refusal)) if last_state.is_empty() => return Err(Unreachable(refusal.cause).into()),
                other => other?,
            };
            if after.machine != before.machine {
                return Err(self.impostor().into());
            }
            if after.description.boot_id == before.description.boot_id {
                return Err(Unreachable("it has not gone down".into()).into());
            }
            if last_state != after.state() {
                last_state = after.state();
                output.step(format_args!("{name}: {last_state}"));
            }
            if is_back(&after)? { Ok(after) } else { Err(Unreachable(after.state()).into()) }
        };
        let after = direct::persist(self.target.wait, back).await;
        let after = after.with_context(|| format!("{name} is not back at {}; look at its console", self.endpoint))?;
        let state = after.description.node_state();
        let advice = if state == NodeState::Locked && after.identity.is_some() {
            " Unlock it with `cairn recover`."
        } else {
            ""
        };
        let text = format!("{name} is back, and {}.{advice}", after.state());
        output.result(&json!({ "node": name, "state": state.to_string() }), text)
    }

    fn impostor(&self) -> Refusal {
        refusal!(WrongNode, "another machine answers at {} now; something may be relaying it", self.endpoint)
    }
}

async fn list_volumes(node: &Reached) -> Result<Vec<VolumeName>> {
    let listed = direct::reply(node.volumes.clone().list_volumes(api::ListVolumesRequest {})).await?;
    Ok(api::fields("names", &listed.names)?)
}

fn this_boot(node: &Reached) -> api::PowerRequest {
    api::PowerRequest { boot_id: node.description.boot_id.clone() }
}
