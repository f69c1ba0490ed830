use std::collections::BTreeMap;
use std::net::SocketAddr;

use cairn_host::net::mesh::Peer;
use cairn_model::{Addresses, Digest, Invalid, NodeId, Ranges, WireguardKey};

use super::cluster::{Cluster, Node, id};
use super::probes::{Capture, Datagrams, PAYLOAD, assert_closed, assert_open, serve};
use crate::support::netns::{Host, Network};

/// A peer that never answers.
fn absent_peer(slot: u32) -> Peer {
    let endpoint = Some(SocketAddr::from(([192, 0, 2, 200], 1024 + slot as u16)));
    let key = WireguardKey(Digest::of(slot.to_be_bytes()).0);
    Peer { key, endpoint, addresses: Ranges::default().addresses(slot).unwrap() }
}

fn absent_peers(slots: std::ops::Range<u32>) -> BTreeMap<NodeId, Peer> {
    slots.map(|slot| (id(slot), absent_peer(slot))).collect()
}

/// One property of every peer, as `wg` sees it, in order.
pub fn show(host: &Host, property: &str) -> Vec<String> {
    let listed = host.run(&format!("wg show cairn0 {property}"));
    let mut values: Vec<_> = listed.lines().map(|line| line.split_once('\t').unwrap().1.to_owned()).collect();
    values.sort();
    values
}

/// The times of the handshakes behind the live sessions. A peer that is removed and added again loses its own.
fn sessions(host: &Host) -> Vec<String> {
    show(host, "latest-handshakes").into_iter().filter(|time| time != "0").collect()
}

#[test]
fn pods_and_nodes_talk_and_the_underlay_sees_only_wireguard() {
    let Cluster { a, b, network, outside: _outside } = &Cluster::new();
    let capture = Capture::start(network);
    let neighbour = a.another_pod();
    for server in [&b.pod, &b.host, &neighbour] {
        serve(server, &[80]);
    }
    a.add_service("ip daddr 10.96.0.7 tcp dport 80", "10.32.1.2");

    assert_eq!(assert_open(&a.pod, "10.32.1.2:80"), "10.32.0.2");
    assert_eq!(assert_open(&a.pod, "10.32.0.3:80"), "10.32.0.2");
    assert_eq!(assert_open(&a.pod, "10.64.0.2:80"), "10.32.0.2");
    assert_eq!(assert_open(&a.host, "10.32.1.2:80"), "10.64.0.1");
    assert_eq!(assert_open(&a.host, "10.64.0.2:80"), "10.64.0.1");
    assert_open(&a.pod, "10.96.0.7:80");
    a.host.run("ip route delete default");
    assert_open(&a.host, "10.96.0.7:80");

    assert_ne!(capture.matching("udp port 51820"), "");
    assert_eq!(capture.matching("tcp or net 10.0.0.0/8"), "");
    assert!(!capture.contains(PAYLOAD));
}

#[test]
fn full_size_packets_pass_unfragmented_at_the_clouds_mtus() {
    for (underlay, inner) in [(1460, 1380), (8896, 8816)] {
        let Cluster { a, b, network, outside: _outside } = &Cluster::with_mtu(underlay);
        assert!(a.host.run("ip link show cairn0").contains(&format!("mtu {inner} ")));
        assert!(a.pod.run("ip link show eth0").contains(&format!("mtu {inner} ")));
        let capture = Capture::start(network);
        let (receiver, full) = (Datagrams::bind(&b.pod, "0.0.0.0:7"), "x".repeat(inner - 28));
        Datagrams::bind(&a.pod, "0.0.0.0:0").send(&full, "10.32.1.2:7");
        receiver.assert_receives(&full);
        assert_ne!(capture.matching(&format!("ip[2:2] > {inner}")), "");
        assert_eq!(capture.matching("ip[6:2] & 0x3fff != 0"), "");
    }
}

#[test]
fn an_unused_address_of_the_nodes_own_pod_range_has_no_route() {
    let network = Network::new();
    let node = Node::new(&network, 0, 1500);
    let route = |to| node.host.command("ip").args(["route", "get", to]).output().unwrap();
    assert!(route("10.32.0.2").status.success());
    assert!(!route("10.32.0.99").status.success());
}

#[test]
fn a_session_outlives_a_thousand_other_peers_and_an_agent_restart() {
    let Cluster { a, b, .. } = &mut Cluster::new();
    serve(&b.pod, &[80]);
    assert_open(&a.pod, "10.32.1.2:80");
    let before = sessions(&a.host);
    assert_eq!(before.len(), 1);
    // Without its peer's help, a lost session cannot be made again unnoticed.
    b.host.cut();

    let mut peers = absent_peers(2..1002);
    peers.extend([(id(0), a.peer.clone()), (id(1), b.peer.clone())]);
    a.host.block_on(a.mesh.replace_peers(peers.clone())).unwrap();
    assert_eq!(show(&a.host, "allowed-ips").len(), 1001);

    let moved = Peer { endpoint: "192.0.2.201:1".parse().ok(), ..absent_peer(5) };
    a.host.block_on(a.mesh.set_peer(id(5), moved)).unwrap();
    a.host.block_on(a.mesh.remove_peer(id(6))).unwrap();
    let endpoints = show(&a.host, "endpoints");
    assert_eq!((endpoints.len(), endpoints.last().unwrap().as_str()), (1000, "192.0.2.201:1"));

    a.take_over_mesh();
    assert_eq!(show(&a.host, "endpoints"), endpoints);
    peers.retain(|node, _| *node < id(500));
    a.host.block_on(a.mesh.replace_peers(peers)).unwrap();
    let endpoints = show(&a.host, "endpoints");
    assert_eq!((endpoints.len(), endpoints.last().unwrap().as_str()), (499, "192.0.2.200:1523"));

    assert_eq!(sessions(&a.host), before);
    b.host.restore();
    assert_open(&a.pod, "10.32.1.2:80");
}

#[test]
fn a_peer_is_followed_when_it_moves_and_cut_off_when_it_is_removed() {
    let Cluster { a, b, .. } = &mut Cluster::new();
    serve(&a.pod, &[80]);
    serve(&b.pod, &[80]);
    b.host.run("ip address flush dev eth0");
    b.host.run("ip address add 192.0.2.99/24 dev eth0");
    let moved = Peer { endpoint: "192.0.2.99:51820".parse().ok(), ..b.peer.clone() };
    a.host.block_on(a.mesh.set_peer(id(1), moved)).unwrap();
    assert_open(&a.pod, "10.32.1.2:80");

    // Its record lags behind what WireGuard has learnt from its packets.
    let stale = BTreeMap::from([(id(1), b.peer.clone())]);
    a.host.block_on(a.mesh.replace_peers(stale.clone())).unwrap();
    assert_open(&b.pod, "10.32.0.2:80");
    a.host.block_on(a.mesh.replace_peers(stale)).unwrap();
    assert_eq!(show(&a.host, "endpoints"), ["192.0.2.99:51820"]);

    a.host.block_on(a.mesh.remove_peer(id(1))).unwrap();
    assert_closed(&b.pod, "10.32.0.2:80");
}

#[test]
fn a_new_key_retires_the_old_one() {
    let network = Network::new();
    let Node { host, mesh, .. } = &mut Node::new(&network, 0, 1500);
    host.block_on(mesh.set_peer(id(1), absent_peer(1))).unwrap();
    let old = host.run("wg show cairn0 peers");
    host.block_on(mesh.set_peer(id(1), Peer { key: absent_peer(2).key, ..absent_peer(1) })).unwrap();
    assert_ne!(host.run("wg show cairn0 peers"), old);
    assert!(matches!(&show(host, "allowed-ips")[..], [only] if only.contains("10.32.1.0/24")));
}

#[test]
fn a_peer_cannot_claim_what_is_not_its_own() {
    let network = Network::new();
    let Node { host, mesh, peer: own, .. } = &mut Node::new(&network, 0, 1500);
    host.block_on(mesh.set_peer(id(9), absent_peer(9))).unwrap();
    let before = host.run("wg show cairn0 dump");
    let everything = Addresses { pods: "0.0.0.0/0".parse().unwrap(), ..absent_peer(2).addresses };
    for (claim, cause) in [
        (Peer { key: absent_peer(9).key, ..absent_peer(2) }, "the WireGuard key of node"),
        (Peer { addresses: everything, ..absent_peer(2) }, "outside the cluster's ranges"),
        (Peer { addresses: own.addresses, ..absent_peer(2) }, "this node's addresses"),
    ] {
        let error = host.block_on(mesh.set_peer(id(2), claim.clone())).unwrap_err();
        assert!(error.is::<Invalid>() && error.to_string().contains(cause), "{error}");
        host.block_on(mesh.replace_peers([(id(2), claim), (id(9), absent_peer(9))].into())).unwrap();
        assert_eq!(host.run("wg show cairn0 dump"), before);
    }

    let inside = Peer { endpoint: "10.64.0.3:51820".parse().ok(), ..absent_peer(2) };
    host.block_on(mesh.replace_peers([(id(2), inside)].into())).unwrap();
    assert_eq!(show(host, "endpoints"), ["(none)"]);
}
