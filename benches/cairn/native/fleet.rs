//! Made-up workers. Each follows from its number, so that every process knows the same ones.

use std::net::{Ipv4Addr, SocketAddr};

use cairn_model::{
    Assurance, BootId, Digest, MachineId, Node, NodeStatus, Phase, Ranges, Record, Role, SigningKey, WireguardKey,
    ports,
};
use serde_json::json;

use crate::support::cluster;

/// The addresses below it are left to the nodes that the registry admits itself.
pub const FIRST_SLOT: usize = 1024;
/// With a local route that names no source, a connection to one of these addresses also comes from it.
pub const DOORS: &str = "127.128.0.0/9";

/// Where a node reaches the control plane on loopback. The limits on strangers then see a source for each node.
pub fn door(number: usize) -> SocketAddr {
    (nth(Ipv4Addr::new(127, 128, 0, 1), number), ports::AGENT).into()
}

/// In the range that is reserved for benchmarks. No namespace has a route to it.
pub fn address(number: usize, moved: bool) -> Ipv4Addr {
    nth(Ipv4Addr::new(198, 18 + u8::from(moved), 0, 1), number)
}

pub fn status(number: usize, moved: bool) -> NodeStatus {
    NodeStatus { address: address(number, moved).into(), api_ready: false }
}

pub fn key(number: usize) -> SigningKey {
    serde_json::from_value(json!(digest("identity", number))).unwrap()
}

/// A worker that has joined, and that the leader has not heard yet.
pub fn record(number: usize, moved: bool) -> Record {
    let id = key(number).public().node_id();
    let node = Node {
        role: Role::Worker,
        machine: MachineId(digest("machine", number).0),
        assurance: Assurance::Tpm,
        image: "v1".into(),
        components: cluster::Node::components().reference(),
        status: status(number, moved),
        boot: Some(BootId(id.0)),
        standing: Default::default(),
        provider_id: None,
    };
    Record {
        id,
        name: name(number).parse().unwrap(),
        wireguard: WireguardKey(digest("wireguard", number).0),
        addresses: Ranges::default().addresses((FIRST_SLOT + number) as u32).unwrap(),
        phase: Phase::Member,
        healthy: false,
        node: Some(node),
    }
}

pub fn name(number: usize) -> String {
    format!("member-{number}")
}

fn digest(purpose: &str, number: usize) -> Digest {
    Digest::of(format!("{purpose} {number}"))
}

fn nth(first: Ipv4Addr, number: usize) -> Ipv4Addr {
    Ipv4Addr::from_bits(first.to_bits() + number as u32)
}
