//! From machines that have power to a cluster that serves.

use std::ffi::OsStr;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use cairn_model::Role;
use futures::stream::{FuturesUnordered, StreamExt};
use serde::Deserialize;
use tokio::time::{Instant, sleep};

use super::{Cairn, Cluster, Node, Progress, console};

/// Emulated nodes that share a few cores take minutes to start their first pods.
const READY_TIME: Duration = Duration::from_secs(900);
const POLL: Duration = Duration::from_secs(3);

/// What `cairn node list` and `cairn status` print.
#[derive(Deserialize)]
struct Status {
    nodes: Vec<Listed>,
    dns_problem: Option<String>,
}

#[derive(Deserialize)]
struct Listed {
    name: String,
    state: String,
    ready: bool,
}

/// What has become of a node that was once admitted.
#[derive(Debug, PartialEq, Eq)]
enum Return {
    Member,
    Awaited,
    /// Its disk may still hold something of worth, so only the user wipes it.
    Removed,
    /// It was removed and reset, and can be admitted anew.
    Blank,
    /// It was reset, yet the cluster still has its name.
    Lost,
}

/// Admits the control planes one at a time, as etcd needs, and then all workers at once.
pub async fn form(cairn: &Cairn, cluster: &mut Cluster, progress: Progress<'_>) -> Result<()> {
    resume(cairn, cluster, progress).await?;
    let workspace = cluster.workspace.clone();
    let waiting = cluster.plan.nodes.iter().copied().filter(|node| !node.member && !node.removed);
    let (workers, control_planes): (Vec<Node>, Vec<Node>) = waiting.partition(|node| node.role == Role::Worker);
    for batch in control_planes.chunks(1).chain([workers.as_slice()]) {
        let is_first = !cluster.plan.nodes.iter().any(|node| node.member);
        let mut admissions: FuturesUnordered<_> =
            batch.iter().map(|node| admit(cairn, &workspace, *node, is_first, progress)).collect();
        while let Some(admitted) = admissions.next().await {
            let node = admitted?;
            cluster.plan.nodes.iter_mut().for_each(|planned| planned.member |= *planned == node);
            cluster.save()?;
        }
    }
    until_serving(cairn, cluster, progress).await
}

async fn admit(cairn: &Cairn, workspace: &Path, node: Node, is_first: bool, progress: Progress<'_>) -> Result<Node> {
    let (name, endpoint) = (node.name(), node.endpoint().to_string());
    let admitted = if is_first {
        progress(&format!("Starting the cluster on {name}"));
        cairn.run(workspace, &[&"init", &endpoint], progress).await
    } else {
        progress(&format!("Adding {name}"));
        cairn.run(workspace, &[&"node", &"add", &endpoint, &"--role", &node.role.as_str()], progress).await
    };
    admitted.context(name).map(|_| node)
}

/// Waits for the nodes that were members before, and notes in the plan which of them no longer are.
async fn resume(cairn: &Cairn, cluster: &mut Cluster, progress: Progress<'_>) -> Result<()> {
    let deadline = Instant::now() + READY_TIME;
    loop {
        let admitted = cluster.plan.nodes.iter().filter(|node| node.member || node.removed);
        let states: Vec<_> = admitted.map(|node| (*node, console::state(cluster, node))).collect();
        let planes = states.iter().filter(|(node, _)| node.role == Role::ControlPlane);
        let mut planes: Vec<&str> = planes.map(|(_, state)| state.as_str()).collect();
        planes.retain(|state| !["pristine", "removed"].contains(state));
        let registry = match planes.contains(&"member") {
            true => ask(cairn, cluster, &[&"node", &"list"]).await.ok(),
            false => None,
        };

        let outcome = |node: &Node, state: &str| judge(state, registry.as_ref().map(|registry| registry.has(node)));
        if let Some((lost, _)) = states.iter().find(|(node, state)| outcome(node, state) == Return::Lost) {
            let name = lost.name();
            bail!("{name} was reset, and the cluster still lists it; run `cairn node remove {name}`, then this again");
        }
        let Some((late, state)) = states.iter().find(|(node, state)| outcome(node, state) == Return::Awaited) else {
            return note(cluster, states.iter().map(|(node, state)| (*node, outcome(node, state))), progress);
        };
        if planes.is_empty() || Instant::now() > deadline {
            bail!("{} was a member, and is now {state:?}; see {}", late.name(), cluster.console(late).display());
        }
        if planes.iter().all(|state| *state == "locked") {
            cairn.run(&cluster.workspace, &[&"recover"], progress).await?;
        }
        sleep(POLL).await;
    }
}

/// Only the registry tells a removed node from one that waits for its key. `is_listed` is `None` until it answers.
fn judge(console_state: &str, is_listed: Option<bool>) -> Return {
    match (is_listed, console_state) {
        (None, _) | (_, "" | "starting") => Return::Awaited,
        (Some(true), "member") => Return::Member,
        (Some(true), "pristine") => Return::Lost,
        (Some(true), _) => Return::Awaited,
        (Some(false), "pristine") => Return::Blank,
        (Some(false), _) => Return::Removed,
    }
}

fn note(cluster: &mut Cluster, returns: impl Iterator<Item = (Node, Return)>, progress: Progress) -> Result<()> {
    for (node, outcome) in returns {
        for planned in cluster.plan.nodes.iter_mut().filter(|planned| **planned == node) {
            (planned.member, planned.removed) = (outcome == Return::Member, outcome == Return::Removed);
        }
        if outcome == Return::Removed {
            let (name, endpoint) = (node.name(), node.endpoint());
            progress(&format!(
                "Leaving out {name}, which was removed; after `cairn node reset {endpoint}` it is added"
            ));
        }
    }
    cluster.save()
}

async fn until_serving(cairn: &Cairn, cluster: &Cluster, progress: Progress<'_>) -> Result<()> {
    progress("Waiting until every node is Ready, and DNS answers");
    let deadline = Instant::now() + READY_TIME;
    loop {
        let status = ask(cairn, cluster, &[&"status"]).await;
        let Err(cause) = status.and_then(|status| status.check_serving(&cluster.plan.nodes)) else { return Ok(()) };
        if Instant::now() > deadline {
            let advice = "see the nodes' console.log, and resume it with `cairn local up`";
            return Err(cause.context(format!("the cluster is not ready after {READY_TIME:?} ({advice})")));
        }
        sleep(POLL).await;
    }
}

async fn ask(cairn: &Cairn, cluster: &Cluster, arguments: &[&dyn AsRef<OsStr>]) -> Result<Status> {
    Ok(serde_json::from_value(cairn.run(&cluster.workspace, arguments, &|_| ()).await?)?)
}

impl Status {
    fn has(&self, node: &Node) -> bool {
        self.nodes.iter().any(|listed| listed.name == node.name() && listed.state != "leaving")
    }

    fn check_serving(&self, planned: &[Node]) -> Result<()> {
        let is_ready = |name: &String| self.nodes.iter().any(|listed| listed.ready && listed.name == *name);
        let members = planned.iter().filter(|node| node.member);
        let waiting: Vec<String> = members.map(Node::name).filter(|name| !is_ready(name)).collect();
        ensure!(waiting.is_empty(), "still waiting for {}", waiting.join(", "));
        match &self.dns_problem {
            Some(problem) => bail!("DNS does not serve: {problem}"),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn status(dns_problem: Value) -> Status {
        let nodes = json!([
            { "name": "control-plane-1", "state": "member", "ready": true },
            { "name": "worker-2", "state": "leaving", "ready": false },
        ]);
        serde_json::from_value(json!({ "nodes": nodes, "dns_problem": dns_problem })).unwrap()
    }

    fn member(role: Role, number: u8) -> Node {
        Node { member: true, ..Node::new(role, number) }
    }

    #[test]
    fn ready_nodes_are_not_enough_without_dns() {
        let planned = [member(Role::ControlPlane, 1)];
        assert!(status(Value::Null).check_serving(&planned).is_ok());
        let error = status("CoreDNS is not ready".into()).check_serving(&planned).unwrap_err();
        assert!(error.to_string().contains("CoreDNS is not ready"), "{error}");
    }

    #[test]
    fn a_removed_worker_is_left_out_until_it_is_reset() {
        let (workspace, registry) = (tempfile::tempdir().unwrap(), status(Value::Null));
        let mut cluster = Cluster::create(workspace.path(), false).unwrap();
        cluster.plan.nodes = vec![member(Role::ControlPlane, 1), member(Role::Worker, 1), member(Role::Worker, 2)];
        assert!(registry.check_serving(&cluster.plan.nodes).is_err());
        let mut resume_with = |states: [&str; 3]| {
            let nodes = cluster.plan.nodes.clone().into_iter().zip(states);
            let returns = nodes.map(|(node, state)| (node, judge(state, Some(registry.has(&node)))));
            note(&mut cluster, returns, &|_| ()).unwrap();
            Cluster::open(workspace.path()).unwrap().plan.nodes
        };
        let flags = |nodes: &[Node]| nodes.iter().map(|node| (node.member, node.removed)).collect::<Vec<_>>();

        // After a power cut, a removed node only knows that it is locked.
        let nodes = resume_with(["member", "removed", "locked"]);
        assert_eq!(flags(&nodes), [(true, false), (false, true), (false, true)]);
        assert!(registry.check_serving(&nodes).is_ok());
        assert_eq!(
            flags(&resume_with(["member", "pristine", "locked"])),
            [(true, false), (false, false), (false, true)]
        );
    }

    #[test]
    fn nobody_is_given_up_before_the_registry_and_the_node_have_spoken() {
        for (state, is_listed) in
            [("locked", None), ("member", None), ("locked", Some(true)), ("starting", Some(false))]
        {
            assert_eq!(judge(state, is_listed), Return::Awaited, "{state} {is_listed:?}");
        }
        assert_eq!(judge("pristine", Some(true)), Return::Lost);
    }
}
