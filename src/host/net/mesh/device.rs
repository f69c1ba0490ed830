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
    pub handshake: Option<SystemTime>,
    /// In bytes.
    pub received: u64,
    pub sent: u64,
}

/// For one peer.
pub struct Change(PeerConfigBuilder);

impl Device {
    /// Makes the device, unless it is there with this key and port.
    pub async fn ensure(backend: Backend, name: &str, secret: &Secret) -> Result<Self> {
        let device = Self::named(backend, name)?;
        let public = Some(Key(secret.wireguard_key().0));
        let found = device.read().await;
        if !found.is_ok_and(|found| found.public_key == public && found.listen_port == Some(ports::WIREGUARD)) {
            let update = DeviceUpdate::new().set_private_key(Key(*secret.expose())).set_listen_port(ports::WIREGUARD);
            device.write(update).await.with_context(|| format!("cannot make the WireGuard link {name}"))?;
        }
        Ok(device)
    }

    fn named(backend: Backend, name: &str) -> Result<Self> {
        Ok(Self { name: name.parse().map_err(|error| anyhow!("{name:?} is not a link name: {error}"))?, backend })
    }

    pub async fn peers(self) -> Result<BTreeMap<WireguardKey, Entry>> {
        let found = self.read().await.with_context(|| format!("cannot list the peers of {}", self.name))?;
        Ok(merged(found.peers))
    }

    pub async fn apply(self, changes: Vec<Change>) -> Result<()> {
        if changes.is_empty() {
            return Ok(());
        }
        let update = changes.into_iter().fold(DeviceUpdate::new(), |update, change| update.add_peer(change.0));
        self.write(update).await.with_context(|| format!("cannot change the peers of {}", self.name))
    }

    async fn read(self) -> Result<wireguard_control::Device> {
        blocking(move || wireguard_control::Device::get(&self.name, self.backend)).await
    }

    async fn write(self, update: DeviceUpdate) -> Result<()> {
        blocking(move || update.apply(&self.name, self.backend)).await
    }
}

impl Entry {
    pub fn has_session(&self) -> bool {
        self.handshake.is_some_and(|time| time.elapsed().unwrap_or_default() < SESSION_TIME)
    }
}

impl Change {
    /// Sets what differs, if anything does, and adds the peer if need be. Its session is kept, and so is its endpoint
    /// where none is wanted.
    pub fn between(key: WireguardKey, installed: &Entry, wanted: &Entry) -> Option<Self> {
        let unchanged = PeerConfigBuilder::new(&Key(key.0));
        let mut config = unchanged.clone();
        if let Some(endpoint) = wanted.endpoint.filter(|_| wanted.endpoint != installed.endpoint) {
            config = config.set_endpoint(endpoint);
        }
        if wanted.keepalive != installed.keepalive {
            config = config.set_persistent_keepalive_interval(if wanted.keepalive { KEEPALIVE_SECONDS } else { 0 });
        }
        if wanted.allowed != installed.allowed {
            config = config.replace_allowed_ips();
            for range in &wanted.allowed {
                config = config.add_allowed_ip(range.addr(), range.prefix_len());
            }
        }
        (config != unchanged).then_some(Self(config))
    }

    pub fn removal(key: WireguardKey) -> Self {
        Self(PeerConfigBuilder::new(&Key(key.0)).remove())
    }
}

/// What has passed between this node and each peer.
pub async fn activity(backend: Backend, link: &str) -> Result<BTreeMap<WireguardKey, Entry>> {
    Device::named(backend, link)?.peers().await
}

/// The kernel repeats a peer that straddles two netlink messages. The first part has all but the rest of its ranges.
fn merged(parts: Vec<PeerInfo>) -> BTreeMap<WireguardKey, Entry> {
    let mut peers = BTreeMap::new();
    for PeerInfo { config, stats } in parts {
        let entry = peers.entry(WireguardKey(config.public_key.0)).or_insert(Entry {
            endpoint: config.endpoint,
            allowed: BTreeSet::new(),
            keepalive: config.persistent_keepalive_interval.is_some_and(|seconds| seconds > 0),
            handshake: stats.last_handshake_time,
            received: stats.rx_bytes,
            sent: stats.tx_bytes,
        });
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
