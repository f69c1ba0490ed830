//! `cairn status NODE`, and the same numbers as metrics.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use cairn_model::ports;
use nix::sys::signal::Signal;

use super::{CLUSTERS, Cluster, named};
use crate::support::cluster::TIMING;
use crate::support::netns::{Host, PATIENCE, eventually};

const SCRAPE: &str = "GET /metrics HTTP/1.1\r\nHost: node\r\nAccept: */*\r\n\r\n";

#[test]
fn metrics_are_on_the_mesh_alone() {
    let Cluster { lab, first, worker } = &*CLUSTERS.shared();
    let mesh = SocketAddr::from((worker.record().addresses.mesh, ports::METRICS));
    let connect = |host: &Host| host.enter(|| TcpStream::connect_timeout(&mesh, PATIENCE)).unwrap();
    // A connection that is turned away gives nothing.
    let ask = |host: &Host, request: &str| {
        let (mut stream, mut reply) = (connect(host), String::new());
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_string(&mut reply)).ok();
        reply
    };
    let page = ask(&first.host, SCRAPE);
    for line in [
        "HTTP/1.1 200 OK",
        r#"cairn_node_state{state="member"} 1"#,
        r#"cairn_service_running{service="kubelet"} 1"#,
        "# TYPE cairn_service_restarts_total counter",
        r#"cairn_controller_healthy{controller="metrics"} 1"#,
        "# TYPE cairn_controller_failures_total counter",
        "cairn_mesh_peers 1",
        "cairn_mesh_active_peers 1",
        "cairn_report_gaps 0",
    ] {
        assert!(page.lines().any(|found| found == line), "no {line:?} in {page}");
    }
    assert!(!page.contains("first"), "a series names a peer: {page}");
    assert!(ask(&first.host, "GET /logs HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
    let padded = format!("GET /metrics HTTP/1.1\r\nPadding: {}\r\n\r\n", "x".repeat(10_000));
    assert_eq!(ask(&first.host, &padded), "");

    let idle = [(); 4].map(|()| connect(&worker.host));
    assert_eq!(ask(&worker.host, SCRAPE), "", "one caller has a fifth connection");
    assert!(ask(&first.host, SCRAPE).starts_with("HTTP/1.1 200"));
    drop(idle);
    eventually("the caller is served again", || ask(&worker.host, SCRAPE).starts_with("HTTP/1.1 200"));

    let underlay = SocketAddr::from((worker.address, ports::METRICS));
    assert!(lab.desk.enter(|| TcpStream::connect_timeout(&underlay, Duration::from_secs(1))).is_err());
    // The node itself gets past its firewall, and finds nothing that listens there.
    let refused = worker.host.enter(|| TcpStream::connect_timeout(&underlay, PATIENCE)).unwrap_err();
    assert_eq!(refused.kind(), ErrorKind::ConnectionRefused);
}

#[test]
fn status_and_logs_need_no_registry() {
    let cluster @ Cluster { lab, first, worker } = &*CLUSTERS.own();
    for program in ["etcd", "kube-apiserver"] {
        first.signal(Some(program), Signal::SIGSTOP);
    }
    for (node, peer) in [(first, worker), (worker, first)] {
        let report = lab.cairn(&format!("status {}", node.name)).json();
        assert!(report["name"] == node.name.as_str() && report["state"] == "member", "{report:#}");
        assert!(report["gaps"].as_array().unwrap().is_empty(), "{report:#}");
        assert!(named(&report["disks"], "state")["free_bytes"].as_u64() > Some(0), "{report:#}");
        assert!(report["memory"]["agent_bytes"].as_u64() > Some(1 << 20), "{report:#}");
        assert!(report["clock"]["ahead_of_caller_seconds"].as_f64().unwrap().abs() < 60.0, "{report:#}");
        let link = named(&report["peers"], &peer.name);
        assert!(link["last_handshake"].is_string() && link["sent_bytes"].as_u64() > Some(0), "{report:#}");
        let life = TIMING.certificate.as_secs();
        let of_etcd = (node.name == first.name).then_some("pki/etcd/server.crt");
        for name in ["agent", "kubelet.conf", "pki/kubelet.crt"].into_iter().chain(of_etcd) {
            let left = named(&report["certificates"], name)["seconds_left"].as_u64().unwrap();
            assert!((life / 2..life * 2).contains(&left), "{name}: {report:#}");
        }
    }
    assert!(!cluster.log("first", "kube-apiserver", "--tail 5").is_empty());

    for (node, failing) in [(first, "etcd-quorum"), (worker, "session")] {
        let controllers = || lab.cairn(&format!("status {}", node.name)).json()["controllers"].take();
        eventually(&format!("{failing} fails"), || named(&controllers(), failing)["healthy"] == false);
        assert_eq!(named(&controllers(), "underlay")["healthy"], true);
    }
    first.signal(Some("etcd"), Signal::SIGCONT);
    let session = || named(&lab.cairn("status worker").json()["controllers"], "session").clone();
    eventually("the session works again", || session()["healthy"] == true);
    assert!(session()["failures"].as_u64() > Some(0));
}
