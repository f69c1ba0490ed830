//! Runs `cairn` as a child, so that a local cluster takes no path that a production one does not.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result};
use cairn_attest::{Refusal, RefusalCode};
use cairn_os::namespace;
use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};

use super::Progress;

/// Far more than any command prints.
const MAX_OUTPUT: u64 = 16 << 20;

/// A command's own error and exit status, to be passed on as they are.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct CommandFailed {
    pub status: u8,
    message: String,
}

/// The `cairn` executable.
pub struct Cairn(pub PathBuf);

impl Cairn {
    pub(super) fn command(&self, workspace: &Path) -> std::process::Command {
        let mut command = std::process::Command::new(&self.0);
        command.arg("--workspace").arg(workspace).arg("--json");
        command
    }

    /// Returns the command's JSON, and hands its steps to `progress`.
    pub(super) async fn run(
        &self,
        workspace: &Path,
        arguments: &[&dyn AsRef<OsStr>],
        progress: Progress<'_>,
    ) -> Result<Value> {
        let mut command = self.command(workspace);
        command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        namespace::die_with_parent(&mut command);
        let spawned = tokio::process::Command::from(command).kill_on_drop(true).spawn();
        let mut child = spawned.with_context(|| format!("cannot run {}", self.0.display()))?;
        let (stdout, stderr) = child.stdout.take().zip(child.stderr.take()).context("the child has no pipes")?;

        let (mut result, mut message) = (Vec::new(), String::new());
        let read_result = async { stdout.take(MAX_OUTPUT).read_to_end(&mut result).await };
        let read_steps = async {
            let mut lines = BufReader::new(stderr.take(MAX_OUTPUT)).lines();
            while let Some(line) = lines.next_line().await? {
                match line.strip_prefix("error: ") {
                    _ if !message.is_empty() => message.extend(["\n", &line]),
                    Some(cause) => message.push_str(cause),
                    None => progress(without_time(&line)),
                }
            }
            Ok(())
        };
        let (_, (), status) = tokio::try_join!(read_result, read_steps, child.wait())?;

        if !status.success() {
            let message = if message.is_empty() { format!("cairn ended with {status}") } else { message };
            if let Some(code) = serde_json::from_slice::<Value>(&result).unwrap_or_default()["error"]["code"].as_str() {
                return Err(Refusal::new(RefusalCode::named(code), message).into());
            }
            let status = status.code().and_then(|code| u8::try_from(code).ok()).unwrap_or(1);
            return Err(CommandFailed { status, message }.into());
        }
        serde_json::from_slice(&result).context("cairn printed no JSON")
    }
}

/// The child counts from its own start, and the user wants one clock.
fn without_time(line: &str) -> &str {
    line.strip_prefix('[').and_then(|rest| rest.split_once("] ")).map_or(line, |(_, step)| step)
}
