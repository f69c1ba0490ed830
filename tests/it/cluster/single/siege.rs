//! The cluster is founded, joined and used while a thousand strangers hold connections to its control plane.

use std::fs;
use std::net::Ipv4Addr;

use cairn_api::registry_client::RegistryClient;
use cairn_channel::{self as channel, Expect, Via};
use tokio::time::timeout;

use super::{CLUSTERS, Cluster};
use crate::cluster::watch_all;
use crate::support::cluster::{Lab, Node};
use crate::support::netns::{PATIENCE, eventually};
use crate::support::strangers::{HOLDERS, REFUSED, Strangers, allow_many_descriptors};

/// For all else that an agent has open.
const OTHER_DESCRIPTORS: usize = 200;
/// For the strangers, and for all that the agent does meanwhile.
const MAX_GROWTH_KIB: u64 = 96 << 10;

/// The strangers are at the very address of the caller, as behind NAT or a load balancer.
#[test]
fn init_and_join_succeed_among_strangers() {
    allow_many_descriptors();
    let lab = Lab::new();
    let (first, worker) = (lab.pristine("first"), lab.pristine("worker"));
    let gather = || Strangers::gather(&lab.desk, first.address, &[Via::Attested], |_| Ipv4Addr::UNSPECIFIED);
    besiege(&first, gather, || {
        // Unlike the command, this gets no second try.
        lab.attest(&first, Some(&lab.owner().credentials()));
        lab.cairn(&format!("init {}", first.address)).json();
    });
    let gather = || Strangers::gather(&worker.host, first.address, &[Via::Attested, Via::Join], |_| worker.address);
    besiege(&first, gather, || {
        lab.cairn(&format!("node add {}", worker.address)).json();
        watch_as(&worker, &first);
    });
}

#[test]
fn the_owner_and_a_member_get_past_strangers_at_many_addresses() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    // Loopback has an address for each.
    let source = |n: usize| Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 1).to_bits() + n as u32);
    let gather = || Strangers::gather(&first.host, Ipv4Addr::LOCALHOST, &[Via::Attested, Via::Join], source);
    besiege(first, gather, || {
        lab.attest(first, Some(&lab.owner().credentials()));
        watch_as(worker, first);
        lab.await_healthy(worker, true);
    });
}

fn besiege(node: &Node, gather: impl FnOnce() -> Strangers, work: impl FnOnce()) {
    let agent = node.agent_id();
    let descriptors = || fs::read_dir(format!("/proc/{agent}/fd")).unwrap().count();
    let memory = || {
        let status = fs::read_to_string(format!("/proc/{agent}/status")).unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap()
    };
    let before = memory();
    let strangers = gather();
    eventually("the strangers hold their connections", || descriptors() > HOLDERS);
    work();
    eventually("the strangers still hold their connections", || descriptors() > HOLDERS);
    let (held, growth) = (descriptors(), memory().saturating_sub(before));
    eprintln!("among strangers, the agent has {held} descriptors and has grown by {growth} KiB");
    assert!(held < HOLDERS + REFUSED + OTHER_DESCRIPTORS && growth < MAX_GROWTH_KIB);
    drop(strangers);
    eventually("the agent has let go of the strangers", || descriptors() < OTHER_DESCRIPTORS);
}

/// On a new connection from the member's own address, with no second try.
fn watch_as(member: &Node, control_plane: &Node) {
    let (endpoint, credentials) = (control_plane.endpoint(), member.credentials());
    let watching = async {
        let channel = channel::dial_member(&endpoint, &credentials, Expect::ControlPlane).await.unwrap();
        let mut client = RegistryClient::new(channel);
        let mut events = client.watch(watch_all(0)).await.unwrap().into_inner();
        assert!(events.message().await.unwrap().is_some());
    };
    member.host.block_on(async { timeout(PATIENCE, watching).await }).expect("the watch did not answer");
}
