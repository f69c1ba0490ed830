//! The double for what needs a kernel of the node's own. It records each call, and fails or hangs on request.

use std::collections::BTreeMap;
use std::fs::{self, OpenOptions};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use cairn::agent::{Archive, Machine};
use cairn::host::tpm::Measured;
use cairn::kube::client;
use cairn::kube::kubeadm::{Setup, Stage};
use cairn::model::NodeName;
use k8s_openapi::api::core::v1::Node;
use kube::api::{Api, PostParams};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::{sleep, timeout};

use super::static_pods;

// The files by which the test and the double speak, in the node's root.
pub const CALLS: &str = "calls";
pub const FAULTS: &str = "faults";
pub const DISK: &str = "disk";
pub const IMPORTED: &str = "imported";

const POLL: Duration = Duration::from_millis(200);
const REQUEST_LIMIT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Fault {
    Fail,
    /// Until the fault is cleared.
    Hang,
}

pub struct Double {
    root: PathBuf,
}

impl Double {
    pub fn new(root: &Path) -> Self {
        Self { root: root.into() }
    }

    async fn call(&self, name: &str) -> Result<()> {
        let mut calls = OpenOptions::new().create(true).append(true).open(self.root.join(CALLS))?;
        calls.write_all(format!("{name}\n").as_bytes())?;
        while let Ok(fault) = fs::read(self.root.join(FAULTS).join(name)) {
            match serde_json::from_slice(&fault)? {
                Fault::Fail => bail!("{name} was told to fail"),
                Fault::Hang => sleep(POLL).await,
            }
        }
        Ok(())
    }
}

#[tonic::async_trait]
impl Machine for Double {
    async fn is_disk_blank(&self) -> Result<bool> {
        self.call("is_disk_blank").await?;
        Ok(!self.root.join(DISK).exists())
    }

    async fn mount_state(&self, _: &Measured) -> Result<()> {
        self.call("mount_state").await?;
        Ok(fs::write(self.root.join(DISK), "formatted")?)
    }

    async fn start_runtime(&self, _: &Measured, _: &NodeName) -> Result<()> {
        self.call("start_runtime").await
    }

    async fn kubeadm(&self, _: &Measured, setup: &Setup<'_>, stage: Stage) -> Result<()> {
        self.call(&format!("kubeadm-{stage:?}")).await?;
        setup.prepare(stage)?;
        match stage {
            Stage::Etcd => static_pods::etcd(&self.root, setup),
            Stage::ApiServer => static_pods::api_server(&self.root, setup),
            Stage::Controllers | Stage::Join => Ok(()),
        }
    }

    /// All that this kubelet does is register a Node that is Ready.
    async fn start_kubelet(&self, _: &Measured, setup: &Setup<'_>) -> Result<()> {
        self.call("start_kubelet").await?;
        let (nodes, record) = (Api::<Node>::all(client::as_kubelet(setup.paths).await?), setup.record);
        let node: Node = serde_json::from_value(json!({
            "metadata": { "name": record.name },
            "status": {
                "addresses": [
                    { "type": "InternalIP", "address": record.addresses.mesh },
                    { "type": "Hostname", "address": record.name },
                ],
                "conditions": [{ "type": "Ready", "status": "True" }],
            },
        }))?;
        tokio::spawn(async move {
            loop {
                match timeout(REQUEST_LIMIT, nodes.create(&PostParams::default(), &node)).await {
                    Ok(Ok(_)) => break,
                    Ok(Err(kube::Error::Api(status))) if status.code == 409 => break,
                    Ok(Err(kube::Error::Api(status))) => eprintln!("kubelet: {}", status.message),
                    _ => {}
                }
                sleep(POLL * 2).await;
            }
        });
        Ok(())
    }

    async fn import_image(&self, mut archive: Archive) -> Result<()> {
        self.call("import_image").await?;
        let mut bytes = Vec::new();
        tokio::io::copy(&mut archive, &mut bytes).await?;
        Ok(fs::write(self.root.join(IMPORTED), bytes)?)
    }

    async fn pod_logs(&self) -> Result<BTreeMap<String, String>> {
        self.call("pod_logs").await?;
        let log = |name: &str| Some((name.to_owned(), fs::read_to_string(self.root.join("logs").join(name)).ok()?));
        Ok(["etcd", "kube-apiserver"].into_iter().filter_map(log).collect())
    }
}
