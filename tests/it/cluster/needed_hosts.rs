//! A node whose network has a machine within the cluster's ranges is refused while it is still pristine.

use std::fs;

use crate::support::cluster::{Lab, Node};
use crate::support::dhcp::{Answer, DhcpServer};

const SUBNET_MASK: u8 = 1;
const ROUTER: u8 = 3;
const NAME_SERVER: u8 = 6;
const TIME_SERVER: u8 = 42;
const LEASE_TIME: u8 = 51;

/// A pristine node, whose lease has one more option.
fn leased(lab: &Lab, dhcp: &DhcpServer, name: &str, option: u8, address: [u8; 4]) -> Node {
    let node = lab.machine(name, lab.tpm(), "");
    lab.cairn(&format!("config node --name {name} --output {}.leased", node.configuration().display())).json();
    fs::rename(format!("{}.leased", node.configuration().display()), node.configuration()).unwrap();
    let options = [(SUBNET_MASK, [255, 255, 255, 0]), (LEASE_TIME, 3600u32.to_be_bytes()), (option, address)];
    dhcp.answer(Answer::Lease(node.address.octets(), options.map(|(code, value)| (code, value.into())).into()));
    node.restart_agent();
    node.await_console("pristine");
    node
}

#[test]
fn init_and_join_hold_a_lease_against_the_ranges() {
    let lab = Lab::new();
    // The DHCP server has the first address.
    lab.new_address();
    let dhcp = DhcpServer::start(&lab.network, Answer::Silence);
    let cases = [
        ("gateway", ROUTER, [10, 64, 0, 1], "the node's gateway 10.64.0.1"),
        ("time", TIME_SERVER, [10, 96, 0, 123], "the node's time server 10.96.0.123"),
        ("names", NAME_SERVER, [10, 40, 0, 53], "the node's name server 10.40.0.53"),
    ];
    let nodes = cases.map(|(name, option, address, cause)| {
        let node = leased(&lab, &dhcp, name, option, address);
        lab.cairn(&format!("init {}", node.address)).assert_failed(2, cause);
        lab.assert_untouched(&node);
        node
    });
    let [.., first] = &nodes;

    let plain = fs::read_to_string(lab.path("cluster.toml")).unwrap() + "\n[settings]\ndns = ['192.0.2.250']\n";
    fs::write(lab.path("cluster.toml"), format!("{plain}proxy.url = 'http://proxy.test:3128'\n")).unwrap();
    fs::create_dir_all(first.path("etc")).unwrap();
    fs::write(first.path("etc/hosts"), "10.40.0.8 proxy.test\n").unwrap();
    lab.cairn(&format!("init {}", first.address)).assert_failed(2, "settings.proxy's address 10.40.0.8");

    // With name servers of its own, the cluster does not need the leased one.
    fs::write(lab.path("cluster.toml"), plain).unwrap();
    lab.cairn(&format!("init {}", first.address)).json();
    for (node, (.., cause)) in nodes.iter().zip(cases).take(2) {
        let _adding = lab.start(&format!("node add {}", node.address));
        node.await_console("the join was refused");
        node.await_console(cause);
        lab.assert_untouched(node);
    }
}
