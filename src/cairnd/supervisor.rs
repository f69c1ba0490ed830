//! Runs the agent's children: services that are kept alive, and tools that run to their end.

use std::collections::btree_map::{BTreeMap, Entry};
use std::ffi::{OsStr, OsString};
use std::io;
use std::process::{ExitStatus, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use cairn_api::ServiceReport;
use cairn_host::child;
use cairn_kube::launch::Launch;
use cairn_os::backoff::Backoff;
use cairn_os::program::IT_SAID;
use cairn_os::tasks::{lock, poll};
use tokio::io::AsyncRead;
use tokio::net::unix::pipe::Receiver;
use tokio::process::{Child, Command};
use tokio::sync::watch;
use tokio::time::{Instant, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::logs::{Logs, last_words};

const FIRST_RESTART: Duration = Duration::from_secs(1);
/// Also how long a service must last to count as having worked.
const LAST_RESTART: Duration = Duration::from_secs(30);
const START_LIMIT: Duration = Duration::from_secs(300);
const START_POLL: Duration = Duration::from_millis(100);
const LAST_WORDS: Duration = Duration::from_secs(1);
const STOP_GRACE: Duration = Duration::from_secs(15);
/// For kubeadm, or for the import of a large image, on an emulated machine.
const TOOL_LIMIT: Duration = Duration::from_secs(30 * 60);

/// What every child is started with.
#[derive(Clone, Default)]
pub struct Conditions {
    pub environment: &'static [(&'static str, &'static str)],
    pub timer_slack: Option<Duration>,
    /// With one, the children share a control group.
    pub cpu_weight: Option<u16>,
}

#[derive(Clone, Default)]
pub struct Supervisor {
    logs: Logs,
    conditions: Conditions,
    /// What a program gets beyond the conditions, from its next start on.
    launches: Arc<Mutex<BTreeMap<&'static str, Launch>>>,
    services: Arc<Mutex<BTreeMap<&'static str, Service>>>,
    stopping: CancellationToken,
    tasks: TaskTracker,
}

#[derive(Clone, Default)]
struct Service {
    /// Its last words, whenever it ends by itself.
    ends: watch::Sender<String>,
    /// Marked as changed to have it started again.
    outdated: watch::Sender<()>,
    report: watch::Sender<ServiceReport>,
    /// Cancelled to end it for good.
    stopping: CancellationToken,
}

impl Supervisor {
    pub fn new(logs: Logs, conditions: Conditions) -> Self {
        Self { logs, conditions, ..Self::default() }
    }

    /// Starts a service, unless it was started before, and waits until it `is_up`.
    ///
    /// If it ends first, that is an error with its reason. Either way it is started again whenever it ends.
    pub async fn start<F: Future<Output = bool>>(
        &self,
        program: &'static str,
        arguments: Vec<OsString>,
        is_up: impl Fn() -> F,
    ) -> Result<()> {
        let mut ends = match lock(&self.services).entry(program) {
            Entry::Occupied(service) => service.get().ends.subscribe(),
            Entry::Vacant(place) => {
                let service = place.insert(Service { stopping: self.stopping.child_token(), ..Service::default() });
                service.report.send_modify(|report| report.name = program.into());
                let ends = service.ends.subscribe();
                self.tasks.spawn(self.clone().keep_alive(program, arguments, service.clone()));
                ends
            }
        };
        tokio::select! {
            up = timeout(START_LIMIT, poll(START_POLL, is_up)) => up.with_context(|| format!("{program} does not answer")),
            _ = ends.changed() => Err(anyhow!("{program} ended{IT_SAID} {}", *ends.borrow())),
        }
    }

    pub fn configure(&self, launch: &Launch) {
        lock(&self.launches).insert(launch.program, launch.clone());
    }

    /// Has a service read its files again.
    pub fn restart(&self, program: &str) {
        if let Some(service) = lock(&self.services).get(program) {
            service.outdated.send_replace(());
        }
    }

    /// Those that were started.
    pub fn services(&self) -> Vec<ServiceReport> {
        let services = lock(&self.services);
        services.values().map(|service| service.report.borrow().clone()).collect()
    }

    async fn keep_alive(self, program: &'static str, arguments: Vec<OsString>, service: Service) {
        let Service { ends, outdated, report, stopping } = service;
        let mut backoff = Backoff::new(FIRST_RESTART, LAST_RESTART);
        while !stopping.is_cancelled() {
            let (began, mut outdated, mut wanted) = (Instant::now(), outdated.subscribe(), false);
            let stop = async { wanted = stopping.run_until_cancelled(outdated.changed()).await.is_some() };
            let earlier = self.logs.end(program);
            report.send_modify(|report| report.running = true);
            let exit = match self.serve(program, &arguments, stop).await {
                Ok(_) if wanted => continue,
                Ok(status) => status.to_string(),
                Err(error) => {
                    self.logs.append(program, format!("cannot run it: {error}\n").as_bytes());
                    "not started".to_owned()
                }
            };
            tracing::warn!("{program} ended ({exit})");
            let words = last_words(&self.logs.lines(program, earlier)).to_owned();
            report.send_modify(|report| {
                (report.running, report.last_exit, report.last_words) = (false, exit, words.clone());
            });
            ends.send_replace(words);
            if began.elapsed() > LAST_RESTART {
                backoff.reset();
            }
            stopping.run_until_cancelled(backoff.wait()).await;
            report.send_modify(|report| report.restarts = report.restarts.saturating_add(1));
        }
        report.send_modify(|report| report.running = false);
    }

    /// Runs a tool, and returns its output. A failure carries the line in which it gave its reason.
    pub async fn run(
        &self,
        program: &'static str,
        arguments: &[impl AsRef<OsStr>],
        mut input: impl AsyncRead + Unpin,
    ) -> Result<String> {
        let spawned = self.spawn(program, arguments, Stdio::piped());
        let (mut child, output) = spawned.with_context(|| format!("cannot run {program}"))?;
        let (stdin, earlier) = (child.stdin.take(), self.logs.end(program));
        let feed = async move {
            // A tool that did not get all of its input says so itself.
            if let Some(mut stdin) = stdin {
                let _ = tokio::io::copy(&mut input, &mut stdin).await;
            }
        };
        let all = async { tokio::join!(child.wait(), feed, self.logs.collect(program, output)).0 };
        let status = timeout(TOOL_LIMIT, all).await.with_context(|| format!("{program} did not finish"))??;
        if !status.success() {
            bail!("{program} failed ({status}){IT_SAID} {}", last_words(&self.logs.lines(program, earlier)));
        }
        Ok(self.logs.read(program, earlier))
    }

    /// Ends one service for good, and leaves the others running.
    pub async fn stop_one(&self, program: &str) {
        let service = lock(&self.services).get(program).cloned();
        if let Some(service) = service {
            service.stopping.cancel();
            // It fails only without a sender, and `service` has one.
            let _ = service.report.subscribe().wait_for(|report| !report.running).await;
        }
    }

    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    async fn serve(&self, program: &'static str, arguments: &[OsString], stop: impl Future) -> io::Result<ExitStatus> {
        let (mut child, output) = self.spawn(program, arguments, Stdio::null())?;
        let logs = self.logs.clone();
        // On its own, since the service's children may hold the pipe for longer.
        let collecting = tokio::spawn(async move { logs.collect(program, output).await });
        let status = tokio::select! {
            status = child.wait() => status,
            _ = stop => child::terminate(&mut child, STOP_GRACE).await,
        };
        let _ = timeout(LAST_WORDS, collecting).await;
        status
    }

    fn spawn(&self, program: &str, arguments: &[impl AsRef<OsStr>], stdin: Stdio) -> io::Result<(Child, Receiver)> {
        let mut command = Command::new(program);
        command.args(arguments).envs(self.conditions.environment.iter().copied()).env_remove("NOTIFY_SOCKET");
        if let Some(launch) = lock(&self.launches).get(program) {
            command.args(&launch.arguments).envs(launch.environment.iter().cloned());
        }
        let (child, output) = child::spawn(command, stdin, self.conditions.timer_slack)?;
        if let Some((id, weight)) = child.id().zip(self.conditions.cpu_weight) {
            child::move_to_cgroup(id, weight)?;
        }
        Ok((child, output))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_service_that_ends_gives_its_reason_and_is_restarted() {
        let supervisor = Supervisor::default();
        let error = supervisor.start("echo", vec!["no config".into()], || async { false }).await.unwrap_err();
        assert_eq!(error.to_string(), "echo ended; it said: no config");
        let twice = async {
            poll(Duration::from_millis(20), || async { supervisor.logs.read("echo", 0).lines().count() >= 2 }).await;
            supervisor.stop().await;
        };
        timeout(Duration::from_secs(60), twice).await.unwrap();
    }

    #[tokio::test]
    async fn a_restart_is_no_failure_and_one_service_is_stopped_while_the_other_goes_on() {
        let supervisor = Supervisor::default();
        let starts = |program| supervisor.logs.read(program, 0).lines().count();
        let running = |name: &str| ServiceReport { name: name.into(), running: true, ..Default::default() };
        for program in ["sh", "bash"] {
            let script = vec!["-c".into(), "echo up; exec sleep 600".into()];
            supervisor.start(program, script, || async { starts(program) == 1 }).await.unwrap();
        }
        supervisor.restart("sh");
        supervisor.start("sh", Vec::new(), || async { starts("sh") == 2 }).await.unwrap();
        assert_eq!(supervisor.services(), ["bash", "sh"].map(running));

        supervisor.stop_one("sh").await;
        let left: Vec<_> = supervisor.services().into_iter().filter(|service| service.running).collect();
        assert_eq!(left, [running("bash")]);
        supervisor.stop().await;
    }

    #[tokio::test]
    async fn a_failed_tool_gives_its_reason() {
        let script = ["-c", "cat >&2; echo 'run with --v=5'; exit 3"];
        let error = Supervisor::default().run("sh", &script, b"no space\n".as_slice()).await.unwrap_err();
        assert_eq!(error.to_string(), "sh failed (exit status: 3); it said: no space");
    }
}
