//! Host names, resolved without the C library, whose name service does not work when linked statically.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use cairn_model::{DnsName, Endpoint, Host};
use hickory_resolver::config::{LookupIpStrategy, NameServerConfig, ResolveHosts, ResolverConfig};
use hickory_resolver::net::NetError;
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::proto::op::Query;
use hickory_resolver::proto::rr::{Name, RecordType};
use hickory_resolver::{Hosts, Resolver};
use tokio::time::timeout;

use crate::files;
use crate::race::first_success;

/// For one name, over all servers and search domains.
const TIME_LIMIT: Duration = Duration::from_secs(15);
/// For one query. It is also each server's head start over the next.
const SERVER_TIME_LIMIT: Duration = Duration::from_secs(2);
const RETRIES: usize = 2;
/// Callers dial each address in turn.
const MAX_ADDRESSES: usize = 32;
/// Hosts files that serve as block lists run to megabytes.
const MAX_FILE_BYTES: usize = 32 << 20;

/// The addresses of an endpoint, IPv4 first. Never empty.
pub async fn resolve(endpoint: &Endpoint, default_port: u16) -> Result<Vec<SocketAddr>> {
    resolve_under(Path::new("/"), endpoint, default_port).await
}

/// Like [`resolve`], with `etc/hosts` and `etc/resolv.conf` read from below `root`.
pub async fn resolve_under(root: &Path, endpoint: &Endpoint, default_port: u16) -> Result<Vec<SocketAddr>> {
    let mut addresses = match &endpoint.host {
        Host::Ip(address) => vec![*address],
        Host::Name(name) => timeout(TIME_LIMIT, look_up(root, name))
            .await
            .unwrap_or_else(|_| Err(anyhow!("no name server answered in time")))
            .with_context(|| format!("cannot resolve {}", endpoint.host))?,
    };
    addresses.sort_by_key(IpAddr::is_ipv6);
    let port = endpoint.port.unwrap_or(default_port);
    Ok(addresses.into_iter().take(MAX_ADDRESSES).map(|address| SocketAddr::new(address, port)).collect())
}

/// The IPv4 addresses that one server has for a name.
pub async fn ask_server(server: IpAddr, name: &str) -> Result<Vec<IpAddr>> {
    ask(server, &absolute(name)?, LookupIpStrategy::Ipv4Only, 0).await
}

/// hickory could search by itself, but it asks several servers at once and takes the first reply. A public server's
/// "no such name" would then overtake the answer of a VPN's. So it gets one name and one server at a time.
async fn look_up(root: &Path, name: &DnsName) -> Result<Vec<IpAddr>> {
    let read = |path| files::read_optional(&root.join(path), MAX_FILE_BYTES).map(Option::unwrap_or_default);
    let listed = listed_addresses(&read("etc/hosts")?, &absolute(name.as_str())?)?;
    if !listed.is_empty() {
        return Ok(listed);
    }
    if name.as_str() == "localhost" {
        return Ok(vec![Ipv4Addr::LOCALHOST.into()]);
    }
    // The C library skips the lines that it does not know, too.
    let (config, _) = resolv_conf::Config::parse_with_errors(&read("etc/resolv.conf")?);
    ensure!(!config.nameservers.is_empty(), "/etc/resolv.conf names no server; add one, or use an IP address");
    let mut failure = None;
    for candidate in candidates(name, &config) {
        let servers = config.nameservers.iter().map(IpAddr::from);
        let queries = servers.map(|server| ask(server, &candidate, LookupIpStrategy::Ipv4AndIpv6, RETRIES)).collect();
        match first_success(queries, SERVER_TIME_LIMIT).await {
            Ok(found) if found.is_empty() => {}
            Ok(found) => return Ok(found),
            Err(failures) => failure = failure.or(failures.into_iter().next()),
        }
    }
    let unknown = || anyhow!("the name server knows no address for it; check the spelling, or use an IP address");
    Err(failure.unwrap_or_else(unknown))
}

fn listed_addresses(file: &[u8], name: &Name) -> Result<Vec<IpAddr>> {
    let mut hosts = Hosts::default();
    hosts.read_hosts_conf(String::from_utf8_lossy(file).as_bytes())?;
    let found =
        [RecordType::A, RecordType::AAAA].map(|kind| hosts.lookup_static_host(&Query::query(name.clone(), kind)));
    let records = found.iter().flatten().flat_map(|lookup| lookup.answers());
    Ok(records.filter_map(|record| record.data.ip_addr()).collect())
}

/// In the order of resolv.conf(5).
fn candidates(name: &DnsName, config: &resolv_conf::Config) -> Vec<Name> {
    let domains = config.get_last_search_or_domain().filter(|_| !name.is_absolute);
    let mut names: Vec<_> = domains.map(|domain| format!("{}.{domain}", name.as_str())).collect();
    let looks_complete = name.as_str().matches('.').count() >= config.ndots as usize;
    names.insert(if looks_complete { 0 } else { names.len() }, name.as_str().to_owned());
    names.iter().filter_map(|name| absolute(name).ok()).collect()
}

fn absolute(name: &str) -> Result<Name> {
    Ok(Name::from_ascii(name)?.append_domain(&Name::root())?)
}

/// Empty if the server says that there is no address.
async fn ask(server: IpAddr, name: &Name, families: LookupIpStrategy, retries: usize) -> Result<Vec<IpAddr>> {
    let config = ResolverConfig::from_name_servers(vec![NameServerConfig::udp_and_tcp(server)]);
    let mut builder = Resolver::builder_with_config(config, TokioRuntimeProvider::default());
    let options = builder.options_mut();
    options.ip_strategy = families;
    options.timeout = SERVER_TIME_LIMIT;
    options.attempts = retries;
    options.use_hosts_file = ResolveHosts::Never;
    // hickory's own choice could take the port of the mesh or of a Service.
    options.os_port_selection = true;
    let failure = match builder.build()?.lookup_ip(name.clone()).await {
        Ok(found) => return Ok(found.iter().collect()),
        Err(error) if error.is_no_records_found() => return Ok(Vec::new()),
        Err(NetError::Timeout) => anyhow!("it did not answer"),
        Err(error) => anyhow!("{error}"),
    };
    Err(failure.context(format!("the name server {server} failed")))
}
