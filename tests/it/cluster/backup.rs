//! A cluster loses its only control plane, and is restored on another machine.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn::archive::Reader;
use cairn_api as api;
use cairn_api::node_client::NodeClient;
use cairn_channel::{self as channel, Expect};
use cairn_model::Phase;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tonic::Code;

use super::await_peers;
use crate::support::cluster::{Fault, Lab, Node, assert_code};
use crate::support::netns::eventually;

const WAITING: &str = "waiting for `cairn node approve`";
const MARKER: &str = "a-word-in-a-config-map";

#[test]
fn a_lost_cluster_is_restored_and_its_workers_return_once_approved() {
    let lab = Lab::with("--unlock tpm");
    let old = lab.founder("first");
    let [running, locked, removed, dropped] = ["running", "locked", "removed", "dropped"].map(|name| lab.worker(name));
    let leaver = lab.path("operators/leaver");
    lab.cairn("operator add leaver").json();
    lab.cairn(&format!("--workspace {} kubeconfig", leaver.display())).json();
    let (file, id) = back_up(&lab, &old);
    lab.cairn("operator revoke leaver").json();
    std::fs::copy(lab.path("kubeconfig"), lab.path("stolen")).unwrap();
    lab.cairn("kubeconfig --revoke").json();
    let before = old.stored();
    lab.kubectl("create configmap later", "").text();
    for name in ["removed", "former-operator"] {
        lab.cairn(&format!("node remove {name} --skip-drain")).json();
    }

    let new = lab.pristine("first");
    let restore = format!("restore {file} {}", new.address);
    what_is_refused_changes_nothing(&lab, &file, &new);
    a_silent_etcd_is_read_from_its_file(&lab, &old);
    [&old, &dropped].into_iter().for_each(Node::power_off);
    [&locked, &removed].into_iter().for_each(|node| lab.power_cycle(node));
    lose_the_first_attempt(&lab, &restore, &new);
    interrupt(&lab, &restore, &new, &id);
    let restored = lab.cairn(&restore).json();
    assert_eq!((&restored["generation"], restored["workers"].as_array().unwrap().len()), (&json!(2), 3));
    assert_eq!(restored["cluster_id"], lab.owner().cluster().to_string());

    assert_eq!(lab.kubectl("get secret kept -o jsonpath={.data.word}", "").text(), "Z3Jhbml0ZQ==");
    assert_eq!(lab.kubectl("get configmap large -o jsonpath={.data.text}", "").text().matches(MARKER).count(), 40_000);
    lab.kubectl("get configmap later", "").assert_failed(1, "NotFound");
    assert_eq!(lab.kubectl("get pods --namespace=kube-system -o name", "").text(), "pod/on-running\n");
    assert_eq!(lab.kubectl("get nodes -o name", "").text(), "node/dropped\nnode/first\nnode/locked\nnode/running\n");
    assert_eq!(lab.kubectl("get node first -o jsonpath={.metadata.labels.old}", "").text(), "");
    assert_eq!(new.etcdctl("get /left-over")["kvs"], Value::Null);
    assert_eq!(new.etcdctl("get /cairn/v1/kms")["count"], 1);
    assert_eq!(new.etcdctl("get /cairn/v1/policy")["kvs"], Value::Null);
    assert_eq!(lab.listed("nodes", "running")["standing"], "overdue");
    let states = || {
        let list = lab.cairn("node list").json();
        let rows = list["nodes"].as_array().unwrap().iter();
        rows.map(|row| format!("{} {}", row["name"], row["state"]).replace('"', "")).collect::<Vec<_>>()
    };
    assert_eq!(
        states(),
        ["dropped restored", "first member", "locked restored", "operator member", "running restored"]
    );

    for node in [&running, &locked] {
        node.await_log(WAITING);
        assert!(
            !new.peers().contains(&before.values().find(|record| record.name.as_str() == node.name).unwrap().wireguard)
        );
    }
    assert!(locked.calls().is_empty());
    let kubelet = running.kubernetes().kubelet_kubeconfig();
    let get_node = format!("--server https://{}:6443 get node first", new.address);
    let as_kubelet = |file: &Path| lab.kubectl_on(&lab.desk, file, &get_node, "");
    as_kubelet(&kubelet).assert_failed(1, "not in Cairn's registry");
    as_kubelet(&leaver.join("kubeconfig")).assert_failed(1, "not valid in Cairn's registry");
    as_kubelet(&lab.path("stolen")).assert_failed(1, "this kubeconfig is revoked");
    assert_eq!(lab.cairn("operator list").json()["operators"], json!([]));
    let namesake = lab.applicant("locked", lab.tpm(), &new);
    namesake.await_console("the name locked is taken");
    namesake.power_off();

    lab.cairn("node remove dropped").json();
    assert_eq!(lab.cairn(&format!("node approve {}", running.id())).json()["approved"][0]["name"], "running");
    assert_eq!(lab.cairn("node approve --all").json()["approved"][0]["name"], "locked");
    running.await_console("the agent asks for Reboot");
    lab.power_cycle(&running);
    for node in [&running, &locked] {
        node.await_console("cairn: member");
        let (now, then) = (&new.stored()[&node.id()], &before[&node.id()]);
        assert_eq!((now.phase, &now.name, now.addresses), (Phase::Member, &then.name, then.addresses));
        assert_eq!(node.credentials().generation(), 2);
    }
    await_peers(&new, &[&new, &running, &locked]);

    let control_planes = [(new.id().to_string(), new.address.to_string())].into();
    let mut client = NodeClient::new(lab.attest(&removed, Some(&lab.owner().credentials())).0);
    lab.run(client.announce(api::AnnounceRequest { control_planes })).unwrap();
    removed.await_console("no longer in the cluster");

    // Once more changes nothing.
    lab.kubectl("create configmap since", "").text();
    assert_eq!(lab.cairn(&restore).json()["generation"], 2);
    lab.kubectl("get configmap since", "").text();

    lab.power_on(&old);
    nobody_follows(&lab, &old, &[&running, &locked]);
    as_kubelet(&old.kubernetes().kubelet_kubeconfig()).assert_failed(1, "not in Cairn's registry");
}

/// Returns the file, and the backup's ID.
fn back_up(lab: &Lab, old: &Node) -> (String, String) {
    let text = lab.path("text");
    fs::write(&text, MARKER.repeat(40_000)).unwrap();
    lab.kubectl(&format!("create configmap large --from-file {}", text.display()), "").text();
    lab.kubectl("create secret generic kept --from-literal=word=granite", "").text();
    lab.kubectl("create serviceaccount default --namespace=kube-system", "").text();
    lab.kubectl("label node first old=yes", "").text();
    for node in ["first", "running", "removed"] {
        let overrides = json!({ "spec": { "nodeName": node } });
        lab.kubectl(&format!("run on-{node} --namespace=kube-system --image=none --overrides={overrides}"), "").text();
    }
    for name in ["operator", "former-operator"] {
        lab.cairn(&format!("vpn --name {name}")).json();
    }
    lab.edit_policy(|policy| policy.reattestation.interval *= 2);
    lab.cairn("policy apply").json();
    old.etcdctl(r#"put /cairn/v1/kms {"epoch":1,"rotation":null}"#);

    let file = lab.path("cluster.backup").display().to_string();
    let made = lab.cairn(&format!("backup {file}")).json();
    assert_eq!((&made["quorum"], &made["source"]), (&json!(true), &json!("first")));
    let bytes = fs::read(&file).unwrap();
    for plain in [MARKER, "PRIVATE KEY", "/registry/"] {
        assert!(!String::from_utf8_lossy(&bytes).contains(plain), "the backup shows {plain}");
    }
    lab.cairn(&format!("backup {file}")).assert_failed(2, "replaces no file");
    assert!(fs::read(&file).unwrap() == bytes);
    (file, made["id"].as_str().unwrap().into())
}

fn what_is_refused_changes_nothing(lab: &Lab, file: &str, new: &Node) {
    let restore = |file: &str, node: &Node, flag| lab.cairn(&format!("restore {file} {} {flag}", node.address));
    let read = |name| fs::read_to_string(lab.path(name)).unwrap();
    let (contacts, settings) = (read("nodes.toml"), read("cluster.toml"));
    restore(file, new, "").assert_failed(1, "still answers at 192.0.2.1");

    let (bytes, short) = (fs::read(file).unwrap(), format!("{file}.short"));
    fs::write(&short, &bytes[..bytes.len() - 1]).unwrap();
    restore(&short, new, "--force").assert_failed(2, "damaged or cut short");

    fs::write(lab.path("cluster.toml"), settings.replace("10.96.0.0/16", "10.97.0.0/16")).unwrap();
    restore(file, new, "--force").assert_failed(2, "ranges.services is 10.96.0.0/16 in the backup");
    fs::write(lab.path("cluster.toml"), settings).unwrap();

    let namesake = lab.pristine("running");
    restore(file, &namesake, "--force").assert_failed(2, "named running");
    [new, &namesake].into_iter().for_each(|node| lab.assert_untouched(node));
    assert_eq!(read("nodes.toml"), contacts);
}

fn a_silent_etcd_is_read_from_its_file(lab: &Lab, old: &Node) {
    let (large, file) = ("/registry/configmaps/default/large", lab.path("silent.backup"));
    let stored = old.etcdctl(&format!("get {large}"));
    old.signal(Some("etcd"), Signal::SIGSTOP);
    let made = lab.cairn(&format!("backup {}", file.display()));
    assert_eq!(made.json()["quorum"], false);
    assert!(made.stderr.contains("Waiting for a control plane's etcd"), "{made:#?}");
    let entries = content_of(lab, &file).1;
    assert!(stored["kvs"][0]["value"] == BASE64_STANDARD.encode(&entries[large.as_bytes()]));
    let has = |name: &str| entries.contains_key(format!("/registry/{name}").as_bytes());
    assert!(has("minions/running") && has("configmaps/default/later") && !has("minions/removed"));
    assert!(!entries.keys().any(|key| key.starts_with(b"/registry/masterleases/")));
}

pub fn content_of(lab: &Lab, file: &Path) -> (Vec<api::NodeRecord>, BTreeMap<Vec<u8>, Vec<u8>>) {
    let mut reader = Reader::new(fs::File::open(file).unwrap(), &lab.owner().secrets).unwrap();
    let (mut records, mut entries) = (Vec::new(), BTreeMap::new());
    loop {
        let part = reader.read().unwrap();
        records.extend(part.records);
        entries.extend(part.entries.into_iter().map(|entry| (entry.key, entry.value)));
        if part.last {
            return (records, entries);
        }
    }
}

/// The host keeps that attempt's disk, and attaches a blank one. The next attempt must have another generation.
fn lose_the_first_attempt(lab: &Lab, restore: &str, new: &Node) {
    new.inject("start_kubelet", Fault::Hang);
    let client = lab.start(restore);
    new.await_call("start_kubelet");
    drop(client);
    assert_eq!(new.credentials().generation(), 1);
    new.power_off();
    let size = new.disk().metadata().unwrap().len();
    fs::File::create(new.disk()).unwrap().set_len(size).unwrap();
    lab.power_on(new);
    new.await_console("pristine");
}

/// The client is killed, some data arrives without its end, and the power goes.
fn interrupt(lab: &Lab, restore: &str, new: &Node, id: &str) {
    new.inject("start_kubelet", Fault::Hang);
    let client = lab.start(restore);
    new.await_call("start_kubelet");
    drop(client);
    new.clear("start_kubelet");
    new.await_log("taking the backup's data");

    let channel = lab.dial(new, &lab.owner().credentials());
    let send = |backup: &str| {
        let entries = vec![api::StoredEntry { key: b"/left-over".into(), value: Vec::new() }];
        let part = Some(api::BackupPart { entries, ..Default::default() });
        let request = api::RestoreRequest { backup: backup.into(), departed_names: Vec::new(), part };
        lab.run(NodeClient::new(channel.clone()).restore(futures::stream::iter([request])))
    };
    assert_code(send(&"0".repeat(64)), Code::FailedPrecondition, "this backup");
    assert_code(send(id), Code::Unavailable, "before its end");
    assert_eq!(new.etcdctl("get /left-over")["count"], 1);
    let cluster = lab.run(lab.registry(new, &lab.owner().credentials()).get_cluster(api::GetClusterRequest::default()));
    assert_code(cluster, Code::Unavailable, "still starting");
    assert!(!new.calls().contains(&"kubeadm-ApiServer".into()));
    lab.cairn(&format!("init {}", new.address)).assert_failed(1, "has begun a restore");
    lab.power_cycle(new);
}

fn nobody_follows(lab: &Lab, old: &Node, workers: &[&Node]) {
    old.await_call("kubeadm-ApiServer");
    for worker in workers {
        eventually("the old cluster misses its worker", || !old.stored()[&worker.id()].healthy);
        assert!(!worker.peers().contains(&old.record().wireguard));
        assert_eq!(lab.listed("nodes", &worker.name)["healthy"], true);
        let dialled = lab.run(channel::dial_member(&worker.endpoint(), &old.credentials(), Expect::AnyNode));
        assert!(format!("{:#}", dialled.unwrap_err()).contains("before a restore"));
    }
    lab.cairn(&format!("recover {}", old.address)).assert_failed(3, "was removed");
    let contacts = fs::read_to_string(lab.path("nodes.toml")).unwrap();
    let planted = format!("[[nodes]]\nname = 'old'\nid = '{}'\nrole = 'control-plane'", old.id());
    fs::write(lab.path("nodes.toml"), format!("{contacts}\n{planted}\nendpoint = '{}'\n", old.address)).unwrap();
    lab.cairn("node unload example.com/app:1 old").assert_failed(3, "generation 0, not 2");
}
