//! `cairn node reboot` and `cairn node reset`.

use anyhow::{Context as _, Result, bail, ensure};
use clap::Args;
use serde_json::json;

use super::Context;
use super::cluster::{Cluster, address_of};
use super::direct::{self, Reached};
use super::node::{self, Drain};
use super::workspace::{Owner, Workspace};
use crate::channel::{Unreachable, api};
use crate::evidence::Policy;
use crate::model::{Endpoint, NodeId, Role};

#[derive(Args)]
pub struct Target {
    /// A member's name, or any node's endpoint
    node: String,
    /// How long to wait for the node to come back. With 0, do not wait
    #[arg(long, value_name = "SECONDS", default_value_t = 900)]
    wait: u32,
}

struct Machine<'a> {
    workspace: Workspace,
    owner: Owner,
    policy: Policy,
    endpoint: Endpoint,
    target: &'a Target,
    context: &'a Context,
}

pub async fn reboot(target: &Target, context: &Context) -> Result<()> {
    let (machine, before) = Machine::reach(target, context).await?;
    let others = machine
        .workspace
        .contacts()?
        .iter()
        .any(|other| other.role == Role::ControlPlane && Some(other.id) != before.node());
    context.output.step(format_args!("Rebooting {}", target.node));
    direct::reply(before.client.clone().reboot(this_boot(&before))).await?;
    let is_back = |after: &Reached| match after.description.state.as_str() {
        "member" | "pristine" | "removed" => true,
        // Nobody else is there to unlock it.
        "locked" => !others || after.identity.is_none(),
        _ => false,
    };
    machine.await_boot(&before, before.node(), is_back).await
}

pub async fn reset(target: &Target, drain: Drain, force: bool, context: &Context) -> Result<()> {
    let (machine, before) = Machine::reach(target, context).await?;
    if let Some(id) = before.node() {
        let leave = async {
            let cluster = Cluster::open(context)?;
            let overview = cluster.overview().await?;
            match overview.records.iter().find(|record| record.id == id) {
                Some(record) => node::take_out(&cluster, &overview, id, &record.name, drain, context).await,
                None => Ok(()),
            }
        };
        let is_out = machine.workspace.removed()?.contains(&id);
        match if is_out { Ok(()) } else { leave.await } {
            Ok(()) => {}
            Err(error) if force => context.output.note(format_args!("warning: it stays in the registry: {error:#}")),
            Err(error) => return Err(error.context("nothing was wiped, and --force would wipe it all the same")),
        }
        machine.workspace.forget(id)?;
    }
    context.output.step(format_args!("Destroying the keys of {}", target.node));
    // A new connection, since the drain may have taken long. The boot ID ties the call to the node that was seen.
    let mut client = direct::reach(&machine.endpoint, before.node(), &machine.owner, &machine.policy).await?.client;
    let again = || format!("to try again, run `cairn node reset {}`", machine.endpoint);
    direct::reply(client.reset(this_boot(&before))).await.with_context(again)?;
    machine.await_boot(&before, None, |after| after.description.state != "starting").await
}

impl<'a> Machine<'a> {
    async fn reach(target: &'a Target, context: &'a Context) -> Result<(Self, Reached)> {
        let workspace = Workspace::open(context)?;
        let (owner, policy) = (workspace.owner()?, workspace.policy()?);
        let (id, endpoint) = address_of(&target.node, context).await?;
        let node = direct::reach(&endpoint, id, &owner, &policy).await?;
        // The network decides who answers at an address.
        ensure!(
            id.is_none() || node.node() == id,
            "{endpoint} is not {}; {}. If you mean this machine, name it by its endpoint",
            target.node,
            node.state()
        );
        Ok((Self { workspace, owner, policy, endpoint, target, context }, node))
    }

    /// `id` is who it should come back as. Without one, it must have lost the identity that it had.
    async fn await_boot(&self, before: &Reached, id: Option<NodeId>, is_back: impl Fn(&Reached) -> bool) -> Result<()> {
        let (name, output) = (&self.target.node, &self.context.output);
        if self.target.wait == 0 {
            return output.result(&json!({ "node": name, "state": null }), format_args!("{name} is rebooting."));
        }
        let mut last_state = String::new();
        let back = async || {
            let after = direct::reach(&self.endpoint, id, &self.owner, &self.policy).await?;
            ensure!(
                after.description.boot_id != before.description.boot_id,
                Unreachable("it has not gone down".into())
            );
            if last_state != after.state() {
                last_state = after.state();
                output.step(format_args!("{name}: {last_state}"));
            }
            ensure!(is_back(&after), Unreachable(after.state()));
            Ok(after)
        };
        let after = direct::persist(self.target.wait, back).await;
        let after = after.with_context(|| format!("{name} is not back at {}; look at its console", self.endpoint))?;
        if id.is_none() && before.node().is_some() && after.node() == before.node() {
            bail!("{name} came back with its old disk; run `cairn node reset {}`", self.endpoint);
        }
        let state = &after.description.state;
        let advice =
            if state == "locked" && after.identity.is_some() { " Unlock it with `cairn recover`." } else { "" };
        output.result(
            &json!({ "node": name, "state": state }),
            format_args!("{name} is back, and {}.{advice}", after.state()),
        )
    }
}

fn this_boot(node: &Reached) -> api::PowerRequest {
    api::PowerRequest { boot_id: node.description.boot_id.clone() }
}
