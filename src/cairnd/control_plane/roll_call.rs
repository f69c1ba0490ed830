//! Which members work at this moment. The registry and Kubernetes both take a while to notice that one has stopped.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use cairn_kube::dns;
use cairn_model::{NodeId, Phase, Record};
use cairn_registry::heartbeats::Heard;
use futures::StreamExt;
use tokio::time::{Instant, sleep, timeout};

use super::{ControlPlane, gathering};

const CALLS_AT_ONCE: usize = 64;
/// How many heartbeats a node may miss.
const PATIENCE: u32 = 3;

#[derive(Default)]
pub struct RollCall {
    /// Why a member is not healthy, by its name.
    pub problems: BTreeMap<String, String>,
    /// The names of those whose kubelet has not spoken in this boot, so that their Node's status is an old one.
    pub absent: HashSet<String>,
    /// The control planes that are there, with a ready API server.
    pub serving: Vec<NodeId>,
    /// Empty if pods can resolve the cluster's names.
    pub dns_problem: String,
}

pub async fn hold(plane: &ControlPlane) -> RollCall {
    let ranges = plane.spec.get().ranges;
    let dns = timeout(plane.store.timing.etcd * 2, dns::check(&plane.kubernetes, &ranges));
    let (roll, dns) = tokio::join!(call_members(plane), dns);
    let dns_problem = match dns.context("Kubernetes did not say").flatten() {
        Ok(unready) => {
            let present = unready.iter().find(|name| !roll.absent.contains(*name));
            present.map(|name| format!("kube-proxy is not ready on {name}")).unwrap_or_default()
        }
        Err(error) => format!("{error:#}"),
    };
    RollCall { dns_problem, ..roll }
}

/// It is quick while all are there, and otherwise waits for the heartbeats of those that are missing.
async fn call_members(plane: &ControlPlane) -> RollCall {
    let (timing, began) = (plane.store.timing, Instant::now());
    let limit = timing.heartbeat * PATIENCE;
    let members = plane.store.records(|record| record.node.is_some() && record.phase == Phase::Member);
    let expected: Vec<_> = members.iter().filter(|record| record.healthy).collect();

    let calls: Vec<_> = expected.iter().map(|record| call(plane, record)).collect();
    let answers = futures::stream::iter(calls).buffer_unordered(CALLS_AT_ONCE).take_until(sleep(limit));
    let answered: HashSet<NodeId> = answers.collect::<Vec<_>>().await.into_iter().flatten().collect();
    loop {
        let asked = began.elapsed();
        let heard = gathering::conditions(plane, 0, |other| answered.contains(&other.id)).await;
        // A heartbeat from before this call proves nothing, unless the node has answered too.
        let is_there = |id| is_heard(&heard, id, if answered.contains(&id) { asked + limit } else { asked });
        if asked >= limit || expected.iter().all(|record| is_there(record.id)) {
            return tally(&members, &heard, is_there);
        }
        sleep(timing.round).await;
    }
}

/// A locked node has no certificate, so it cannot answer.
async fn call(plane: &ControlPlane, record: &Record) -> Option<NodeId> {
    (record.id == plane.peers.id || plane.peers.dial(record).await.is_ok()).then_some(record.id)
}

fn is_heard(heard: &Heard, id: NodeId, within: Duration) -> bool {
    heard.conditions.get(&id).map_or(heard.holders.contains(&id), |last| Duration::from_millis(last.age) <= within)
}

fn tally(members: &[Arc<Record>], heard: &Heard, is_there: impl Fn(NodeId) -> bool) -> RollCall {
    let mut roll = RollCall::default();
    for record in members {
        let name = record.name.to_string();
        let is_silent = !record.healthy || !is_there(record.id);
        if is_silent || heard.condition(record.id).is_some_and(|condition| !condition.unfinished.is_empty()) {
            roll.absent.insert(name.clone());
        }
        let problem = match is_silent {
            true => Some("it sends no heartbeats, so it is off, locked or cut off".into()),
            false => heard.problem(record),
        };
        if !is_silent && record.is_control_plane() && record.status().is_some_and(|status| status.api_ready) {
            roll.serving.push(record.id);
        }
        roll.problems.extend(problem.map(|problem| (name, problem)));
    }
    roll
}
