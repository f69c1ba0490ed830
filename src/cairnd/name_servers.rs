//! Which name servers the node uses: the network's, or those of the cluster's settings.

use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use cairn_os::files;

const FOLDER: &str = "run/cairn";
const OF_NETWORK: &str = "network-resolv.conf";
const OF_CLUSTER: &str = "cluster-resolv.conf";

/// A link to the file that is in use.
pub fn resolv_conf(root: &Path) -> PathBuf {
    root.join(FOLDER).join("resolv.conf")
}

pub fn of_network(root: &Path) -> PathBuf {
    root.join(FOLDER).join(OF_NETWORK)
}

/// With none, the network's are used.
pub fn set(root: &Path, servers: &[Ipv4Addr]) -> Result<()> {
    let mut target = OF_NETWORK;
    if !servers.is_empty() {
        target = OF_CLUSTER;
        let lines: String = servers.iter().map(|server| format!("nameserver {server}\n")).collect();
        files::write(&root.join(FOLDER).join(target), lines, files::PUBLIC)?;
    }
    let link = root.join(FOLDER).join("resolv.conf.new");
    // It is there only after a crash.
    let _ = fs::remove_file(&link);
    symlink(target, &link).and_then(|()| fs::rename(&link, resolv_conf(root))).context("cannot set the name servers")
}
