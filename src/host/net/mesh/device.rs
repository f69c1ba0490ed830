//! The WireGuard device. wireguard-control blocks, and its `Debug` prints private keys, so its types stay here.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::SocketAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow};
use cairn_model::{Secret, WireguardKey, ports};
use ipnet::IpNet;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use wireguard_control::{Backend, DeviceUpdate, InterfaceName, Key, PeerConfigBuilder, PeerInfo};

/// Each new peer costs a key agreement, and there may be thousands, on an emulated CPU.
const TIME_LIMIT: Duration = Duration::from_secs(120);
/// A NAT may forget a quiet UDP flow after 30 seconds.
const KEEPALIVE_SECONDS: u16 = 25;
/// WireGuard gives up a session this long after its handshake.
const SESSION_TIME: Duration = Duration::from_secs(180);

#[derive(Clone, Copy)]
pub struct Device {
    name: InterfaceName,
    backend: Backend,
}

/// A peer as the device has it.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub endpoint: Option<SocketAddr>,
    pub allowed: BTreeSet<IpNet>,
    pub keepalive: bool,
    pub has_session: bool,
}

pub enum Change {
    /// Adds the peer if need be. `None` leaves a part as it is. The peer's session is kept.
    Set {
        key: WireguardKey,
        endpoint: Option<SocketAddr>,
        allowed: Option<BTreeSet<IpNet>>,
        keepalive: Option<bool>,
    },
    Remove(WireguardKey),
}

impl Device {
    /// Makes the device, unless it is there with this key and port.
    pub async fn ensure(backend: Backend, name: &str, secret: &Secret) -> Result<Self> {
        let name = name.parse().map_err(|error| anyhow!("{name:?} is not a link name: {error}"))?;
        let device = Self { name, backend };
        let public = Some(Key(secret.wireguard_key().0));
        let found = device.read().await;
        if !found.is_ok_and(|found| found.public_key == public && found.listen_port == Some(ports::WIREGUARD)) {
            let update = DeviceUpdate::new().set_private_key(Key(*secret.expose())).set_listen_port(ports::WIREGUARD);
            device.write(update).await.with_context(|| format!("cannot make the WireGuard link {name}"))?;
        }
        Ok(device)
    }

    pub async fn peers(self) -> Result<BTreeMap<WireguardKey, Entry>> {
        let found = self.read().await.with_context(|| format!("cannot list the peers of {}", self.name))?;
        Ok(merged(found.peers))
    }

    pub async fn apply(self, changes: Vec<Change>) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let update = changes.into_iter().map(Change::into_config).fold(DeviceUpdate::new(), DeviceUpdate::add_peer);
        self.write(update).await.with_context(|| format!("cannot change the peers of {}", self.name))
    }

    async fn read(self) -> Result<wireguard_control::Device> {
        blocking(move || wireguard_control::Device::get(&self.name, self.backend)).await
    }

    async fn write(self, update: DeviceUpdate) -> Result<()> {
        blocking(move || update.apply(&self.name, self.backend)).await
    }
}

impl Change {
    fn into_config(self) -> PeerConfigBuilder {
        match self {
            Self::Remove(key) => PeerConfigBuilder::new(&Key(key.0)).remove(),
            Self::Set { key, endpoint, allowed, keepalive } => {
                let mut config = PeerConfigBuilder::new(&Key(key.0));
                if let Some(endpoint) = endpoint {
                    config = config.set_endpoint(endpoint);
                }
                if let Some(keepalive) = keepalive {
                    config = config.set_persistent_keepalive_interval(if keepalive { KEEPALIVE_SECONDS } else { 0 });
                }
                if allowed.is_some() {
                    config = config.replace_allowed_ips();
                }
                let allowed = allowed.into_iter().flatten();
                allowed.fold(config, |config, range| config.add_allowed_ip(range.addr(), range.prefix_len()))
            }
        }
    }
}

/// What has passed between this node and a peer.
pub struct Activity {
    pub endpoint: Option<SocketAddr>,
    pub handshake: Option<SystemTime>,
    pub received: u64,
    pub sent: u64,
}

pub async fn activity(backend: Backend, link: &str) -> Result<BTreeMap<WireguardKey, Activity>> {
    let name = link.parse().map_err(|error| anyhow!("{link:?} is not a link name: {error}"))?;
    let device = Device { name, backend };
    let found = device.read().await.with_context(|| format!("cannot list the peers of {link}"))?;
    let mut peers = BTreeMap::new();
    for PeerInfo { config, stats } in found.peers {
        // Of a peer that is repeated, the first part has these.
        peers.entry(WireguardKey(config.public_key.0)).or_insert(Activity {
            endpoint: config.endpoint,
            handshake: stats.last_handshake_time,
            received: stats.rx_bytes,
            sent: stats.tx_bytes,
        });
    }
    Ok(peers)
}

/// The kernel repeats a peer that straddles two netlink messages, each time with a part of its ranges.
fn merged(parts: Vec<PeerInfo>) -> BTreeMap<WireguardKey, Entry> {
    let mut peers = BTreeMap::<_, Entry>::new();
    for PeerInfo { config, stats, .. } in parts {
        let entry = peers.entry(WireguardKey(config.public_key.0)).or_default();
        entry.endpoint = entry.endpoint.or(config.endpoint);
        entry.keepalive |= config.persistent_keepalive_interval.is_some_and(|seconds| seconds > 0);
        entry.has_session |=
            stats.last_handshake_time.is_some_and(|time| time.elapsed().unwrap_or_default() < SESSION_TIME);
        entry.allowed.extend(config.allowed_ips.iter().filter_map(|range| IpNet::new(range.address, range.cidr).ok()));
    }
    peers
}

async fn blocking<T: Send + 'static>(call: impl FnOnce() -> io::Result<T> + Send + 'static) -> Result<T> {
    Ok(timeout(TIME_LIMIT, spawn_blocking(call)).await.context("WireGuard did not answer in time")???)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_that_straddles_two_messages_is_read_as_one() {
        let endpoint = "192.0.2.1:51820".parse().ok();
        let parts = [(endpoint, "10.64.0.1/32"), (None, "10.32.0.0/24")];
        let read = parts.map(|(endpoint, range)| {
            let mut part = PeerInfo::from_public_key(Key([1; 32]));
            (part.config.endpoint, part.config.allowed_ips) = (endpoint, vec![range.parse().unwrap()]);
            part
        });
        let whole =
            Entry { endpoint, allowed: parts.map(|(_, range)| range.parse().unwrap()).into(), ..Entry::default() };
        assert_eq!(merged(read.into()), [(WireguardKey([1; 32]), whole)].into());
    }
}
