//! Runs the agent's children: services that are kept alive, and tools that run to their end.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::process::Stdio;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::io::AsyncRead;
use tokio::process::Command;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::Logs;
use crate::host::child;

const FIRST_RESTART: Duration = Duration::from_secs(1);
/// Also how long a service must last to count as having worked.
const LAST_RESTART: Duration = Duration::from_secs(30);
const STOP_GRACE: Duration = Duration::from_secs(15);
/// For kubeadm, or for the import of a large image, on an emulated machine.
const TOOL_LIMIT: Duration = Duration::from_secs(30 * 60);

pub struct Supervisor {
    logs: Logs,
    started: Mutex<BTreeSet<&'static str>>,
    stopping: CancellationToken,
    tasks: TaskTracker,
}

impl Supervisor {
    pub fn new(logs: Logs) -> Self {
        Self { logs, started: Mutex::default(), stopping: CancellationToken::new(), tasks: TaskTracker::new() }
    }

    /// Starts a service, unless it was started before, and starts it again whenever it ends.
    pub fn keep_alive(&self, program: &'static str, arguments: Vec<OsString>) {
        if !self.started.lock().unwrap_or_else(PoisonError::into_inner).insert(program) {
            return;
        }
        let (logs, stopping) = (self.logs.clone(), self.stopping.clone());
        self.tasks.spawn(async move {
            let mut pause = FIRST_RESTART;
            while !stopping.is_cancelled() {
                let began = Instant::now();
                match serve(program, &arguments, &logs, &stopping).await {
                    Ok(status) => tracing::warn!("{program} ended ({status})"),
                    Err(error) => tracing::error!("cannot run {program}: {error}"),
                }
                if began.elapsed() > LAST_RESTART {
                    pause = FIRST_RESTART;
                }
                stopping.run_until_cancelled(sleep(pause)).await;
                pause = (pause * 2).min(LAST_RESTART);
            }
        });
    }

    /// Runs a tool. A failure carries the line in which it gave its reason.
    pub async fn run(
        &self,
        program: &'static str,
        arguments: &[impl AsRef<OsStr>],
        mut input: impl AsyncRead + Unpin,
    ) -> Result<()> {
        let (mut child, output) = child::spawn(command(program, arguments), Stdio::piped())
            .with_context(|| format!("cannot run {program}"))?;
        let stdin = child.stdin.take();
        let feed = async move {
            // A tool that did not get all of its input says so itself.
            if let Some(mut stdin) = stdin {
                let _ = tokio::io::copy(&mut input, &mut stdin).await;
            }
        };
        let all = async { tokio::join!(child.wait(), feed, self.logs.collect(program, output)).0 };
        let status = timeout(TOOL_LIMIT, all).await.with_context(|| format!("{program} did not finish"))??;
        if !status.success() {
            let said = self.logs.read(program);
            // kubeadm ends with advice on how to see a stack trace.
            let reason = said.lines().rfind(|line| !line.trim().is_empty() && !line.contains("--v=5"));
            bail!("{program} failed ({status}): {}", reason.unwrap_or("it gave no reason"));
        }
        Ok(())
    }

    pub async fn stop(&self) {
        self.stopping.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}

async fn serve(
    program: &'static str,
    arguments: &[OsString],
    logs: &Logs,
    stopping: &CancellationToken,
) -> std::io::Result<std::process::ExitStatus> {
    let (mut child, output) = child::spawn(command(program, arguments), Stdio::null())?;
    let logs = logs.clone();
    // On its own, since the service's children may hold the pipe for longer.
    tokio::spawn(async move { logs.collect(program, output).await });
    match stopping.run_until_cancelled(child.wait()).await {
        Some(status) => status,
        None => child::terminate(&mut child, STOP_GRACE).await,
    }
}

fn command(program: &str, arguments: &[impl AsRef<OsStr>]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments);
    command
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_service_is_restarted_and_then_stopped() {
        let supervisor = Supervisor::new(Logs::default());
        supervisor.keep_alive("echo", vec!["up".into()]);
        let twice = async {
            while supervisor.logs.read("echo").lines().count() < 2 {
                sleep(Duration::from_millis(20)).await;
            }
            supervisor.stop().await;
        };
        timeout(Duration::from_secs(60), twice).await.unwrap();
    }

    #[tokio::test]
    async fn a_failed_tool_gives_its_reason() {
        let script = ["-c", "cat >&2; echo 'run with --v=5'; exit 3"];
        let error = Supervisor::new(Logs::default()).run("sh", &script, b"no space\n".as_slice()).await.unwrap_err();
        assert_eq!(error.to_string(), "sh failed (exit status: 3): no space");
    }
}
