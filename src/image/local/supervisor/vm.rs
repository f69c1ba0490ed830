//! A machine that has power: QEMU and its TPM.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::process::Process;
use crate::local::accelerator::Accelerator;
use crate::local::machine::{self, QEMU_LOG, QMP_SOCKET, TPM_LOG, TPM_SOCKET};
use crate::local::{Cluster, Node, cluster, control};
use crate::tools::Tools;

/// QEMU's monitor answers at once, whatever the guest does.
const QMP_TIME: Duration = Duration::from_secs(20);
const MAX_QMP_BYTES: u64 = 1 << 20;

pub struct Vm {
    pub node: Node,
    folder: PathBuf,
    qemu: Process,
    tpm: Process,
}

impl Vm {
    pub async fn start(tools: &Tools, cluster: &Cluster, node: Node, accelerator: Accelerator) -> Result<Self> {
        let folder = cluster.node_folder(&node);
        let qemu = machine::qemu(tools, cluster, &node, accelerator)?;
        let socket = folder.join(TPM_SOCKET);
        cluster::remove(&socket)?;
        let tpm = Process::spawn(machine::swtpm(tools, cluster, &node), &folder.join(TPM_LOG), None)?;
        let tpm = tpm.until("swtpm", || socket.exists()).await?;
        let qemu = Process::spawn(qemu, &folder.join(QEMU_LOG), Some(&cluster.console(&node)))?;
        Ok(Self { node, folder, qemu, tpm })
    }

    pub fn has_ended(&mut self) -> bool {
        self.qemu.has_ended()
    }

    pub async fn cut_power(self) {
        self.qemu.kill().await;
        self.tpm.kill().await;
    }

    pub async fn press_button(&self) -> Result<()> {
        timeout(QMP_TIME, self.execute("system_powerdown")).await.context("QEMU does not answer")?
    }

    async fn execute(&self, command: &str) -> Result<()> {
        let (reader, mut writer) =
            control::with_short_path(&self.folder, QMP_SOCKET, UnixStream::connect).await?.into_split();
        let mut lines = BufReader::new(reader.take(MAX_QMP_BYTES)).lines();
        for command in ["qmp_capabilities", command] {
            writer.write_all(json!({ "execute": command }).to_string().as_bytes()).await?;
            // The greeting and events come between the replies.
            loop {
                let message: Value = serde_json::from_str(&lines.next_line().await?.context("QEMU hung up")?)?;
                if let Some(error) = message.get("error") {
                    bail!("QEMU refuses {command}: {error}");
                }
                if message.get("return").is_some() {
                    break;
                }
            }
        }
        Ok(())
    }
}
