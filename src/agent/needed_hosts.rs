//! The machines outside the cluster that a node depends on. A member routes the cluster's ranges into the mesh, so
//! one with such an address is lost to it for good. Init and Join refuse that while the node is still pristine.

use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;

use super::{Agent, Network, clock};
use crate::channel::api::{self, fields};
use crate::host::net::resolve_under;
use crate::host::net::settings::MAX_NAME_SERVERS;
use crate::host::net::underlay::Underlay;
use crate::model::{ClusterSpec, Endpoint, Host, Invalid};

/// A name that does not resolve in this time says nothing about the ranges.
const LOOKUP_LIMIT: Duration = Duration::from_secs(5);

/// Those in use now, whether the configuration or a lease named them.
pub async fn of_node(agent: &Agent, underlay: &Underlay) -> api::NeededHosts {
    let keeps_time = agent.environment.network == Network::Own;
    let time_servers = if keeps_time { clock::servers_of(agent, underlay) } else { Vec::new() };
    let mirrors = agent.config.collateral.endpoints();
    let (time_servers, collateral_mirrors) = tokio::join!(addresses(agent, &time_servers), addresses(agent, &mirrors));
    api::NeededHosts {
        gateways: underlay.gateways.iter().map(ToString::to_string).collect(),
        name_servers: underlay.name_servers.iter().take(MAX_NAME_SERVERS).map(ToString::to_string).collect(),
        time_servers,
        collateral_mirrors,
    }
}

pub fn check(hosts: &api::NeededHosts, spec: &ClusterSpec) -> Result<(), Invalid> {
    check_all(spec, "the node's gateway", &hosts.gateways)?;
    check_all(spec, "the node's time server", &hosts.time_servers)?;
    check_all(spec, "the node's collateral mirror", &hosts.collateral_mirrors)?;
    // With `settings.dns`, the network's servers are asked only until the disk is open, when there is no mesh yet.
    if !spec.settings.dns.is_empty() {
        return Ok(());
    }
    check_all(spec, "the node's name server", &hosts.name_servers)
        .map_err(|Invalid(cause)| Invalid(format!("{cause}, or name other servers in settings.dns")))
}

/// The proxy and the mirrors, by the addresses that their names have on this node's network.
pub async fn check_pulls(agent: &Agent, spec: &ClusterSpec) -> Result<(), Invalid> {
    let checks = spec
        .settings
        .pull_hosts()
        .into_iter()
        .map(|(what, endpoint)| async move { check_all(spec, what, &addresses(agent, &[endpoint]).await) });
    join_all(checks).await.into_iter().collect()
}

fn check_all(spec: &ClusterSpec, what: &'static str, addresses: &[String]) -> Result<(), Invalid> {
    let hosts: Vec<Host> = fields(what, addresses)?;
    hosts.iter().try_for_each(|host| spec.ranges.check_outside(what, host))
}

async fn addresses(agent: &Agent, endpoints: &[Endpoint]) -> Vec<String> {
    let look_up = |endpoint| timeout(LOOKUP_LIMIT, resolve_under(&agent.environment.root, endpoint, 0));
    let answers = join_all(endpoints.iter().map(look_up)).await;
    let found = answers.into_iter().filter_map(|answer| answer.ok()?.ok()).flatten();
    found.map(|address| address.ip().to_string()).collect()
}
