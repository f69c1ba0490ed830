//! What workloads assume of a node: open ports, upstream DNS and a reserve.

use std::fs;
use std::process::Stdio;

use cairn_host::net::firewall::Firewall;
use cairn_image::tools::Tools;
use cairn_kube::{kubelet, upstream_dns};
use cairn_model::{Invalid, Traffic, text};
use serde_json::json;
use tempfile::TempDir;

use super::cluster::{Cluster, declare, feed, firewall};
use super::probes::{Capture, Datagrams, assert_closed, assert_open, dnsmasq, serve};
use crate::support::netns::{Network, Process, eventually};

#[test]
fn a_declaration_is_read_as_people_write_it_and_never_names_a_nodes_service() {
    let read = |table: &str| text::parse_toml::<Traffic>(table.as_bytes()).and_then(|read| read.check().map(|()| read));
    let traffic = read("host_ports = [80, '443', '53/UDP', '8000 - 8100/tcp', '9000/udp']").unwrap();
    let shown: Vec<_> = traffic.host_ports.iter().map(ToString::to_string).collect();
    assert_eq!(shown, ["80/tcp", "443/tcp", "53/udp", "8000-8100/tcp", "9000/udp"]);
    assert_eq!(read(&toml::to_string(&traffic).unwrap()), Ok(traffic));
    for (table, cause) in [
        ("host_network_ports = [2379]", "belongs to etcd"),
        ("host_network_ports = ['10000-11000']", "belongs to the kubelet"),
        ("host_ports = [9000]", "belongs to the agent"),
        ("host_ports = ['50000-60000/udp']", "belongs to WireGuard"),
        ("node_ports = [80]", "choose from 30000 to 32767"),
        ("host_ports = [0]", "choose from 1 to 65535"),
        ("host_ports = ['90-80']", "lower port first"),
        ("host_ports = [65536]", "is no port"),
        ("host_ports = ['80/icmp']", "is no port"),
        ("host_ports = [true]", "expected a port"),
        ("ports = [80]", "unknown field"),
    ] {
        let Invalid(error) = read(table).unwrap_err();
        assert!(error.contains(cause), "{table}: {error}");
    }
}

#[test]
fn each_kind_of_port_opens_when_it_is_declared_and_closes_again() {
    let Cluster { a, b, outside, network } = &Cluster::new();
    let capture = Capture::start(network);
    serve(&a.pod, &[80]);
    serve(&b.pod, &[80]);
    serve(&a.host, &[443, 444, 8082]);
    for (port, protocol) in [(8080, "tcp"), (8081, "tcp"), (8080, "udp"), (8081, "udp")] {
        a.map_host_port(port, protocol);
    }
    a.add_service("tcp dport 30001-30003", "10.32.1.2:80");
    let at = |port: u16| format!("192.0.2.10:{port}");
    assert_open(&b.pod, "10.64.0.1:8081");
    assert_closed(outside, &at(8080));

    let table = "node_ports = ['30001-30002', 30002]
        host_ports = [8080, 8082, '8081/udp']
        host_network_ports = [443, '444/udp']";
    declare(&a.host, table);
    assert_eq!(assert_open(outside, &at(8080)), "192.0.2.1");
    assert_eq!(assert_open(outside, &at(443)), "192.0.2.1");
    assert_eq!(assert_open(outside, &at(30002)), "10.64.0.1");
    // A host port is open only where a pod maps it, and not to whatever listens there.
    for port in [444, 8081, 8082, 30003] {
        assert_closed(outside, &at(port));
    }
    let sender = Datagrams::bind(outside, "0.0.0.0:0");
    let (in_pod, on_host) = (Datagrams::bind(&a.pod, "0.0.0.0:80"), Datagrams::bind(&a.host, "0.0.0.0:444"));
    for (text, port) in [("undeclared", 8080), ("mapped", 8081), ("direct", 444)] {
        sender.send(text, &at(port));
    }
    in_pod.assert_receives("mapped");
    in_pod.assert_silent();
    on_host.assert_receives("direct");
    assert_eq!(capture.matching("net 10.0.0.0/8"), "");

    declare(&a.host, "");
    for port in [443, 8080, 30002] {
        assert_closed(outside, &at(port));
    }
}

#[test]
fn no_open_port_leads_to_a_nodes_own_services() {
    let Cluster { a, b, outside, .. } = &Cluster::new();
    serve(&a.host, &[80, 10250]);
    serve(&b.host, &[80, 10250]);
    serve(&b.pod, &[10250]);
    declare(&a.host, "node_ports = ['30000-30099']");
    let targets = [
        ("10.64.0.1:80", true),
        ("10.64.0.2:80", true),
        ("10.32.1.1:80", true),
        ("10.32.1.2:10250", true),
        ("10.64.0.1:10250", false),
        ("10.64.0.2:10250", false),
        ("10.32.1.1:10250", false),
    ];
    for (port, (target, is_open)) in (30000..).zip(targets) {
        a.add_service(&format!("tcp dport {port}"), target);
        let address = format!("192.0.2.10:{port}");
        if is_open {
            assert_open(outside, &address);
        } else {
            assert_closed(outside, &address);
        }
    }

    let unchecked = Firewall { traffic: toml::from_str("host_network_ports = [10250]").unwrap(), ..firewall(None) };
    assert!(a.host.block_on(unchecked.apply()).unwrap_err().is::<Invalid>());
    assert_closed(outside, "192.0.2.10:10250");
}

/// As a Service with `externalIPs` would. The target is masqueraded, so it would see another caller.
#[test]
fn no_service_takes_a_nodes_own_ports() {
    let Cluster { a, b, outside, .. } = &Cluster::new();
    for host in [&a.host, &b.host, &a.pod] {
        serve(host, &[9000, 8000]);
    }
    a.add_service("tcp dport { 8000, 9000 }", "10.32.0.2");
    // The pod sees its node's first pod address.
    let thief = assert_open(&a.host, "192.0.2.11:8000");
    assert_eq!(thief, "10.32.0.1");
    assert_eq!(assert_open(&a.host, "10.96.0.9:9000"), thief);

    assert_eq!(assert_open(outside, "192.0.2.10:9000"), "192.0.2.1");
    assert_eq!(assert_open(&a.host, "192.0.2.11:9000"), "192.0.2.10");
    assert_eq!(assert_open(&a.host, "10.64.0.2:9000"), "10.64.0.1");
    assert_eq!(assert_open(&b.host, "10.64.0.1:9000"), "10.64.0.2");
}

/// As an API server calls a webhook or an aggregated API.
#[test]
fn a_node_calls_a_service_on_another_node_from_its_mesh_address() {
    let Cluster { a, b, .. } = &Cluster::new();
    serve(&b.pod, &[8443]);
    let service = "table ip kube-proxy {
        chain local { type nat hook output priority -100; ip daddr 10.96.0.7 tcp dport 443 dnat to 10.32.1.2:8443; }
    }\n";
    feed(a.host.command("nft").args(["-f", "-"]), service);
    assert_eq!(assert_open(&a.host, "10.96.0.7:443"), "10.64.0.1");
}

#[test]
fn coredns_starts_with_no_name_server_and_forwards_once_the_node_has_one() {
    let network = Network::new();
    let (node, server) = (network.host("192.0.2.10/24"), network.host("192.0.2.53/24"));
    let _upstream = dnsmasq(&server, &["--host-record=outside.test,192.0.2.77"]);
    let root = TempDir::new().unwrap();
    let [resolv_conf, folder, corefile] = ["resolv.conf", "upstream", "Corefile"].map(|name| root.path().join(name));
    let write = |servers: &str| {
        fs::write(&resolv_conf, servers).unwrap();
        upstream_dns::write(&resolv_conf, &folder).unwrap();
    };
    write("nameserver 127.0.0.53\n");
    fs::write(&corefile, format!(".:53 {{\nimport {}/*.conf\nreload 2s 1s\n}}\n", folder.display())).unwrap();
    let mut coredns = node.command(crate::support::go_program("coredns"));
    let _coredns = Process::start(coredns.arg("-conf").arg(&corefile).stdout(Stdio::null()));
    let busybox = Tools::ensure(&|line| eprintln!("{line}")).unwrap().path("usr/bin/busybox");
    let answers = |wanted: &str| {
        let lookup = node.command(&busybox).args(["nslookup", "-type=a", "outside.test.", "127.0.0.1"]).output();
        String::from_utf8_lossy(&lookup.unwrap().stdout).contains(wanted)
    };
    eventually("CoreDNS listens", || node.run("ss -Hlun").contains(":53 "));
    eventually("CoreDNS has nobody to ask", || answers("REFUSED"));
    write("nameserver 192.0.2.53\n");
    eventually("CoreDNS forwards", || answers("192.0.2.77"));
}

#[test]
fn the_reserve_grows_with_the_machine_and_leaves_a_small_one_its_processor() {
    for (memory_mib, processors, memory, cpu) in
        [(400, 1, "200Mi", "0m"), (2048, 2, "384Mi", "25m"), (1 << 20, 128, "4096Mi", "250m")]
    {
        let reserved = json!({ "cpu": cpu, "memory": memory, "pid": "2000" });
        assert_eq!(kubelet::reserved(memory_mib, processors), reserved);
    }
}
