//! Holds the ranges in a local cluster's `cluster.toml` against its bridge.

use std::path::Path;

use anyhow::{Context, Result};
use cairn_attest::Policy;
use cairn_model::ClusterFile;
use cairn_os::files;
use ipnet::Ipv4Net;

use super::node::GATEWAY;

const BRIDGE: Ipv4Net = Ipv4Net::new_assert(GATEWAY, 24);

/// The first node would refuse them too, but only after its boot.
pub fn check(workspace: &Path) -> Result<()> {
    let path = workspace.join("cluster.toml");
    let Some(bytes) = files::read_optional(&path, Policy::MAX_BYTES)? else { return Ok(()) };
    let checked = ClusterFile::parse(&bytes).and_then(|file| file.ranges.check_underlay(BRIDGE));
    checked.with_context(|| path.display().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_over_the_bridge_is_named() {
        let workspace = tempfile::tempdir().unwrap();
        let with = |pods: &str| {
            let text = format!("name = 'a'\nkubernetes.version = 'v1'\nranges.pods = '{pods}'");
            std::fs::write(workspace.path().join("cluster.toml"), text).unwrap();
            check(workspace.path())
        };
        with("172.20.0.0/16").unwrap();
        let error = format!("{:#}", with("192.168.0.0/16").unwrap_err());
        assert!(error.contains("192.168.0.0/16 overlaps the node's network 192.168.77.0/24"), "{error}");
    }
}
