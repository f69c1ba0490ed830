//! The flags and the JSON report of Ginkgo, in which both suites are written.

use std::time::Duration;

use serde::Deserialize;

use crate::results::{Attempt, Outcome};

/// For a program to start, and to clear up once its time is over.
pub const SPARE_TIME: Duration = Duration::from_secs(300);
/// The log has the rest.
const REASON_CHARACTERS: usize = 500;
/// What fails the test that runs when `--ginkgo.timeout` is over. A test's own time limit has other words.
const CUT: &str = "A suite timeout occurred";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Report {
    spec_reports: Vec<Spec>,
}

/// A test, or a step before or after all tests.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Spec {
    container_hierarchy_texts: Option<Vec<String>>,
    leaf_node_text: String,
    leaf_node_type: String,
    state: String,
    /// In nanoseconds.
    run_time: u64,
    failure: Option<Failure>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Failure {
    message: String,
}

/// Has a suite run these tests, once each.
pub fn flags(names: &[String], limit: Duration) -> Vec<String> {
    let mut flags = vec!["--ginkgo.no-color".into(), format!("--ginkgo.timeout={}s", limit.as_secs())];
    flags.extend(names.iter().map(|name| format!(r"--ginkgo.focus= \Q{name}\E$")));
    flags
}

impl Report {
    pub fn parse(text: &str) -> Self {
        let [report] = serde_json::from_str(text).unwrap_or_else(|error| panic!("no report ({error}) in {text:.2000}"));
        report
    }

    /// The tests that a dry run would have run.
    pub fn listed(&self) -> Vec<String> {
        let tests = self.spec_reports.iter().filter(|spec| spec.is_test() && spec.state == "passed");
        let mut names: Vec<String> = tests.map(Spec::name).collect();
        names.sort();
        assert!(!names.is_empty(), "the suite lists no test");
        assert!(names.windows(2).all(|pair| pair[0] != pair[1]), "two tests have one name");
        names
    }

    /// A failure outside the tests is the cluster's, and ends the batch.
    pub fn attempts(&self, names: &[String]) -> Vec<(String, Attempt)> {
        for step in self.spec_reports.iter().filter(|spec| !spec.is_test()) {
            let Attempt { outcome, reason, .. } = step.attempt();
            assert!(outcome != Outcome::Failed, "{} failed: {}", step.leaf_node_type, reason.unwrap_or_default());
        }
        let tests = self.spec_reports.iter().filter(|spec| spec.is_test());
        let mut attempts: Vec<_> = tests.map(|spec| (spec.name(), spec.attempt())).collect();
        attempts.retain(|(name, _)| names.contains(name));
        assert_eq!(attempts.len(), names.len(), "the report lacks one of {names:?}");
        attempts
    }
}

impl Spec {
    fn is_test(&self) -> bool {
        self.leaf_node_type == "It"
    }

    fn name(&self) -> String {
        let texts = self.container_hierarchy_texts.iter().flatten().chain([&self.leaf_node_text]);
        texts.filter(|text| !text.is_empty()).map(String::as_str).collect::<Vec<_>>().join(" ")
    }

    fn attempt(&self) -> Attempt {
        let message = self.failure.as_ref().map(|failure| failure.message.as_str());
        let (outcome, reason) = match (self.state.as_str(), message) {
            ("passed", _) => (Outcome::Passed, None),
            ("skipped", None) | ("timedout", Some(CUT)) => (Outcome::NotReached, Some("its batch ran out of time")),
            ("skipped" | "pending", _) => (Outcome::Skipped, message),
            _ => (Outcome::Failed, message),
        };
        let reason = reason.map(|text| text.chars().take(REASON_CHARACTERS).collect());
        Attempt { outcome, reason, seconds: Duration::from_nanos(self.run_time).as_secs(), log: None }
    }
}
