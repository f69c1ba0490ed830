//! What the underlay should look like, whether DHCP or the node's configuration says so. No I/O.

use std::net::{IpAddr, Ipv4Addr};

use cairn_model::{Invalid, StaticNetwork};
use ipnet::Ipv4Net;

/// The C library and kubelet use no more than this.
pub const MAX_NAME_SERVERS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub address: Ipv4Net,
    /// In an order that the kernel accepts.
    pub routes: Vec<Route>,
    pub name_servers: Vec<IpAddr>,
    pub mtu: Option<u16>,
    pub hostname: Option<String>,
    pub time_servers: Vec<Ipv4Addr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Route {
    pub destination: Ipv4Net,
    /// `None` where the destination is on the link itself.
    pub gateway: Option<Ipv4Addr>,
}

impl Settings {
    pub fn new(address: Ipv4Net, routes: Vec<Route>) -> Result<Self, Invalid> {
        if !is_machine(address.addr(), address) || address.prefix_len() == 0 {
            return Err(Invalid(format!("{address} cannot be a node's address; give one such as 192.0.2.10/24")));
        }
        let routes = with_gateways_reachable(address, routes);
        Ok(Self { address, routes, name_servers: Vec::new(), mtu: None, hostname: None, time_servers: Vec::new() })
    }

    pub fn resolv_conf(&self) -> String {
        resolv_conf(&self.name_servers)
    }
}

/// There is no search domain. Kubelet would hand it to pods, which try it before a Service's full name,
/// so whoever runs the underlay's DNS could answer for the cluster's Services.
pub fn resolv_conf(name_servers: &[IpAddr]) -> String {
    name_servers.iter().take(MAX_NAME_SERVERS).map(|server| format!("nameserver {server}\n")).collect()
}

impl TryFrom<StaticNetwork> for Settings {
    type Error = Invalid;

    fn try_from(config: StaticNetwork) -> Result<Self, Invalid> {
        if let Some(gateway) = config.gateway.filter(|gateway| !is_machine(*gateway, config.address)) {
            return Err(Invalid(format!("{gateway} cannot be a gateway; correct network.gateway or leave it out")));
        }
        let routes = config.gateway.into_iter().map(Route::default_through).collect();
        Ok(Self { name_servers: config.dns, mtu: config.mtu, ..Self::new(config.address, routes)? })
    }
}

impl Route {
    pub fn on_link(destination: Ipv4Net) -> Self {
        Self { destination, gateway: None }
    }

    pub fn default_through(gateway: Ipv4Addr) -> Self {
        Self { destination: Ipv4Net::default(), gateway: Some(gateway) }
    }
}

/// Whether another machine could have this address.
pub fn is_unicast(address: Ipv4Addr) -> bool {
    let [first, ..] = address.octets();
    first != 0 && !address.is_loopback() && !address.is_multicast() && !address.is_broadcast()
}

/// Like [`is_unicast`], on a link with this subnet.
fn is_machine(address: Ipv4Addr, subnet: Ipv4Net) -> bool {
    is_unicast(address) && (subnet.prefix_len() >= 31 || address != subnet.broadcast())
}

/// The kernel takes a gateway only once it is known to be on the link, which a /32 address does not tell it.
fn with_gateways_reachable(address: Ipv4Net, routes: Vec<Route>) -> Vec<Route> {
    let (mut ordered, indirect): (Vec<_>, Vec<_>) = routes.into_iter().partition(|route| route.gateway.is_none());
    for gateway in indirect.iter().filter_map(|route| route.gateway) {
        if !address.contains(&gateway) && !ordered.iter().any(|route| route.destination.contains(&gateway)) {
            ordered.push(Route::on_link(gateway.into()));
        }
    }
    for route in indirect {
        if !ordered.iter().any(|earlier| earlier.destination == route.destination) {
            ordered.push(route);
        }
    }
    ordered
}
