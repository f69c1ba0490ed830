//! A node that takes its name and its MTU from DHCP.

use std::fs;

use serde_json::Value;

use super::{CLUSTERS, Cluster};
use crate::support::dhcp::{Answer, DhcpServer};

#[test]
fn it_gives_the_mtu_and_only_the_first_name() {
    let Cluster { lab, first, .. } = &*CLUSTERS.shared();
    let node = lab.machine("web-01", lab.tpm(), "");
    lab.cairn(&format!("config node --output {}", node.configuration().display())).json();
    let lease = |name: &str| {
        let options = vec![(1, vec![255, 255, 255, 0]), (12, name.into()), (26, 1460_u16.to_be_bytes().into())];
        Answer::Lease(node.address.octets(), options)
    };
    let server = DhcpServer::start_at(&lab.network, [192, 0, 2, 253], lease("Web_01.Example.COM.\0"));
    node.restart_agent();
    node.await_console("cairn: pristine");
    assert_eq!(lab.cairn(&format!("node add {}", node.address)).json()["name"], "web-01");

    assert!(node.host.run("ip link show cairn0").contains("mtu 1380 "));
    let for_pods = fs::read(node.path("etc/cni/net.d/10-cairn.conflist")).unwrap();
    assert_eq!(serde_json::from_slice::<Value>(&for_pods).unwrap()["plugins"][0]["mtu"], 1380);

    server.answer(lease("renamed"));
    lab.power_cycle(&node);
    node.await_console("cairn: member");
    assert_eq!(first.stored()[&node.id()].name.as_str(), "web-01");
    lab.kubectl("get node web-01", "").text();
    lab.kubectl("get node renamed", "").assert_failed(1, "NotFound");
    lab.cairn("node remove web-01 --skip-drain").json();
}
