//! The mesh between two networks, through a router that translates addresses or has unequal links.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use cairn_host::net::enable_forwarding;
use cairn_host::net::mesh::Peer;
use cairn_model::Secret;

use super::cluster::{Node, feed, id};
use super::mesh::show;
use super::probes::{Datagrams, assert_closed, assert_open, serve};
use crate::support::netns::{Host, Network, PATIENCE, eventually};

/// `near` is 192.0.2.10 with an MTU of 1500, and `far` is 198.51.100.11.
struct Routed {
    near: Node,
    far: Node,
    router: Host,
    _network: Network,
}

impl Routed {
    fn new(far_mtu: u16) -> Self {
        let network = Network::new();
        let router = network.host("192.0.2.1/24");
        let (mut near, mut far) = (Node::new(&network, 0, 1500), Node::new(&network, 1, far_mtu));
        far.host.run("ip link delete eth0");
        let other_end = format!("name eth0 mtu {far_mtu} netns {}", far.host.id());
        router.run(&format!("ip link add name eth1 up mtu {far_mtu} type veth peer {other_end}"));
        router.run("ip address add 198.51.100.1/24 dev eth1");
        router.enter(enable_forwarding).unwrap();
        far.host.run("ip address add 198.51.100.11/24 dev eth0");
        far.host.run("ip link set eth0 up");
        far.host.run("ip route add default via 198.51.100.1");
        far.peer.endpoint = "198.51.100.11:51820".parse().ok();
        near.host.block_on(near.mesh.set_peer(id(1), far.peer.clone())).unwrap();
        far.host.block_on(far.mesh.set_peer(id(0), near.peer.clone())).unwrap();
        Self { near, far, router, _network: network }
    }
}

#[test]
fn a_node_behind_nat_is_reached_through_its_keepalives() {
    let Routed { near, far, router, .. } = &mut Routed::new(1500);
    let nat = "table ip nat {
        chain out { type nat hook postrouting priority 100; oifname eth0 ip protocol udp masquerade to :40000; }
        chain in { type filter hook forward priority 0; iifname eth0 ct direction original drop; }
    }\n";
    feed(router.command("nft").args(["-f", "-"]), nat);
    serve(&far.pod, &[80]);
    assert_closed(&near.pod, "10.32.1.2:80");

    far.host.block_on(far.mesh.set_keepalive(true)).unwrap();
    assert_open(&near.pod, "10.32.1.2:80");
    assert_eq!(show(&near.host, "endpoints"), ["192.0.2.1:40000"]);

    // The registry still has its private address.
    let registry = BTreeMap::from([(id(1), far.peer.clone())]);
    near.host.block_on(near.mesh.set_peer(id(1), far.peer.clone())).unwrap();
    near.take_over_mesh();
    // So that no packet of its own can put a wrong endpoint right.
    router.run("ip link set eth0 down");
    near.host.block_on(near.mesh.replace_peers(registry)).unwrap();
    assert_eq!(show(&near.host, "endpoints"), ["192.0.2.1:40000"]);

    let newcomer = Peer { key: Secret::random().wireguard_key(), ..near.peer.clone() };
    far.host.block_on(far.mesh.set_peer(id(0), newcomer)).unwrap();
    assert_eq!(show(&far.host, "persistent-keepalive"), ["25"]);
    far.host.block_on(far.mesh.set_keepalive(false)).unwrap();
    assert_eq!(show(&far.host, "persistent-keepalive"), ["off"]);
}

#[test]
fn large_transfers_pass_between_unequal_mtus() {
    let Routed { near, far, .. } = &Routed::new(9000);
    let sent = vec![7; 200_000];
    let listener = near.pod.enter(|| TcpListener::bind("0.0.0.0:80").unwrap());
    let caller = far.pod.enter(|| TcpStream::connect_timeout(&"10.32.0.2:80".parse().unwrap(), PATIENCE).unwrap());
    let (called, _) = listener.accept().unwrap();
    for (mut from, mut to) in [(&caller, &called), (&called, &caller)] {
        from.set_write_timeout(Some(PATIENCE)).unwrap();
        to.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut received = vec![0; sent.len()];
        thread::scope(|scope| {
            scope.spawn(|| from.write_all(&sent).unwrap());
            to.read_exact(&mut received).unwrap();
        });
        assert!(received == sent);
    }

    // The first ones are lost, and teach the sender the path's MTU.
    let (Datagrams(receiver), sender) =
        (Datagrams::bind(&near.pod, "0.0.0.0:7"), Datagrams::bind(&far.pod, "0.0.0.0:0"));
    receiver.set_nonblocking(true).unwrap();
    eventually("a datagram of 8,000 bytes arrives", || {
        sender.send(&"x".repeat(8000), "10.32.0.2:7");
        receiver.recv(&mut [0; 9000]).is_ok_and(|length| length == 8000)
    });
}

#[test]
fn a_node_lowers_the_segment_size_of_what_it_forwards() {
    let Routed { near, far, .. } = &Routed::new(9000);
    // As a pod that started before its node's MTU fell.
    near.pod.run("ip route change default via 10.32.0.1 advmss 8000");
    let _listener = near.pod.enter(|| TcpListener::bind("0.0.0.0:80").unwrap());
    let caller = far.pod.enter(|| TcpStream::connect_timeout(&"10.32.0.2:80".parse().unwrap(), PATIENCE).unwrap());
    let size = socket2::SockRef::from(&caller).tcp_mss().unwrap();
    assert!(size <= 1380, "segments of {size} bytes do not fit a mesh with an MTU of 1420");
}
