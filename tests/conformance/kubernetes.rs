//! Kubernetes' `[Conformance]` tests.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use cairn_model::ports::KUBERNETES_API;
use tempfile::NamedTempFile;

use crate::ginkgo::{self, Report};
use crate::lab::{Lab, Running, read_text, run};
use crate::programs::Programs;
use crate::results::Run;

pub fn runs_alone(name: &str) -> bool {
    name.contains("[Serial]")
}

/// Holds the tests that the program finds against the list that Kubernetes publishes.
pub fn list(programs: &Programs) -> Vec<String> {
    let report = NamedTempFile::new().unwrap();
    let mut command = Command::new(programs.path("e2e.test"));
    command.args(["--ginkgo.dry-run", r"--ginkgo.focus=\[Conformance\]", "--ginkgo.json-report"]).arg(report.path());
    run(&mut command).text();
    let names = Report::parse(&read_text(report.path())).listed();
    let published = fs::read_to_string(programs.source("test/conformance/testdata/conformance.yaml")).unwrap();
    assert_eq!(names.len(), published.matches("- testname:").count(), "the suite and its list differ");
    names
}

pub struct Runner<'a> {
    lab: &'a Lab,
    program: PathBuf,
    kubeconfig: PathBuf,
}

impl<'a> Runner<'a> {
    /// The suite runs on the cluster's bridge, from where no address that it dials leads out.
    pub fn new(lab: &'a Lab, programs: &Programs) -> Self {
        let mut config = run(&mut lab.kubectl(&["config", "view", "--raw", "--minify", "--output=json"])).json();
        let cluster = &mut config["clusters"][0]["cluster"];
        cluster["server"] = format!("https://{}:{KUBERNETES_API}", lab.cluster().plan.nodes[0].address()).into();
        cluster["tls-server-name"] = "kubernetes".into();
        let kubeconfig = lab.scratch.path().join("kubeconfig");
        cairn_os::files::write(&kubeconfig, config.to_string(), cairn_os::files::SECRET).unwrap();
        Self { lab, program: programs.path("e2e.test"), kubeconfig }
    }

    pub fn run(&self, names: &[String], limit: Duration) -> Run {
        let report = NamedTempFile::new().unwrap();
        let mut command = self.lab.on_underlay(&self.program);
        // Neither the user's proxy nor the user's settings for kubectl.
        command.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("HOME", self.lab.scratch.path());
        command.env("GOGC", "400");
        command.arg("--kubeconfig").arg(&self.kubeconfig).args(["--provider=skeleton", "--ginkgo.v"]);
        command.args(ginkgo::flags(names, limit)).arg("--ginkgo.silence-skips");
        command.arg("--ginkgo.json-report").arg(report.path());
        let finished = Running::start(&mut command).finish(limit + ginkgo::SPARE_TIME);
        let output = format!("{}{}", String::from_utf8_lossy(&finished.stdout), finished.stderr);
        let report = read_text(report.path());
        assert!(!report.is_empty(), "the suite wrote no report:\n{output}");
        Run { attempts: Report::parse(&report).attempts(names), output }
    }
}
