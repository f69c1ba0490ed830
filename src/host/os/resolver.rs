//! Host names, resolved without the C library, whose name service does not work when linked statically.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use cairn_model::{Endpoint, Host};
use rand_core::{OsRng, RngCore};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, TYPE};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use crate::files;

/// For one name, over all servers and search domains.
const TIME_LIMIT: Duration = Duration::from_secs(15);
/// Short, so that a dead first server leaves time for the others.
const SERVER_TIME_LIMIT: Duration = Duration::from_secs(2);
const ROUNDS: usize = 3;
/// Callers dial each address in turn.
const MAX_ADDRESSES: usize = 32;
/// Hosts files that serve as block lists run to megabytes.
const MAX_FILE_BYTES: usize = 32 << 20;
/// Servers should stop at 512 bytes, but not all do.
const MAX_DATAGRAM_BYTES: usize = 4096;
const DNS_PORT: u16 = 53;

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
            .with_context(|| format!("cannot resolve {name}"))?,
    };
    addresses.sort_by_key(IpAddr::is_ipv6);
    let port = endpoint.port.unwrap_or(default_port);
    Ok(addresses.into_iter().take(MAX_ADDRESSES).map(|address| SocketAddr::new(address, port)).collect())
}

/// The IPv4 addresses that one server has for a name.
pub async fn ask_server(server: IpAddr, name: &str) -> Result<Vec<IpAddr>> {
    ask(SocketAddr::new(server, DNS_PORT), &Name::new(name)?, TYPE::A).await
}

async fn look_up(root: &Path, name: &str) -> Result<Vec<IpAddr>> {
    let read = |path| files::read_optional(&root.join(path), MAX_FILE_BYTES).map(Option::unwrap_or_default);
    let listed = listed_addresses(&String::from_utf8_lossy(&read("etc/hosts")?), name);
    if !listed.is_empty() {
        return Ok(listed);
    }
    if name == "localhost" {
        return Ok(vec![Ipv4Addr::LOCALHOST.into()]);
    }
    // The C library skips the lines that it does not know, too.
    let (config, _) = resolv_conf::Config::parse_with_errors(&read("etc/resolv.conf")?);
    let servers: Vec<IpAddr> = config.nameservers.iter().map(IpAddr::from).collect();
    for candidate in candidates(name, &config) {
        let Ok(candidate) = Name::new(&candidate) else { continue };
        let found = ask_in_turn(&servers, &candidate).await?;
        if !found.is_empty() {
            return Ok(found);
        }
    }
    bail!("the name server knows no address for it; check the spelling, or use an IP address")
}

fn listed_addresses(hosts: &str, name: &str) -> Vec<IpAddr> {
    let address = |line: &str| {
        let mut words = line.split('#').next()?.split_whitespace();
        let address = words.next()?;
        words.any(|word| word.trim_end_matches('.').eq_ignore_ascii_case(name)).then(|| address.parse().ok())?
    };
    hosts.lines().filter_map(address).collect()
}

fn candidates(name: &str, config: &resolv_conf::Config) -> Vec<String> {
    let mut names: Vec<_> = config.get_last_search_or_domain().map(|domain| format!("{name}.{domain}")).collect();
    let looks_complete = name.matches('.').count() >= config.ndots as usize;
    names.insert(if looks_complete { 0 } else { names.len() }, name.to_owned());
    names
}

async fn ask_in_turn(servers: &[IpAddr], name: &Name<'_>) -> Result<Vec<IpAddr>> {
    let mut failure = anyhow!("/etc/resolv.conf names no server; add one, or use an IP address");
    for server in (0..ROUNDS).flat_map(|_| servers) {
        let address = SocketAddr::new(*server, DNS_PORT);
        match tokio::join!(ask(address, name, TYPE::A), ask(address, name, TYPE::AAAA)) {
            (Ok(v4), v6) => return Ok([v4, v6.unwrap_or_default()].concat()),
            (Err(error), _) => failure = error.context(format!("the name server {server} failed")),
        }
    }
    Err(failure)
}

async fn ask(server: SocketAddr, name: &Name<'_>, kind: TYPE) -> Result<Vec<IpAddr>> {
    let mut query = Packet::new_query(OsRng.next_u32() as u16);
    query.set_flags(PacketFlag::RECURSION_DESIRED);
    query.questions.push(Question::new(name.clone(), kind.into(), CLASS::IN.into(), false));
    let reply = timeout(SERVER_TIME_LIMIT, exchange(server, &query)).await.context("it did not answer")??;
    let reply = Packet::parse(&reply).context("its answer is malformed")?;
    ensure!(matches!(reply.rcode(), RCODE::NoError | RCODE::NameError), "it answered {:?}", reply.rcode());
    // A recursive server has followed any aliases, so each address in the answer is the name's.
    let addresses = reply.answers.iter().filter_map(|record| match &record.rdata {
        RData::A(v4) => Some(IpAddr::from(Ipv4Addr::from(v4.address))),
        RData::AAAA(v6) => Some(IpAddr::from(Ipv6Addr::from(v6.address))),
        _ => None,
    });
    Ok(addresses.collect())
}

/// Asks over UDP, and again over TCP if the answer did not fit.
async fn exchange(server: SocketAddr, query: &Packet<'_>) -> Result<Vec<u8>> {
    let bytes = query.build_bytes_vec()?;
    let any = if server.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    socket.send(&bytes).await?;
    let mut reply = Vec::with_capacity(MAX_DATAGRAM_BYTES);
    while !reply.starts_with(&query.id().to_be_bytes()) {
        reply.clear();
        socket.recv_buf(&mut reply).await?;
    }
    if !simple_dns::header_buffer::has_flags(&reply, PacketFlag::TRUNCATION)? {
        return Ok(reply);
    }
    let mut stream = TcpStream::connect(server).await?;
    stream.write_all(&[&u16::try_from(bytes.len())?.to_be_bytes(), bytes.as_slice()].concat()).await?;
    let mut reply = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut reply).await?;
    Ok(reply)
}
