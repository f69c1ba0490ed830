//! What a hostile time server can do to a member.

use std::fs;

use cairn_registry::now;

use super::{CLUSTERS, Cluster};
use crate::support::netns::eventually;
use crate::support::ntp::NtpServer;

#[test]
fn a_server_neither_advances_the_saved_time_nor_gets_behind_it() {
    let Cluster { lab, .. } = &*CLUSTERS.shared();
    let server = NtpServer::start(&lab.desk, 0, 1_000_000_000);
    let began = now();
    let node = lab.machine("timed", lab.tpm(), &format!("--ntp 192.0.2.250:{}", server.port)).started();
    eventually("the clock leaps", || !node.clock_steps().is_empty());
    // The double leaves the clock alone. So any time after the leap stands for one that the server gave.
    let leapt = now();
    eventually("the leap is in the past", || now() > leapt + 1);
    node.await_console("pristine");
    lab.cairn(&format!("node add {}", node.address)).json();
    let saved: i64 = fs::read_to_string(node.path("var/lib/cairn/clock")).unwrap().trim().parse().unwrap();
    assert!((began..=leapt).contains(&saved), "{saved} was saved, and the leap was between {began} and {leapt}");

    server.set_ahead(-3600);
    node.restart_agent();
    node.await_log("behind a time that has passed");
    assert!(node.clock_steps().iter().all(|time| *time >= saved), "{:?}", node.clock_steps());
    lab.cairn("node remove timed --skip-drain").json();
}
