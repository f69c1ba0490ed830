//! The machines outside the cluster that a node depends on. A member routes the cluster's ranges into the mesh, so
//! one with such an address is lost to it for good. Init and Join refuse that while the node is still pristine.

use std::time::Duration;

use cairn_host::net::underlay::Underlay;
use cairn_model::{ClusterSpec, Endpoint, Host, Invalid};
use cairn_os::net_settings::MAX_NAME_SERVERS;
use cairn_os::resolver::resolve_under;
use futures::future::join_all;
use tokio::time::timeout;

use super::{Agent, Network, clock};

/// A name that does not resolve in this time says nothing about the ranges.
const LOOKUP_LIMIT: Duration = Duration::from_secs(5);

/// Checks those in use now, whether the configuration, a lease or the cluster's settings named them.
pub async fn check(agent: &Agent, underlay: &Underlay, spec: &ClusterSpec) -> Result<(), Invalid> {
    for gateway in &underlay.gateways {
        spec.ranges.check_outside("the node's gateway", &Host::Ip((*gateway).into()))?;
    }
    // With `settings.dns`, the network's servers are asked only until the disk is open, when there is no mesh yet.
    if spec.settings.dns.is_empty() {
        for server in underlay.name_servers.iter().take(MAX_NAME_SERVERS) {
            let checked = spec.ranges.check_outside("the node's name server", &Host::Ip(*server));
            checked.map_err(|cause| Invalid(format!("{cause}, or name other servers in settings.dns")))?;
        }
    }
    let mut named = spec.settings.pull_hosts();
    named.extend(agent.config.collateral.endpoints().into_iter().map(|it| ("the node's collateral mirror", it)));
    if agent.environment.network == Network::Own {
        named.extend(clock::servers_of(agent, underlay).into_iter().map(|it| ("the node's time server", it)));
    }
    let mut checks = Vec::new();
    for (what, endpoint) in named {
        checks.push(check_name(agent, spec, what, endpoint));
    }
    join_all(checks).await.into_iter().collect()
}

async fn check_name(agent: &Agent, spec: &ClusterSpec, what: &'static str, endpoint: Endpoint) -> Result<(), Invalid> {
    let found = timeout(LOOKUP_LIMIT, resolve_under(&agent.environment.root, &endpoint, 0)).await;
    let Ok(Ok(addresses)) = found else { return Ok(()) };
    addresses.iter().try_for_each(|address| spec.ranges.check_outside(what, &Host::Ip(address.ip())))
}
