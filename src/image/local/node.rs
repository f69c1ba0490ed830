//! A local node, and its fixed place on the cluster's network.

use std::net::{Ipv4Addr, SocketAddr};

use cairn_model::Role;
use serde::{Deserialize, Serialize};

/// The supervisor's address on the bridge, in a /24 that exists only in its namespace.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(192, 168, 77, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub role: Role,
    /// Counts from 1 within the role.
    pub number: u8,
    /// The port on the host's loopback that leads to the agent.
    pub port: u16,
    /// Whether `cairn init` or `cairn node add` has succeeded for it.
    pub member: bool,
    /// It has left the cluster, and has not been reset.
    #[serde(default)]
    pub removed: bool,
}

impl Node {
    pub const MAX_CONTROL_PLANES: u8 = 9;
    pub const MAX_WORKERS: u8 = 99;

    pub(super) fn new(role: Role, number: u8) -> Self {
        Self { role, number, port: 0, member: false, removed: false }
    }

    /// Every node that a cluster could have.
    pub(super) fn all_possible() -> impl Iterator<Item = Self> {
        let control_planes = (1..=Self::MAX_CONTROL_PLANES).map(|number| Self::new(Role::ControlPlane, number));
        control_planes.chain((1..=Self::MAX_WORKERS).map(|number| Self::new(Role::Worker, number)))
    }

    pub fn name(&self) -> String {
        format!("{}-{}", self.role, self.number)
    }

    /// Where the host reaches the agent.
    pub fn endpoint(&self) -> SocketAddr {
        (Ipv4Addr::LOCALHOST, self.port).into()
    }

    /// The address that DHCP gives it.
    pub fn address(&self) -> Ipv4Addr {
        let [a, b, c, _] = GATEWAY.octets();
        Ipv4Addr::new(a, b, c, self.host())
    }

    pub(super) fn mac(&self) -> String {
        format!("52:54:00:ca:12:{:02x}", self.host())
    }

    pub(super) fn tap(&self) -> String {
        format!("tap{}", self.host())
    }

    fn host(&self) -> u8 {
        self.number.saturating_add(if self.role == Role::ControlPlane { 10 } else { 100 })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_two_nodes_share_an_address() {
        let addresses: BTreeSet<_> = Node::all_possible().map(|node| node.address()).collect();
        assert_eq!(addresses.len(), Node::all_possible().count());
        assert!(!addresses.contains(&GATEWAY) && !addresses.iter().any(|address| address.octets()[3] == 255));
    }
}
