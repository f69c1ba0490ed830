//! A child of the supervisor, with its output in files of bounded size.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, killpg};
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::Pid;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::process::Child;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use crate::local::console;

/// A log is renamed to `*.old` at this size and at each start, so it takes at most twice this.
const MAX_LOG_BYTES: usize = 1 << 20;
/// These programs start in milliseconds, but the host may be very busy.
const START_TIME: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(20);
/// A killed process lingers only while the kernel finishes its I/O.
const END_TIME: Duration = Duration::from_secs(30);

pub struct Process {
    child: Child,
    log: PathBuf,
    recorders: JoinSet<()>,
}

impl Process {
    /// Standard error goes to `log`, and standard output to `output` or nowhere.
    /// The child is in the namespaces of the calling thread.
    pub fn spawn(mut command: Command, log: &Path, output: Option<&Path>) -> Result<Self> {
        command.process_group(0).stdin(Stdio::null()).stderr(Stdio::piped());
        command.stdout(if output.is_some() { Stdio::piped() } else { Stdio::null() });
        let spawned = tokio::process::Command::from(command).kill_on_drop(true).spawn();
        let mut child = spawned.context("cannot run bubblewrap")?;
        let mut recorders = JoinSet::new();
        if let Some(stderr) = child.stderr.take() {
            recorders.spawn(Log::start(log)?.record(stderr));
        }
        if let Some((stdout, path)) = child.stdout.take().zip(output) {
            recorders.spawn(Log::start(path)?.record(stdout));
        }
        Ok(Self { child, log: log.to_owned(), recorders })
    }

    /// Waits until the program shows that it is ready.
    pub async fn until(mut self, name: &str, ready: impl Fn() -> bool) -> Result<Self> {
        let deadline = Instant::now() + START_TIME;
        while !ready() {
            if self.has_ended() || Instant::now() > deadline {
                let log = self.log.clone();
                self.kill().await;
                bail!("{name} did not start: {}", console::tail(&log));
            }
            sleep(POLL).await;
        }
        Ok(self)
    }

    pub fn has_ended(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }

    /// Returns when the program in the sandbox is gone too, and its last output is in the logs.
    pub async fn kill(mut self) {
        // There is an ID only until the child is reaped, so it cannot be another's.
        let group = self.child.id().and_then(|id| i32::try_from(id).ok());
        if let Some(group) = group {
            let _ = killpg(Pid::from_raw(group), Signal::SIGKILL);
        }
        let gone = async {
            let _ = self.child.wait().await;
            self.recorders.join_all().await;
            // A negative ID stands for a group. The call fails once no orphan of it is left.
            while group.is_some_and(|group| waitpid(Pid::from_raw(-group), Some(WaitPidFlag::WNOHANG)).is_ok()) {
                sleep(POLL).await;
            }
        };
        let _ = timeout(END_TIME, gone).await;
    }
}

struct Log {
    path: PathBuf,
    file: File,
    length: usize,
}

impl Log {
    fn start(path: &Path) -> Result<Self> {
        // The first time there is nothing to keep.
        let _ = fs::rename(path, path.with_extension("old"));
        let file = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { path: path.to_owned(), file, length: 0 })
    }

    /// Reads to the end even if the disk is full, since the program would otherwise block.
    async fn record(mut self, mut source: impl AsyncRead + Unpin) {
        let mut chunk = Vec::with_capacity(16 << 10);
        while let Ok(1..) = source.read_buf(&mut chunk).await {
            let _ = self.append(&chunk);
            chunk.clear();
        }
    }

    fn append(&mut self, chunk: &[u8]) -> Result<()> {
        if self.length + chunk.len() > MAX_LOG_BYTES {
            *self = Self::start(&self.path)?;
        }
        self.length += chunk.len();
        Ok(self.file.write_all(chunk)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_flood_of_output_keeps_its_end_and_a_bounded_size() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("console.log");
        let flood = tokio::io::repeat(b'x').take(5 * MAX_LOG_BYTES as u64).chain(&b"last words"[..]);
        Log::start(&path).unwrap().record(flood).await;
        assert!(fs::read(&path).unwrap().ends_with(b"last words"));
        let total: u64 = fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(total <= 2 * MAX_LOG_BYTES as u64);
    }
}
