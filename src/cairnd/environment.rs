//! What the agent is started with.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use cairn_cloud::Services;
use cairn_host::guest::KernelFiles;
use cairn_host::net::underlay::Underlay;
use cairn_model::Components;
use cairn_registry::Timing;
use tokio::sync::watch;
use wireguard_control::Backend;

const ETCD_VERSION_KEY: &str = "CAIRN_ETCD_VERSION=";

/// The node's address on its own network, while it has one.
pub type UnderlayState = watch::Sender<Option<Underlay>>;

/// Where the agent finds its surroundings.
#[derive(Clone)]
pub struct Environment {
    /// What `/etc`, `/run`, `/sys` and `/usr` are under.
    pub root: PathBuf,
    pub tcti: String,
    pub firmware_log: PathBuf,
    pub kernel: Arc<dyn KernelFiles>,
    pub wireguard: Backend,
    pub network: Network,
    /// Used only where the firmware under `root` names a cloud.
    pub services: Services,
    pub timing: Timing,
}

/// Who configures the underlay.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    Own,
    /// The agent only follows the address and the MTU.
    System,
}

/// What the image says of itself.
pub struct Image {
    pub kubernetes: Components,
    pub etcd_version: String,
}

impl Image {
    pub fn read(root: &Path) -> Result<Self> {
        let read = || {
            let text = std::fs::read_to_string(root.join("usr/lib/os-release"))?;
            let kubernetes = Components::from_os_release(&text)?;
            let etcd = text.lines().find_map(|line| line.strip_prefix(ETCD_VERSION_KEY)).context("it names no etcd")?;
            anyhow::Ok(Self { kubernetes, etcd_version: etcd.trim_matches('"').to_owned() })
        };
        read().context("this is not a Cairn node image")
    }
}
