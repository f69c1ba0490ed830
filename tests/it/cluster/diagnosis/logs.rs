//! `cairn logs`.

use std::fs;

use cairn_api as api;
use cairn_api::diagnosis_client::DiagnosisClient;
use nix::sys::signal::Signal;
use serde_json::Value;
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::{CLUSTERS, Cluster, kubelet};
use crate::support::netns::eventually;

#[test]
fn tail_since_and_follow_choose_lines() {
    let cluster = &*CLUSTERS.shared();
    let (lab, log) = (&cluster.lab, |options: &str| cluster.log("worker", "kubelet", options));
    cluster.say("one\ntwo");
    let between = OffsetDateTime::now_utc().format(&Rfc3339).unwrap();
    cluster.say("three");
    assert_eq!(log("--tail 2"), "two\nthree\n");
    assert_eq!(log(&format!("--since {between}")), "three\n");
    assert_eq!(log("--since 1h --tail 3"), "one\ntwo\nthree\n");
    assert_eq!(log("--since 0s"), "");
    lab.cairn("logs worker --since yesterday").assert_failed(2, "such as 30s");
    lab.cairn("logs worker --follow --previous").assert_failed(2, "cannot be used with");

    let follower = lab.start("logs worker kubelet --follow --tail 1");
    eventually("the follower has the last line", || follower.stdout().contains("three"));
    cluster.say("four\nfive");
    eventually("the follower has the new lines", || {
        follower.stdout().contains("five") && follower.stdout().ends_with('\n')
    });
    let text = |line: &str| serde_json::from_str::<Value>(line).unwrap()["text"].clone();
    assert_eq!(follower.stdout().lines().map(text).collect::<Vec<_>>(), ["three", "four", "five"]);
}

#[test]
fn control_characters_are_escaped() {
    const RAW: [char; 6] = ['\x1b', '\r', '\x07', '\x7f', '\u{9b}', '\u{202e}'];
    let cluster = &*CLUSTERS.shared();
    // It returns once JSON has brought the line back unchanged.
    cluster.say(format!("before{}after", String::from_iter(RAW)));
    for options in ["", "--json", "--follow", "--follow --json"] {
        let client = cluster.lab.start_plain(&format!("logs worker kubelet --tail 1 {options}"));
        eventually(&format!("the line is printed with {options:?}"), || client.stdout().contains("after"));
        assert!(!client.stdout().contains(RAW), "with {options:?}: {:?}", client.stdout());
    }
}

#[test]
fn only_the_systems_pods_are_given_out() {
    let cluster = &*CLUSTERS.shared();
    write_two_runs(cluster);
    cluster.write_pod_log("default_shop_2/shop/0", "2026-01-01T00:00:01Z stdout F a customer's name\n");
    let pipe = cluster.worker.path("var/log/pods/kube-system_proxy-x_1/proxy/2.log");
    nix::unistd::mkfifo(&pipe, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let all = cluster.lab.cairn("logs worker").json();
    fs::remove_file(pipe).unwrap();
    assert_eq!(all["logs"]["proxy-x"], "first run\nsecond run\n");
    assert!(!all.to_string().contains("customer"), "{all:#}");
    assert_eq!(cluster.log("worker", "proxy-x", "--since 2026-01-01T00:00:02Z"), "second run\n");
    cluster.lab.cairn("logs worker ../ticket.pb").assert_failed(2, "it has agent, kubelet, proxy-x");
}

#[test]
fn a_follower_that_never_reads_delays_nobody() {
    let cluster @ Cluster { lab, worker, .. } = &*CLUSTERS.shared();
    // Together more than HTTP/2 holds for a stream that is not read.
    let (pods, noise) = (0..16, format!("2026-01-01T00:00:01Z stdout F {}\n", "n".repeat(4000)).repeat(16));
    for (pod, run) in pods.clone().flat_map(|pod| (0..4).map(move |run| (pod, run))) {
        cluster.write_pod_log(&format!("kube-system_noisy-{pod}_1/noisy/{run}"), &noise);
    }
    let mut client = DiagnosisClient::new(lab.dial(worker, &lab.owner().credentials()));
    let _unread = lab.run(client.read_logs(api::ReadLogsRequest { follow: true, ..Default::default() })).unwrap();

    cluster.say(format!("{}the flood has ended", format!("{}\n", "f".repeat(1000)).repeat(1000)));
    let kept = cluster.log("worker", "kubelet", "").len();
    assert!((128 << 10..=256 << 10).contains(&kept), "{kept} bytes are kept");
    assert!(cluster.log("worker", "agent", "").contains("running kubeadm join"));
    for pod in pods {
        fs::remove_dir_all(worker.path(&format!("var/log/pods/kube-system_noisy-{pod}_1"))).unwrap();
    }
}

#[test]
fn logs_outlast_the_agent_and_a_power_cut() {
    const WORDS: &str = "the last line of the first boot";
    let cluster @ Cluster { lab, worker, .. } = &*CLUSTERS.own();
    write_two_runs(cluster);
    lab.cairn("logs worker --previous").assert_failed(1, "no logs of an earlier boot");
    cluster.say(WORDS);
    worker.signal(Some("tail"), Signal::SIGKILL);
    eventually("the status tells of the kill", || {
        let report = lab.cairn("status worker").json();
        kubelet(&report)["last_exit"] == "signal: 9 (SIGKILL)" && kubelet(&report)["last_words"] == WORDS
    });
    cluster.await_saved("kubelet.log", WORDS);
    cluster.await_saved("agent.log", "SIGKILL");

    worker.restart_agent();
    eventually("the next agent has the lines", || lab.cairn("logs worker kubelet").stdout.contains(WORDS));
    assert_eq!(cluster.log("worker", "kubelet", "").matches(WORDS).count(), 1);

    lab.power_cycle(worker);
    worker.await_console("cairn: member");
    eventually("the last boot can be read", || lab.cairn("logs worker --previous").succeeded());
    assert_eq!(cluster.log("worker", "kubelet", "--previous --tail 1"), format!("{WORDS}\n"));
    assert!(cluster.log("worker", "agent", "--previous").contains("kubelet ended (signal: 9"));
    assert_eq!(cluster.log("worker", "proxy-x", "--previous"), "first run\nsecond run\n");
    let current = lab.cairn("logs worker");
    assert!(current.text().contains("opening the state disk") && !current.text().contains(WORDS), "{current:#?}");
}

/// Of the system's pod `proxy-x`.
fn write_two_runs(cluster: &Cluster) {
    cluster.write_pod_log("kube-system_proxy-x_1/proxy/0", "2026-01-01T00:00:01.5Z stderr F first run\n");
    let unfinished = "2026-01-01T00:00:02Z stdout F second run\n2026-01-01T00:00:03Z stdout F unfini";
    cluster.write_pod_log("kube-system_proxy-x_1/proxy/1", unfinished);
}
