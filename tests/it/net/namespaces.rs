//! The test network itself must be closed, and must leave nothing running.

use std::process::Stdio;
use std::{env, fs, thread};

use crate::support::netns::{Host, Network, PATIENCE, Process, eventually};

/// Starts a daemon that nobody holds a handle to, and returns its process ID.
fn start_daemon(host: &Host) -> String {
    let output = host.command("sh").args(["-c", "setsid sleep 600 >/dev/null 2>&1 & echo $!"]).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().to_owned()
}

fn is_running(process: &str) -> bool {
    fs::read_link(format!("/proc/{process}/exe")).is_ok()
}

#[test]
fn a_host_has_no_route_out_and_takes_its_processes_with_it() {
    let network = Network::new();
    let host = network.host("192.0.2.1/24");
    assert_eq!((host.run("ip route").lines().count(), network.switch().run("ip route")), (1, String::new()));
    let daemon = start_daemon(&host);
    assert!(is_running(&daemon));
    drop(host);
    eventually("the daemon is gone", || !is_running(&daemon));
}

#[test]
fn a_killed_test_leaves_nothing_running() {
    const REPORT: &str = "CAIRN_TEST_DAEMON_REPORT";
    if let Some(report) = env::var_os(REPORT) {
        let host = Host::unplugged();
        cairn_os::files::write(report.as_ref(), start_daemon(&host), 0o600).unwrap();
        return thread::sleep(PATIENCE);
    }
    let folder = tempfile::tempdir().unwrap();
    let report = folder.path().join("daemon");
    let mut copy = std::process::Command::new(env::current_exe().unwrap());
    let copy =
        Process::start(copy.arg("a_killed_test_leaves_nothing_running").env(REPORT, &report).stdout(Stdio::null()));
    eventually("the daemon runs", || report.exists());
    let daemon = fs::read_to_string(report).unwrap();
    assert!(is_running(&daemon));
    drop(copy);
    eventually("the daemon is gone", || !is_running(&daemon));
}
