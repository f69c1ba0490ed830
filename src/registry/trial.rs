//! A new specification is tried on one node, then on all, and only then replaces the one that holds.

use std::collections::BTreeSet;

use cairn_model::{NodeId, Phase, Record};
use serde::{Deserialize, Serialize};

use super::View;
use super::heartbeats::Heard;

/// Absent once a trial has passed.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Trial {
    Running(Running),
    /// `version` is the one that took the change back.
    Failed {
        version: u64,
        cause: String,
    },
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Running {
    pub version: u64,
    /// Encrypted like the one that holds, and in base64.
    pub spec: String,
    /// The one node that tries it. Once that has passed, there is none, and all do.
    pub only: Option<NodeId>,
    /// The nodes that were down when all began to try it, so that their silence says nothing.
    pub down: BTreeSet<NodeId>,
}

/// Whose turn it is to start its API server with new settings. Absent while no API server is changing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    Turn(NodeId),
    /// No other API server tries this version of the specification.
    Failed {
        version: u64,
        cause: String,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    /// For the nodes with these names.
    Wait(Vec<String>),
    Passed,
    Failed(String),
}

impl View {
    pub fn running_trial(&self) -> Option<&Running> {
        match &self.trial {
            Some(Trial::Running(trial)) => Some(trial),
            _ => None,
        }
    }

    /// Whether a control plane may stop its API server for `version`. `serving` says that the server is ready.
    pub fn may_restart(&self, id: NodeId, version: u64, serving: bool) -> bool {
        let is_up = |record: &Record| record.is_live() && record.healthy;
        let is_free = match &self.restart {
            None => true,
            // One that has lost power must not keep the turn.
            Some(Restart::Turn(holder)) => *holder == id || !self.records.get(holder).is_some_and(|it| is_up(it)),
            Some(Restart::Failed { version: failed, .. }) => version > *failed,
        };
        let others = self.control_planes().filter(|other| other.id != id && is_up(other));
        let ready: Vec<_> = others.map(|other| other.status().is_some_and(|status| status.api_ready)).collect();
        // The last one that serves lets those go first that have nothing to lose.
        is_free && (!serving || ready.is_empty() || ready.contains(&true))
    }
}

impl Running {
    pub fn includes(&self, id: NodeId) -> bool {
        self.only.is_none_or(|only| only == id)
    }

    /// The same trial, once its first node has passed.
    pub fn on_all(&self, view: &View) -> Self {
        let down = view.records.values().filter(|record| record.node.is_some() && !is_up(record));
        Self { only: None, down: down.map(|record| record.id).collect(), ..self.clone() }
    }

    /// `heard` must be of version 0.
    pub fn judge(&self, view: &View, heard: &Heard) -> Verdict {
        if let Some(Restart::Failed { version, cause }) = &view.restart
            && *version == self.version
        {
            return Verdict::Failed(format!("an API server did not come up with the new settings ({cause})"));
        }
        if self.only.is_some_and(|only| view.live(only).is_none_or(|record| record.is_isolated())) {
            return Verdict::Failed("the node that tried the change has left the cluster".into());
        }
        let was_up =
            |record: &Record| self.includes(record.id) && takes_part(record) && !self.down.contains(&record.id);
        let is_silent =
            |record: &Record| record.phase == Phase::Member && !record.healthy && heard.condition(record.id).is_none();
        if let Some(record) = view.records.values().find(|record| was_up(record) && is_silent(record)) {
            return Verdict::Failed(format!("{} fell silent while it tried the change", record.name));
        }
        let mut waiting = Vec::new();
        for record in
            view.records.values().filter(|record| was_up(record) || (is_up(record) && self.includes(record.id)))
        {
            match heard.condition(record.id) {
                Some(condition) if condition.tried_version < self.version => waiting.push(record.name.to_string()),
                Some(condition) if condition.fails_trial => {
                    return Verdict::Failed(format!("{}: {}", record.name, condition.fault));
                }
                None if !heard.holders.contains(&record.id) => waiting.push(record.name.to_string()),
                // It has passed, or takes no part in trials.
                _ => {}
            }
        }
        if waiting.is_empty() { Verdict::Passed } else { Verdict::Wait(waiting) }
    }
}

/// The node to try a change first.
pub fn first_node(view: &View, heard: &Heard) -> Option<NodeId> {
    let rank = |record: &Record| match (record.is_control_plane(), heard.problem(record).is_none()) {
        // Only the failure of a sound node says something, and a worker has the least to lose.
        (false, true) => 0,
        // The last API server that serves would wait for this one to go first.
        (true, _) if record.status().is_some_and(|status| !status.api_ready) => 1,
        (true, true) => 2,
        (_, false) => 3,
    };
    let able = view.records.values().filter(|record| is_up(record) && heard.condition(record.id).is_some());
    able.min_by_key(|&record| (rank(record), &record.name)).map(|record| record.id)
}

fn is_up(record: &Record) -> bool {
    takes_part(record) && record.healthy
}

/// A control plane that is joining does, since the change may be what lets it finish.
fn takes_part(record: &Record) -> bool {
    let is_in = record.phase == Phase::Member || (record.is_joining() && record.is_control_plane());
    is_in && record.node.is_some() && !record.is_isolated()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use cairn_api::{HeardCondition, NodeCondition};

    use super::super::view::tests::sample;
    use super::*;

    const VERSION: u64 = 7;

    struct Cluster {
        view: View,
        heard: Heard,
    }

    impl Cluster {
        /// `first` and `worker` are sound, and have the version before.
        fn new() -> Self {
            let mut cluster = Self { view: sample(), heard: Heard::default() };
            for name in ["first", "worker"] {
                cluster.set_healthy(name, true);
                cluster.says(name, VERSION - 1, "", false);
            }
            cluster
        }

        fn id(&self, name: &str) -> NodeId {
            self.view.records.values().find(|record| record.name.as_str() == name).unwrap().id
        }

        fn set_healthy(&mut self, name: &str, healthy: bool) {
            let id = self.id(name);
            let record = Arc::make_mut(self.view.records.get_mut(&id).unwrap());
            (record.healthy, record.phase) = (healthy, Phase::Member);
            record.node.as_mut().unwrap().status.api_ready = true;
        }

        fn says(&mut self, name: &str, tried_version: u64, fault: &str, fails_trial: bool) {
            let condition = NodeCondition { tried_version, fault: fault.into(), fails_trial, ..Default::default() };
            self.heard.conditions.insert(self.id(name), HeardCondition { condition: Some(condition), age: 0 });
        }

        fn trial(&self, only: Option<&str>) -> Running {
            let only = only.map(|name| self.id(name));
            Running { version: VERSION, spec: String::new(), only, down: BTreeSet::new() }
        }

        fn judge(&self, only: Option<&str>) -> Verdict {
            self.trial(only).judge(&self.view, &self.heard)
        }
    }

    #[test]
    fn an_api_server_that_is_down_goes_before_the_last_that_serves() {
        let mut cluster = Cluster::new();
        let (first, other) = (cluster.id("first"), cluster.id("worker"));
        let mut record =
            Record { id: other, name: "other".parse().unwrap(), ..Record::clone(&cluster.view.records[&first]) };
        record.node.as_mut().unwrap().status.api_ready = false;
        cluster.view.records.insert(other, Arc::new(record));
        assert_eq!(first_node(&cluster.view, &cluster.heard), Some(other));
        assert!(cluster.view.may_restart(other, VERSION, false));
    }

    #[test]
    fn a_sound_worker_goes_first() {
        let mut cluster = Cluster::new();
        assert_eq!(first_node(&cluster.view, &cluster.heard), Some(cluster.id("worker")));
        cluster.says("worker", VERSION - 1, "the kubelet keeps ending", false);
        assert_eq!(first_node(&cluster.view, &cluster.heard), Some(cluster.id("first")));
    }

    #[test]
    fn only_a_fault_in_what_changes_fails_a_trial() {
        let mut cluster = Cluster::new();
        cluster.says("worker", VERSION - 1, "of the trial before", true);
        assert_eq!(cluster.judge(Some("worker")), Verdict::Wait(vec!["worker".into()]));
        cluster.says("worker", VERSION, "an old fault", false);
        assert_eq!(cluster.judge(Some("worker")), Verdict::Passed);
        assert_eq!(cluster.judge(None), Verdict::Wait(vec!["first".into()]));
        cluster.says("first", VERSION, "a new fault", true);
        assert_eq!(cluster.judge(None), Verdict::Failed("first: a new fault".into()));
    }

    #[test]
    fn silence_fails_a_trial_unless_the_node_was_down_before() {
        let mut cluster = Cluster::new();
        cluster.set_healthy("worker", false);
        cluster.heard.conditions.clear();
        cluster.says("first", VERSION, "", false);
        for only in [Some("worker"), None] {
            assert_eq!(cluster.judge(only), Verdict::Failed("worker fell silent while it tried the change".into()));
        }
        let later = cluster.trial(Some("first")).on_all(&cluster.view);
        assert_eq!(later.judge(&cluster.view, &cluster.heard), Verdict::Passed);

        cluster.view.restart = Some(Restart::Failed { version: VERSION, cause: "first: no".into() });
        assert!(matches!(cluster.judge(None), Verdict::Failed(cause) if cause.contains("API server")));
    }
}
