//! The Kubernetes and CoreDNS programs, from conda-forge.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::host::{cache, program};

/// The version that `scripts/conda-fetch` pins.
pub const VERSION: &str = "v1.34.3";

const FETCH: &str = include_str!("../../scripts/conda-fetch");
const PACKAGES: [&str; 4] = ["kubernetes-server", "kubernetes-node", "kubernetes-client", "coredns"];

/// A cached folder with `kube-apiserver`, `kubectl`, `kubelet`, `coredns` and the rest.
pub fn fetch(progress: &dyn Fn(&str)) -> Result<PathBuf> {
    cache::folder("kubernetes", FETCH, |folder| {
        progress(&format!("Fetching Kubernetes {VERSION} and CoreDNS from conda-forge (about 150 MB)"));
        program::output(Command::new("sh").args(["-c", FETCH, "conda-fetch"]).arg(folder).args(PACKAGES))
            .context("cannot fetch Kubernetes")
            .map(drop)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_version_is_the_pinned_one() {
        let pinned = format!("=={}[", VERSION.trim_start_matches('v'));
        assert_eq!(FETCH.lines().filter(|line| line.contains("kubernetes-") && line.contains(&pinned)).count(), 3);
    }
}
