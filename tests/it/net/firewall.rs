use std::fs;
use std::io::ErrorKind;
use std::net::{SocketAddr, UdpSocket};

use cairn_host::net::firewall::Firewall;
use cairn_model::{Invalid, Ranges, Traffic};
use socket2::{Domain, Protocol, Socket, Type};

use super::cluster::{Cluster, firewall};
use super::probes::{Capture, Datagrams, PAYLOAD, assert_closed, assert_open, serve};
use crate::support::netns::{Host, Network, PATIENCE};

fn open_node_ports(host: &Host, kubernetes_api: bool) {
    let traffic = Traffic::default().with_all_node_ports();
    host.block_on(Firewall { kubernetes_api, traffic, ..firewall(Some(Ranges::default())) }.apply()).unwrap();
}

#[test]
fn the_underlay_reaches_only_the_declared_ports() {
    let network = Network::new();
    let (outside, node) = (network.host("192.0.2.1/24"), network.host("192.0.2.10/24"));
    // The underlay gets the agent's proxy in place of port 6443.
    serve(&node, &[2379, 7447, 9000, 10250, 30080]);
    serve(&outside, &[80]);
    outside.run("ip address add 2001:db8::1/64 dev eth0 nodad");
    node.run("ip address add 2001:db8::10/64 dev eth0 nodad");
    assert_open(&outside, "192.0.2.10:10250");
    assert_open(&outside, "[2001:db8::10]:9000");

    node.block_on(firewall(None).apply()).unwrap();
    assert_open(&outside, "192.0.2.10:9000");
    assert_open(&node, "192.0.2.1:80");
    assert_open(&node, "127.0.0.1:2379");
    for closed in ["192.0.2.10:6443", "192.0.2.10:10250", "[2001:db8::10]:9000"] {
        assert_closed(&outside, closed);
    }
    let (inner, outer) = (Datagrams::bind(&node, "[::]:51820"), Datagrams::bind(&outside, "[::]:7"));
    outer.send("in", "[2001:db8::10]:51820");
    inner.send("out", "[2001:db8::1]:7");
    inner.assert_silent();
    outer.assert_silent();

    open_node_ports(&node, true);
    assert_open(&outside, "192.0.2.10:6443");
    for closed in ["192.0.2.10:2379", "192.0.2.10:7447", "192.0.2.10:10250", "192.0.2.10:30080"] {
        assert_closed(&outside, closed);
    }
}

#[test]
fn icmp_echoes_and_errors_pass() {
    let Cluster { a, outside, .. } = &Cluster::new();
    let ping = outside.enter(|| {
        fs::write("/proc/sys/net/ipv4/ping_group_range", "0 0").unwrap();
        Socket::new(Domain::IPV4, Type::DGRAM, Some(Protocol::ICMPV4)).unwrap()
    });
    let ping = UdpSocket::from(ping);
    ping.set_read_timeout(Some(PATIENCE)).unwrap();
    ping.send_to(&[8, 0, 0, 0, 0, 0, 0, 1], "192.0.2.10:0").unwrap();
    assert_eq!(ping.recv(&mut [0; 8]).unwrap(), 8);

    for host in [&a.host, &a.pod] {
        let Datagrams(socket) = Datagrams::bind(host, "0.0.0.0:0");
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.connect("192.0.2.1:9").unwrap();
        socket.send(b"to a closed port").unwrap();
        assert_eq!(socket.recv(&mut [0]).unwrap_err().kind(), ErrorKind::ConnectionRefused);
    }
}

#[test]
fn node_ports_open_only_when_declared_and_nothing_else_is_translated() {
    let Cluster { a, b, outside, .. } = &Cluster::new();
    serve(&a.pod, &[80]);
    serve(&b.pod, &[80]);
    serve(&a.host, &[80, 2379]);
    let services = [(30001, "10.32.0.2:80"), (30002, "10.32.1.2:80"), (30003, "10.64.0.1:80")];
    for (port, target) in services {
        a.add_service(&format!("tcp dport {port}"), target);
        assert_open(&b.host, &format!("10.64.0.1:{port}"));
        assert_closed(outside, &format!("192.0.2.10:{port}"));
    }
    open_node_ports(&a.host, false);
    for (port, _) in services {
        assert_open(outside, &format!("192.0.2.10:{port}"));
    }
    for (port, target) in [(8080, "10.32.0.2:80"), (30005, "10.64.0.1:2379")] {
        a.add_service(&format!("tcp dport {port}"), target);
        assert_closed(outside, &format!("192.0.2.10:{port}"));
    }
}

#[test]
fn plaintext_does_not_enter_even_as_part_of_an_established_flow() {
    let Cluster { a, b, outside, .. } = &Cluster::new();
    let remote = Datagrams::bind(&b.pod, "10.32.1.2:7");
    outside.run("ip address add 10.32.1.2/32 dev lo");
    outside.run("ip route add 10.0.0.0/8 via 192.0.2.10");
    let (forger, stranger) = (Datagrams::bind(outside, "10.32.1.2:7"), Datagrams::bind(outside, "192.0.2.1:7"));
    // The node's socket is on a port that the underlay may reach.
    for (target, address) in [(&a.pod, "10.32.0.2:68"), (&a.host, "10.64.0.1:68")] {
        let local = Datagrams::bind(target, address);
        local.send("question", "10.32.1.2:7");
        remote.assert_receives("question");
        remote.send("answer", address);
        local.assert_receives("answer");
        forger.send("forged", address);
        stranger.send("direct", address);
        local.assert_silent();
    }
    let open = Datagrams::bind(&a.host, "0.0.0.0:68");
    Datagrams::bind(outside, "10.32.1.2:67").send("from a pod's address", "192.0.2.10:68");
    Datagrams::bind(outside, "192.0.2.1:67").send("to the mesh address", "10.64.0.1:68");
    open.assert_silent();
    Datagrams::bind(outside, "192.0.2.1:67").send("proper", "192.0.2.10:68");
    open.assert_receives("proper");
}

#[test]
fn a_plaintext_fragment_is_not_joined_to_one_from_the_mesh() {
    let Cluster { a, b, outside, .. } = &Cluster::new();
    outside.run("ip route add 10.0.0.0/8 via 192.0.2.10");
    // Its connection tracking would hold a lone fragment back.
    b.host.run("nft delete table inet cairn");
    let receiver = Datagrams::bind(&a.host, "10.64.0.1:7");
    let send = |host: &Host, flags_and_offset: [u8; 2], data: &[u8]| {
        let header = [[0x45, 0, 0, 0, 0, 1].as_slice(), &flags_and_offset, &[64, 17, 0, 0, 10, 64, 0, 2, 10, 64, 0, 1]];
        let raw = host.enter(|| Socket::new(Domain::IPV4, Type::RAW, Some(nix::libc::IPPROTO_RAW.into())).unwrap());
        raw.send_to(&[&header.concat(), data].concat(), &SocketAddr::from(([10, 64, 0, 1], 0)).into()).unwrap();
    };
    // From port 7 to port 7, 20 bytes in all, with no checksum.
    let first = |text: &[u8; 8]| [&[0, 7, 0, 7, 0, 20, 0, 0], text.as_slice()].concat();
    let (more_follow, at_byte_16) = ([0x20, 0], [0, 2]);

    send(outside, more_follow, &first(b"forged, "));
    receiver.assert_silent();
    send(&b.host, at_byte_16, b"real");
    receiver.assert_silent();
    send(&b.host, more_follow, &first(b"honest, "));
    receiver.assert_receives("honest, real");
}

#[test]
fn plaintext_does_not_leave_with_hostile_routes_a_restarting_agent_or_no_mesh() {
    let Cluster { a, b, network, outside: _outside } = &Cluster::new();
    let capture = Capture::start(network);
    let remote = Datagrams::bind(&b.pod, "0.0.0.0:7");
    let senders = [(&a.pod, "0.0.0.0:0"), (&a.host, "10.64.0.1:0"), (&a.host, "192.0.2.10:0")];
    let senders = senders.map(|(host, address)| Datagrams::bind(host, address));
    senders[0].send(PAYLOAD, "10.32.1.2:7");
    remote.assert_receives(PAYLOAD);
    remote.send(PAYLOAD, &format!("10.32.0.2:{}", senders[0].0.local_addr().unwrap().port()));
    senders[0].assert_receives(PAYLOAD);
    let send_all = || {
        for target in ["10.32.1.2:7", "10.64.0.2:7", "10.96.0.10:7"] {
            senders.iter().for_each(|sender| sender.send(PAYLOAD, target));
        }
    };

    let narrower = ["10.32.1.0/25", "10.64.0.2/32", "10.96.0.0/24"];
    narrower.iter().for_each(|range| drop(a.host.run(&format!("ip route add {range} via 192.0.2.1"))));
    send_all();
    a.host.block_on(firewall(None).apply()).unwrap();
    send_all();
    narrower.iter().for_each(|range| drop(a.host.run(&format!("ip route delete {range}"))));
    a.host.run("ip link set cairn0 down");
    send_all();
    // Without connection tracking there is no masquerading to hide the source.
    a.host.run("nft add table ip raw ; add chain ip raw out { type filter hook output priority -300 ; notrack ; }");
    senders[1].send(PAYLOAD, "192.0.2.1:7");

    assert!(!capture.contains(PAYLOAD));
    assert_eq!(capture.matching("net 10.0.0.0/8"), "");
}

#[test]
fn applying_again_keeps_pods_talking_and_other_tables_whole() {
    let Cluster { a, b, .. } = &Cluster::new();
    serve(&b.pod, &[80]);
    a.add_service("ip daddr 10.96.0.7", "10.32.1.2");
    let before = a.host.run("nft list table inet cairn");
    for ranges in [None, Some(Ranges::default())] {
        a.host.block_on(firewall(ranges).apply()).unwrap();
        assert_eq!(a.host.run("nft list table inet cairn"), before);
        assert_open(&a.pod, "10.96.0.7:80");
    }

    let hostile = Firewall { mesh_link: "x\"; flush ruleset".into(), ..firewall(None) };
    assert!(a.host.block_on(hostile.apply()).unwrap_err().is::<Invalid>());
    let overlapping = Ranges { mesh: "10.32.0.0/16".parse().unwrap(), ..Ranges::default() };
    let error = a.host.block_on(firewall(Some(overlapping)).apply()).unwrap_err();
    assert!(format!("{error:#}").contains("nft failed"), "{error:#}");
    assert_eq!(a.host.run("nft list table inet cairn"), before);
}

#[test]
fn pods_reach_the_outside_as_their_node_but_not_metadata() {
    let Cluster { a, b, outside, .. } = &Cluster::new();
    serve(outside, &[53, 80]);
    assert_eq!(assert_open(&a.pod, "192.0.2.1:80"), "192.0.2.10");
    // The addresses belong to the test's own listener, on a network with no way out.
    for (port, address) in [(30001, "169.254.169.254"), (30002, "168.63.129.16")] {
        outside.run(&format!("ip address add {address}/32 dev lo"));
        a.add_service(&format!("tcp dport {port}"), &format!("{address}:80"));
        assert_open(&a.host, &format!("{address}:80"));
        assert_closed(&a.pod, &format!("{address}:80"));
        assert_open(&a.pod, &format!("{address}:53"));
        assert_closed(&a.pod, &format!("10.96.0.7:{port}"));
        assert_closed(&b.pod, &format!("10.64.0.1:{port}"));
    }
}

#[test]
fn a_node_routes_neither_for_the_underlay_nor_for_another_node() {
    let Cluster { a, b, outside, network } = &Cluster::new();
    let receiver = Datagrams::bind(outside, "0.0.0.0:7");
    let stranger = network.host("192.0.2.66/24");
    stranger.run("ip route add 192.0.2.1 via 192.0.2.10");
    Datagrams::bind(&stranger, "0.0.0.0:0").send("from the underlay", "192.0.2.1:7");

    let key = b.host.run("wg show cairn0 peers");
    b.host.run(&format!("wg set cairn0 peer {key} allowed-ips 0.0.0.0/0"));
    b.host.run("ip route add 192.0.2.1 dev cairn0");
    Datagrams::bind(&b.host, "10.64.0.2:0").send("from the mesh", "192.0.2.1:7");
    serve(&a.host, &[80]);
    assert_open(&b.host, "10.64.0.1:80");
    receiver.assert_silent();
}

#[test]
fn etcd_is_for_nodes_alone() {
    let Cluster { a, b, .. } = &Cluster::new();
    serve(&a.host, &[2379, 2380, 2381, 10250]);
    serve(&a.pod, &[2379]);
    for port in [2379, 2380, 2381] {
        assert_open(&b.host, &format!("10.64.0.1:{port}"));
        assert_closed(&b.pod, &format!("10.64.0.1:{port}"));
    }
    assert_open(&a.pod, "10.64.0.1:10250");
    for address in ["10.64.0.1:2379", "10.32.0.1:2379", "192.0.2.10:2379"] {
        assert_closed(&a.pod, address);
    }
    // The Service would give the pod's connection its node's address.
    b.add_service("ip daddr 10.96.0.7 tcp dport 80", "10.64.0.1:2379");
    assert_open(&b.host, "10.96.0.7:80");
    assert_closed(&b.pod, "10.96.0.7:80");
    // A pod may run an etcd of its own.
    assert_open(&b.pod, "10.32.0.2:2379");

    // The control plane does not rely on the other node's firewall.
    b.host.run("nft delete table inet cairn");
    assert_closed(&b.pod, "10.64.0.1:2379");
}

#[test]
fn a_pod_cannot_forge_its_source() {
    let Cluster { a, .. } = &Cluster::new();
    let neighbour = a.another_pod();
    let receivers = [(&neighbour, "10.32.0.3:7"), (&a.host, "10.64.0.1:7")];
    for (host, address) in receivers {
        let receiver = Datagrams::bind(host, address);
        Datagrams::bind(&a.pod, "10.32.0.2:0").send("honest", address);
        receiver.assert_receives("honest");
        for forged in ["10.32.0.9", "10.32.1.2", "10.64.0.2", "192.0.2.1"] {
            a.pod.run(&format!("ip address replace {forged}/32 dev lo"));
            Datagrams::bind(&a.pod, &format!("{forged}:0")).send(forged, address);
        }
        receiver.assert_silent();
    }
}

#[test]
fn neighbours_cannot_change_a_nodes_routes() {
    let network = Network::new();
    let node = network.host("192.0.2.10/24");
    let settings = ["ipv4/conf/LINK/accept_redirects", "ipv6/conf/LINK/accept_redirects", "ipv6/conf/LINK/accept_ra"];
    let paths = settings.map(|setting| ["all", "default", "eth0"].map(|link| setting.replace("LINK", link)));
    let paths: Vec<_> = paths.as_flattened().iter().map(|path| format!("/proc/sys/net/{path}")).collect();
    node.enter(|| {
        paths.iter().for_each(|path| fs::write(path, "1").unwrap());
        cairn_host::net::enable_forwarding().unwrap();
        paths.iter().for_each(|path| assert_eq!(fs::read_to_string(path).unwrap(), "0\n", "{path}"));
    });
}
