//! What crosses the underlay, and what is closed. Each closed port has an open one beside it, to prove the probe.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;

use cairn_model::ports;
use nix::sys::signal::Signal;

use super::TwoNodes;
use super::pods::{MARKER, NODE_PORT, busybox};
use crate::vm::lab::{Running, STEP_TIME, eventually, run};

const KUBELET_PORT: u16 = 10250;
/// In seconds. A dropped connection shows only by silence.
const PROBE_TIME: &str = "4";

pub fn a_service_is_reached_by_name_and_only_through_wireguard(nodes: &TwoNodes) {
    let options = ["-i", "underlay", "-Z", "root", "-B", "32768", "--immediate-mode", "-U", "-w", "-"];
    let mut tcpdump = Running::start(nodes.lab.on_underlay("tcpdump").args(options));
    tcpdump.until_it_says("listening on");
    // CoreDNS and kube-proxy may still be starting.
    let fetched = eventually(|| nodes.exec("client", "wget -q -O - http://web.default.svc.cluster.local/").result());
    assert_eq!(fetched, MARKER);
    tcpdump.signal(Signal::SIGTERM);
    let capture = tcpdump.finish(STEP_TIME);
    assert!(capture.stderr.contains("\n0 packets dropped by kernel"), "{}", capture.stderr);

    assert!(!capture.text().contains(MARKER), "the payload crossed the underlay in plaintext");
    let file = nodes.lab.scratch.path().join("underlay.pcap");
    fs::write(&file, &capture.stdout).unwrap();
    let packets =
        |filter: &str| run(Command::new("tcpdump").args(["-n", "-Z", "root", "-r"]).arg(&file).arg(filter)).text();
    for sender in [nodes.control_plane, nodes.worker] {
        // Type 4 is WireGuard's transport data.
        let filter = format!("src {} and udp port {} and udp[8:4] = 0x04000000", sender.address(), ports::WIREGUARD);
        assert_ne!(packets(&filter), "", "{} sent no WireGuard data", sender.name());
    }
    for pod in ["server", "client"] {
        let address = nodes.get(&["pod", pod])["status"]["podIP"].as_str().unwrap().to_owned();
        assert_eq!(packets(&format!("host {address}")), "");
    }
}

pub fn the_underlay_is_closed(nodes: &TwoNodes) {
    let is_open = |address: Ipv4Addr, port: u16| {
        let arguments = ["nc", "-w", PROBE_TIME, &address.to_string(), &port.to_string()];
        run(nodes.lab.on_underlay(busybox()).args(arguments)).result().is_ok()
    };
    for node in [nodes.control_plane, nodes.worker] {
        assert!(is_open(node.address(), ports::AGENT));
        for port in [NODE_PORT, KUBELET_PORT, ports::ETCD_CLIENT, ports::ETCD_PEER] {
            assert!(!is_open(node.address(), port), "port {port} of {} is open", node.name());
        }
    }
}

pub fn pods_cannot_reach_etcd(nodes: &TwoNodes) {
    let list = run(&mut nodes.lab.cairn(&["node", "list"])).json();
    let listed = list["nodes"].as_array().unwrap().iter().find(|node| node["name"] == nodes.control_plane.name());
    let mesh = listed.unwrap()["mesh_address"].as_str().unwrap();
    let (api, client, peer) = (ports::KUBERNETES_API, ports::ETCD_CLIENT, ports::ETCD_PEER);
    let script = format!(
        "for port in {api} {client} {peer}; do nc -w {PROBE_TIME} {mesh} $port </dev/null >/dev/null && echo $port; done; true"
    );
    for pod in ["server", "client"] {
        assert_eq!(nodes.exec(pod, &script).text().trim(), api.to_string(), "the ports that {pod} reaches");
    }
}
