//! Admins and readers: what they may do, how that ends, and what the audit log says of it.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::thread::sleep;

use cairn_api as api;
use cairn_api::diagnosis_client::DiagnosisClient;
use cairn_api::keys_client::KeysClient;
use cairn_api::operators_client::OperatorsClient;
use cairn_channel::{Chain, Credentials};
use cairn_model::SigningKey;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tonic::Code;

use super::access::{assert_holds_none, call, cluster_secrets, declared_rpcs};
use super::{CLUSTERS, Cluster};
use crate::support::cluster::{Lab, Node, Ran, TIMING, assert_code};
use crate::support::netns::eventually;
use crate::support::tpm::{Image, Swtpm};

const DESCRIBE: &str = "/cairn.v1.Node/Describe";
const REBOOT: &str = "/cairn.v1.Node/Reboot";
const FOR_READERS: &[&str] = &[
    "/cairn.v1.Audit/ExportAudit",
    "/cairn.v1.Diagnosis/GetReport",
    "/cairn.v1.Diagnosis/ReadLogs",
    "/cairn.v1.Keys/GetKmsState",
    DESCRIBE,
    "/cairn.v1.Operators/IssueKubeconfig",
    "/cairn.v1.Operators/ListOperators",
    "/cairn.v1.Operators/WatchOperators",
    "/cairn.v1.Registry/GetCluster",
    "/cairn.v1.Registry/Watch",
    "/cairn.v1.Specification/GetSpecProgress",
    "/cairn.v1.Upgrade/GetRollout",
    "/cairn.v1.Upgrade/GetSlots",
];
const FOR_ADMINS_TOO: &[&str] = &[
    "/cairn.v1.Keys/RotateKmsKey",
    REBOOT,
    "/cairn.v1.Registry/PardonNodes",
    "/cairn.v1.Registry/RemoveNode",
    "/cairn.v1.Registry/SyncNodes",
];

struct Operator<'a> {
    lab: &'a Lab,
    folder: PathBuf,
    /// As the audit log has it.
    caller: String,
}

impl<'a> Operator<'a> {
    fn add(lab: &'a Lab, name: &str, arguments: &str) -> Self {
        let added = lab.cairn(&format!("operator add {name} {arguments}")).json();
        let text = |key: &str| added[key].as_str().unwrap().to_owned();
        Self { lab, folder: text("workspace").into(), caller: format!("{} {name} ({})", text("level"), text("id")) }
    }

    fn line(&self, line: &str) -> String {
        format!("--workspace {} {line}", self.folder.display())
    }

    fn cairn(&self, line: &str) -> Ran {
        self.lab.cairn(&self.line(line))
    }

    fn kubectl(&self, line: &str) -> Ran {
        self.lab.kubectl_on(&self.lab.desk, &self.folder.join("kubeconfig"), line, "")
    }

    fn credentials(&self) -> Credentials {
        #[derive(serde::Deserialize)]
        struct File {
            key: SigningKey,
            certificates: Chain,
        }
        let file: File = toml::from_str(&fs::read_to_string(self.folder.join("operator.toml")).unwrap()).unwrap();
        let owner = self.lab.owner();
        Credentials::for_operator(owner.key.public(), owner.cluster(), file.key, file.certificates).unwrap()
    }

    /// The answer to an empty request, on a new connection.
    fn ask(&self, node: &Node, path: &str) -> Code {
        let (endpoint, credentials) = (node.endpoint(), self.credentials());
        match self.lab.run(cairn_channel::dial_member(&endpoint, &credentials, cairn_channel::Expect::AnyNode)) {
            Ok(channel) => call(self.lab, &channel, path).map_or_else(|status| status.code(), |()| Code::Ok),
            Err(_) => Code::Unknown,
        }
    }

    fn watch(&self, node: &Node) -> tonic::Streaming<api::OperatorList> {
        let mut client = OperatorsClient::new(self.lab.dial(node, &self.credentials()));
        self.lab.run(client.watch_operators(api::ListOperatorsRequest {})).unwrap().into_inner()
    }
}

#[test]
fn each_level_does_what_it_may_and_no_more() {
    let cluster @ Cluster { lab, first, .. } = &*CLUSTERS.shared();
    let settings = fs::read_to_string(lab.path("cluster.toml")).unwrap();
    let login =
        "[settings.registries.'registry.example.org']\nusername = 'puller'\npassword_file = 'secrets/r.password'";
    fs::write(lab.path("cluster.toml"), format!("{settings}\n{login}\n")).unwrap();
    let (admin, reader) = (Operator::add(lab, "ada", "--level admin"), Operator::add(lab, "rita", ""));
    fs::write(lab.path("cluster.toml"), settings).unwrap();
    let copy = lab.cairn(&format!("config check {}", reader.folder.join("cluster.toml").display())).json();
    assert!(!copy.to_string().contains("puller"), "{copy}");
    lab.cairn("operator add ada").assert_failed(2, "is not empty");
    lab.cairn(&format!("operator add ada --output {}", lab.path("ada").display())).assert_failed(1, "revoke it first");
    lab.cairn("operator add late --valid-for soon").assert_failed(2, "such as 90m");
    let secrets = cluster_secrets(cluster);
    for file in fs::read_dir(&admin.folder).unwrap() {
        assert_holds_none("an operator's workspace", &fs::read(file.unwrap().path()).unwrap(), &secrets);
    }

    assert_eq!(reader.cairn("status").json()["cluster_id"], lab.owner().cluster().to_string());
    assert!(reader.cairn("logs worker agent").text().contains("measuring the node's identity"));
    reader.cairn("logs first kube-audit").assert_failed(1, "only the owner or an admin");
    assert!(admin.cairn("logs first kube-audit").text().contains("auditID"));
    reader.cairn("node sync").assert_failed(1, "only the owner or an admin");
    admin.cairn("node sync worker").json();
    let backup = format!("backup {}", lab.path("taken.backup").display());
    for line in
        [backup.as_str(), "operator add eve", "node add 192.0.2.99", "node reset worker", "vpn", "upgrade --rollback"]
    {
        admin.cairn(line).assert_failed(2, "only the owner can do this");
    }
    for line in ["policy apply", "key get mine", "operator revoke rita", "node remove first"] {
        admin.cairn(line).assert_failed(1, "only the owner");
    }
    for (operator, lists) in [(&reader, vec![FOR_READERS]), (&admin, vec![FOR_READERS, FOR_ADMINS_TOO])] {
        let channel = lab.dial(first, &operator.credentials());
        let is_denied = |path: &str| call(lab, &channel, path).is_err_and(|why| why.code() == Code::PermissionDenied);
        let served: BTreeSet<_> = declared_rpcs().into_iter().filter(|path| !is_denied(path)).collect();
        let wanted: BTreeSet<_> = lists.concat().into_iter().map(String::from).collect();
        assert_eq!(served, wanted, "what {} may call", operator.caller);
    }

    let issued = admin.cairn("kubeconfig --valid-for 365d").json();
    let expires = listed(lab, "ada")["expires"].clone();
    assert_eq!((&issued["user"], &issued["expires"]), (&json!("cairn:operator:ada"), &expires));
    let known = admin.kubectl("auth whoami -o json").json()["status"]["userInfo"].clone();
    assert!(known["username"] == issued["user"] && !known["groups"].to_string().contains("masters"), "{known}");
    admin.kubectl("create secret generic of-ada --from-literal=word=slate").text();
    reader.cairn("kubeconfig").json();
    assert!(reader.kubectl("get nodes,configmaps --all-namespaces -o name").text().contains("node/worker"));
    for line in ["get secret of-ada", "get secrets", "create configmap of-rita", "get nodes --as=cairn:owner"] {
        reader.kubectl(line).assert_failed(1, "forbidden");
    }

    let file = lab.path("short.kubeconfig");
    lab.cairn("kubeconfig --valid-for 366d").assert_failed(2, "365 days at most");
    let issued = lab.cairn(&format!("kubeconfig --valid-for 1h --output {}", file.display())).json();
    assert_eq!(issued["user"], "cairn:owner");
    lab.kubectl_on(&lab.desk, &file, "delete secret of-ada", "").text();
}

#[test]
fn a_revocation_ends_calls_streams_and_kubeconfigs() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let old = Operator::add(lab, "leaver", "--level admin");
    old.cairn("kubeconfig").json();
    old.kubectl("get nodes").text();
    eventually("the worker knows the operator", || old.ask(worker, DESCRIBE) == Code::Ok);
    let (mut lists, to_worker) = (old.watch(first), lab.dial(worker, &old.credentials()));

    lab.cairn("operator revoke leaver").json();
    old.kubectl("get nodes").assert_failed(1, "not valid in Cairn's registry");
    old.cairn("status").assert_failed(1, "the credential of leaver is revoked");
    lab.run(async { while let Ok(Some(_)) = lists.message().await {} });
    eventually("the worker has hung up", || call(lab, &to_worker, DESCRIBE).is_err_and(|why| api::is_transient(&why)));
    assert_code(call(lab, &lab.dial(worker, &old.credentials()), DESCRIBE), Code::PermissionDenied, "revoked");
    assert_eq!(listed(lab, "leaver")["state"], "revoked");
    lab.cairn("operator revoke leaver").json();
    lab.cairn("operator revoke nobody").assert_failed(2, "no operator nobody");

    let new = Operator::add(lab, "leaver", &format!("--output {}", lab.path("namesake").display()));
    new.cairn("status").json();
    old.cairn("status").assert_failed(1, "revoked");
    old.kubectl("get nodes").assert_failed(1, "not valid in Cairn's registry");
}

#[test]
fn an_operator_has_few_logs_open_at_once() {
    let Cluster { lab, worker, .. } = &*CLUSTERS.shared();
    let reader = Operator::add(lab, "follower", "");
    eventually("the worker knows the operator", || reader.ask(worker, DESCRIBE) == Code::Ok);
    let follow = || {
        let mut client = DiagnosisClient::new(lab.dial(worker, &reader.credentials()));
        lab.run(client.read_logs(api::ReadLogsRequest { follow: true, ..Default::default() }))
    };
    let mut held: Vec<_> = (0..8).map(|_| follow().unwrap()).collect();
    assert_code(follow(), Code::ResourceExhausted, "limit of 8 open reads of logs");
    assert_eq!(reader.ask(worker, DESCRIBE), Code::Ok);
    lab.cairn("logs worker").json();
    held.pop();
    eventually("the place is free again", || follow().is_ok());
    lab.cairn("operator revoke follower").json();
}

#[test]
fn the_audit_log_names_callers_and_withstands_floods() {
    let cluster @ Cluster { lab, first, worker, .. } = &*CLUSTERS.shared();
    let brief = Operator::add(lab, "brief", "--valid-for 10s");
    let mut lists = brief.watch(first);
    let (admin, reader) = (Operator::add(lab, "otto", "--level admin"), Operator::add(lab, "auditor", ""));
    admin.cairn("node sync worker").json();
    reader.cairn("node sync").assert_failed(1, "only the owner or an admin");
    let key = lab.cairn("key get audited").json()["key"].as_str().unwrap().to_owned();
    lab.cairn("policy apply --dry-run").json();
    lab.cairn("apply --dry-run").json();

    let mut keys = KeysClient::new(lab.dial(first, &worker.credentials()));
    let stranger = lab.attest(worker, None).0;
    for _ in 0..250 {
        call(lab, &stranger, REBOOT).unwrap_err();
    }
    for _ in 0..250 {
        lab.run(keys.get_data_key(api::GetDataKeyRequest { id: "flood".into(), length: 32 })).unwrap();
    }
    reader.cairn("kubeconfig").json();

    let log = entries(reader.cairn("audit"));
    let (machine, node) = (lab.listed("nodes", "worker")["machine"].clone(), format!("worker {}", worker.id()));
    let machine = format!("machine {}", machine.as_str().unwrap());
    for (at, caller, action, subject, outcome) in [
        ("first", "owner", "Node/Init", "", "ok"),
        ("worker", "owner", "Node/Activate", "worker", "ok"),
        ("first", machine.as_str(), "Registry/Join", "worker worker", "ok"),
        ("first", "owner", "Operators/AddOperator", "admin otto", "ok"),
        ("first", "owner", "Keys/GetDataKey", "audited", "ok"),
        ("first", "owner", "Registry/ApplyPolicy", "changed nothing", "ok"),
        ("first", "owner", "Specification/ApplySpec", "changed nothing", "ok"),
        ("first", admin.caller.as_str(), "Registry/SyncNodes", "", "ok"),
        ("first", reader.caller.as_str(), "Registry/SyncNodes", "", "refused"),
    ] {
        assert_logged(&log, [at, caller, action, subject, outcome]);
    }
    // One share, or two if a window has ended meanwhile.
    for (caller, action) in [("a stranger", "Node/Reboot"), (node.as_str(), "Keys/GetDataKey")] {
        let count = log.iter().filter(|entry| entry["caller"] == caller && entry["action"] == action).count();
        assert!((1..=200).contains(&count), "{count} entries of {caller}");
    }
    assert!(log.iter().any(|entry| entry["omitted"].is_u64()), "no entry counts the omitted: {log:#?}");
    assert!(log.is_sorted_by_key(|entry| entry["time"].as_str()), "{log:#?}");
    let secrets = [cluster_secrets(cluster), vec![key.into_bytes()]].concat();
    assert_holds_none("the audit log", json!(log).to_string().as_bytes(), &secrets);
    assert_eq!(entries(lab.cairn("audit --since 2999-01-01T00:00:00Z")), [Value::Null; 0]);

    eventually("heartbeats and reads add no entry", || {
        let before = entries(lab.cairn("audit --since 1h"));
        reader.cairn("status").json();
        sleep(TIMING.heartbeat * 2);
        !before.is_empty() && entries(lab.cairn("audit --since 1h")) == before
    });
    // Nothing but its expiry ends this.
    lab.run(async { while let Ok(Some(_)) = lists.message().await {} });
    brief.cairn("status").assert_failed(1, "the credential of brief expired");
    assert_eq!(listed(lab, "brief")["state"], "expired");
}

#[test]
fn an_admin_reboots_a_worker_and_the_log_outlasts_it() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.own();
    lab.applicant("altered", Swtpm::booted(&lab.ek_ca, &Image::new("altered")), first).await_console("PCR");
    let admin = Operator::add(lab, "night-shift", "--level admin");
    eventually("the worker knows the operator", || admin.ask(worker, REBOOT) == Code::InvalidArgument);
    assert_eq!(lab.rebooting(worker, &admin.line("node reboot worker"))["state"], "member");
    let log = entries(admin.cairn("audit first worker"));
    assert_logged(&log, ["worker", "owner", "Node/Activate", "worker", "ok"]);
    assert_logged(&log, ["worker", &admin.caller, "Node/Reboot", "", ""]);
    assert_logged(&log, ["first", "machine", "Registry/Rejoin", "the disk key of worker", "ok"]);
    assert_logged(&log, ["first", "a stranger", "Evidence", "", "refused"]);
}

#[test]
fn without_etcd_operators_only_read() {
    let Cluster { lab, first, worker, .. } = &*CLUSTERS.own();
    struct Stopped<'a>(&'a Node);

    impl Drop for Stopped<'_> {
        fn drop(&mut self) {
            self.0.signal(Some("etcd"), Signal::SIGCONT);
        }
    }

    let (admin, former) = (Operator::add(lab, "on-call", "--level admin"), Operator::add(lab, "former", ""));
    lab.cairn("operator revoke former").json();
    eventually("the worker has heard of it", || former.ask(worker, DESCRIBE) == Code::PermissionDenied);

    first.signal(Some("etcd"), Signal::SIGSTOP);
    let stopped = Stopped(first);
    for node in [first, worker] {
        eventually(&format!("{} takes no change", node.name), || admin.ask(node, REBOOT) == Code::Unavailable);
    }
    // The owner keeps a way in.
    lab.cairn("kubeconfig").json();
    lab.kubectl("get --raw=/api/v1/nodes?resourceVersion=0", "").text();
    // From here on the worker has only its disk to go by.
    worker.restart_agent();
    for node in [first, worker] {
        eventually(&format!("{} answers", node.name), || admin.ask(node, DESCRIBE) == Code::Ok);
        admin.cairn(&format!("logs {} agent", node.name)).text();
        assert_eq!(admin.ask(node, REBOOT), Code::Unavailable, "{}", node.name);
        assert_eq!(former.ask(node, DESCRIBE), Code::PermissionDenied, "{}", node.name);
    }
    drop(stopped);
    for node in [first, worker] {
        eventually(&format!("{} takes changes", node.name), || admin.ask(node, REBOOT) == Code::InvalidArgument);
    }
    eventually("Kubernetes is back", || lab.kubectl("get --raw /readyz", "").succeeded());
}

fn listed(lab: &Lab, name: &str) -> Value {
    let list = lab.cairn("operator list").json();
    list["operators"].as_array().unwrap().iter().find(|row| row["name"] == name).cloned().unwrap_or_default()
}

#[track_caller]
fn entries(audit: Ran) -> Vec<Value> {
    audit.json()["entries"].as_array().unwrap().clone()
}

/// `wanted` are parts of the node, caller, action, subject and outcome.
#[track_caller]
fn assert_logged(log: &[Value], wanted: [&str; 5]) {
    let fits = |entry: &Value| {
        let fields = ["node", "caller", "action", "subject", "outcome"];
        fields.iter().zip(wanted).all(|(field, part)| entry[*field].as_str().unwrap_or_default().contains(part))
    };
    let alike: Vec<_> = log.iter().filter(|entry| entry["action"] == wanted[2]).take(20).collect();
    assert!(log.iter().any(fits), "no entry {wanted:?}; of that action there are {alike:#?}");
}
