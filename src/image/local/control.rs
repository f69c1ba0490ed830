//! How commands start the supervisor and talk to it: one JSON request and one reply on each connection.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::process::Child;
use tokio::time::{sleep, timeout};

use super::{Accelerator, Cairn, Cluster, Node, cluster, console};

pub(super) const SOCKET: &str = "supervisor.sock";
pub(super) const POLL: Duration = Duration::from_millis(250);
/// The supervisor only starts and kills processes, but the host may be very busy.
const PATIENCE: Duration = Duration::from_secs(120);
const MAX_MESSAGE: u64 = 64 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Status,
    PowerOn(Node, Accelerator),
    PowerOff(Node),
    PressButton(Node),
    /// Outlive the command that started the supervisor.
    Detach,
    Exit,
}

/// The names of the nodes that have power.
pub(super) type Reply = Result<Vec<String>, String>;

pub async fn call(cluster: &Cluster, request: Request) -> Result<Vec<String>> {
    let exchange = async {
        let mut stream = with_short_path(&cluster.folder(), SOCKET, UnixStream::connect).await?;
        send(&mut stream, &request).await?;
        receive::<Reply>(&mut stream).await
    };
    let reply = timeout(PATIENCE, exchange).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
    reply.context("the cluster's supervisor does not answer")?.map_err(|cause| anyhow!(cause))
}

pub(super) fn is_running(cluster: &Cluster) -> Result<bool> {
    Ok(cluster::try_lock(&cluster.pid_file())?.is_none())
}

/// Returns when the supervisor and all its children are gone.
pub(super) async fn end(cluster: &Cluster) -> Result<()> {
    let gone = async {
        while is_running(cluster)? {
            // It may be ending already, and then it does not answer.
            let _ = call(cluster, Request::Exit).await;
            sleep(POLL).await;
        }
        Ok(())
    };
    let stuck = || format!("the supervisor does not end; kill the process named in {}", cluster.pid_file().display());
    timeout(PATIENCE, gone).await.with_context(stuck)?
}

/// A supervisor that this command started. It ends with the command, however that ends, unless it is detached.
pub struct Tether(Option<Child>);

impl Tether {
    /// Starts the supervisor, unless it runs.
    pub async fn start(cairn: &Cairn, cluster: &Cluster) -> Result<Self> {
        if is_running(cluster)? {
            return Ok(Self(None));
        }
        let log = cluster.folder().join("supervisor.log");
        let mut command = tokio::process::Command::from(cairn.command(&cluster.workspace));
        command.args(["local", "supervise"]).current_dir("/");
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(File::create(&log)?);
        let mut child = command.spawn().context("cannot start the supervisor")?;
        let ready = async {
            while call(cluster, Request::Status).await.is_err() {
                if child.try_wait()?.is_some() {
                    bail!("{}", console::tail(&log).trim_start_matches("error: "));
                }
                sleep(POLL).await;
            }
            Ok(())
        };
        timeout(PATIENCE, ready).await.context("the supervisor does not start")??;
        Ok(Self(Some(child)))
    }

    /// Keeps the cluster running if the command succeeded, and otherwise waits for the end of what it started.
    pub async fn settle(self, cluster: &Cluster, outcome: Result<()>) -> Result<()> {
        let Some(mut child) = self.0 else { return outcome };
        if outcome.is_ok() {
            return call(cluster, Request::Detach).await.map(drop);
        }
        // Waiting closes its standard input, which tells it to end.
        let _ = timeout(PATIENCE, child.wait()).await;
        outcome
    }
}

pub(super) async fn send(stream: &mut UnixStream, message: &impl Serialize) -> Result<()> {
    stream.write_all(&serde_json::to_vec(message)?).await?;
    Ok(stream.shutdown().await?)
}

pub(super) async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> Result<T> {
    let mut bytes = Vec::new();
    stream.take(MAX_MESSAGE).read_to_end(&mut bytes).await?;
    Ok(serde_json::from_slice(&bytes)?)
}

/// A socket's path has at most 107 bytes, so this names its folder by a descriptor.
pub(super) async fn with_short_path<T>(
    folder: &Path,
    name: &str,
    open: impl AsyncFnOnce(PathBuf) -> std::io::Result<T>,
) -> std::io::Result<T> {
    let folder = File::open(folder)?;
    open(format!("/proc/self/fd/{}/{name}", folder.as_raw_fd()).into()).await
}
