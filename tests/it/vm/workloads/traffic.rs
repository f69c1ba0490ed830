//! Host ports, egress, upstream DNS, a webhook and limits, with two pods on the worker in a namespace of their own.

use std::fs;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_image::local::Node;
use cairn_image::oci;
use cairn_image::tools::Tools;
use cairn_model::Role;
use serde_json::{Value, json};

use crate::vm::lab::{Finished, Lab, Running, eventually, run};

const NAMESPACE: &str = "traffic";
const IMAGE: &str = "cairn.invalid/traffic:1";
const OPENSSL: &str = "/usr/bin/openssl";
const APPLETS: [&str; 10] = ["sh", "cat", "dd", "echo", "httpd", "mkfifo", "nslookup", "printf", "sleep", "wget"];
const PAGE: &str = "a page for the traffic stage";
const DECLARED: u16 = 8080;
const UNDECLARED: u16 = 8081;
const OUTSIDE_PORT: u16 = 8099;
const MEMORY_LIMIT: u64 = 64 << 20;

pub struct Stage {
    certificate: String,
    key: String,
}

impl Stage {
    pub fn prepare(lab: &Lab) -> Self {
        let path = lab.workspace.join("cluster.toml");
        let mut file: toml::Table = fs::read_to_string(&path).unwrap().parse().unwrap();
        let traffic = file.entry("traffic").or_insert(toml::Table::new().into()).as_table_mut().unwrap();
        let ports = traffic.entry("host_ports").or_insert(toml::Value::Array(Vec::new()));
        ports.as_array_mut().unwrap().push(i64::from(DECLARED).into());
        fs::write(&path, file.to_string()).unwrap();

        let made = rcgen::generate_simple_self_signed([format!("server.{NAMESPACE}.svc")]).unwrap();
        Self { certificate: made.cert.pem(), key: made.signing_key.serialize_pem() }
    }

    pub fn check(&self, lab: &Lab) {
        let worker = lab.cluster().plan.nodes.iter().copied().find(|node| node.role == Role::Worker).unwrap();
        self.deploy(lab, &worker);
        assert_eq!(eventually(|| exec(lab, "cat /sys/fs/cgroup/cpu.max").result()).trim(), "90000 100000");
        only_the_declared_host_port_answers(lab, &worker);
        a_pod_reaches_the_outside_as_its_node(lab, &worker);
        upstream_dns_answers(lab, &worker);
        self.the_api_server_calls_a_webhook(lab);
        a_pod_over_its_memory_limit_is_killed_and_the_node_stays_ready(lab, &worker);
        eventually(|| kubectl(lab, &["delete", "pods", "--all", "--wait=false"]).result());
    }

    fn deploy(&self, lab: &Lab, worker: &Node) {
        let archive = lab.scratch.path().join("traffic.tar");
        fs::write(&archive, oci::archive(&[self.image()]).unwrap()).unwrap();
        run(lab.cairn(&["local", "load"]).arg(archive)).text();

        // Pod Security `baseline` allows no host ports.
        let labels = json!({ "pod-security.kubernetes.io/enforce": "privileged" });
        let namespace =
            json!({ "apiVersion": "v1", "kind": "Namespace", "metadata": { "name": NAMESPACE, "labels": labels } });
        let service = json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": { "name": "server" },
            "spec": { "selector": { "app": "server" }, "ports": [{ "port": 443, "targetPort": 8443 }] },
        });
        let script =
            format!("httpd -p {DECLARED} -h /www; httpd -p {UNDECLARED} -h /www; cd /hook; exec sh webhook.sh");
        let mut server = pod("server", worker, &script, json!({ "cpu": "900m" }));
        server["spec"]["containers"][0]["ports"] =
            json!([DECLARED, UNDECLARED].map(|port| json!({ "containerPort": port, "hostPort": port })));
        // The node has room for this buffer, so only the limit can stop it.
        let script = "cat /sys/fs/cgroup/memory.max; sleep 5; exec dd if=/dev/zero of=/dev/null bs=128M count=1";
        let greedy = pod("greedy", worker, script, json!({ "memory": MEMORY_LIMIT.to_string() }));
        let all = json!({ "apiVersion": "v1", "kind": "List", "items": [namespace, service, server, greedy] });
        // Pods are refused until the namespace has its service account.
        eventually(|| apply(lab, &all).result());
        eventually(|| {
            let ready = kubectl(lab, &["wait", "--for=condition=Ready", "--timeout=30s", "pod/server"]).result();
            ready.map_err(|cause| cause + &said(lab, &["describe", "pods"]) + &said(lab, &["logs", "server"]))
        });
    }

    /// BusyBox, and this machine's `openssl` with its libraries.
    fn image(&self) -> oci::Image {
        let image = oci::Image::new(IMAGE, &["/bin/sh"])
            .env("PATH=/bin:/usr/bin")
            .env("OPENSSL_CONF=/dev/null")
            .file("bin/busybox", fs::read(busybox()).unwrap(), 0o755)
            .file("www/index.html", PAGE, 0o644)
            .file("hook/webhook.sh", include_str!("webhook.sh"), 0o644)
            .file("hook/tls.crt", self.certificate.as_str(), 0o644)
            .file("hook/tls.key", self.key.as_str(), 0o600);
        let image = APPLETS.iter().fold(image, |image, applet| image.symlink(&format!("bin/{applet}"), "busybox"));
        let linked = run(Command::new("ldd").arg(OPENSSL)).text();
        let files = linked.split_whitespace().filter(|word| word.starts_with('/')).chain([OPENSSL]);
        files.fold(image, |image, path| image.file(path, fs::read(path).unwrap(), 0o755))
    }

    fn the_api_server_calls_a_webhook(&self, lab: &Lab) {
        const KIND: &str = "ValidatingWebhookConfiguration";
        let labels = json!({ "traffic-stage": "judged" });
        let webhook = json!({
            "name": "refuse.cairn.invalid",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
            "objectSelector": { "matchLabels": labels },
            "rules": [{ "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["configmaps"] }],
            "clientConfig": {
                "service": { "namespace": NAMESPACE, "name": "server" },
                "caBundle": BASE64_STANDARD.encode(&self.certificate),
            },
        });
        let configuration = json!({
            "apiVersion": "admissionregistration.k8s.io/v1",
            "kind": KIND,
            "metadata": { "name": NAMESPACE },
            "webhooks": [webhook],
        });
        eventually(|| apply(lab, &configuration).result());
        let mut tries = 0;
        eventually(|| {
            // One that comes before the API server knows of the webhook is stored.
            tries += 1;
            let metadata = json!({ "name": format!("try-{tries}"), "labels": labels });
            let outcome =
                apply(lab, &json!({ "apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata })).result();
            match outcome {
                Err(cause) if cause.contains("denied the request: refused in a pod") => Ok(()),
                other => Err(format!("{other:?}; the webhook said: {}", said(lab, &["logs", "server"]))),
            }
        });
        eventually(|| kubectl(lab, &["delete", "--ignore-not-found", "--wait=false", KIND, NAMESPACE]).result());
    }
}

fn only_the_declared_host_port_answers(lab: &Lab, worker: &Node) {
    let address = worker.address().to_string();
    let connect = |port: u16| run(lab.on_underlay(busybox()).args(["nc", "-w", "4", &address, &port.to_string()]));
    eventually(|| connect(DECLARED).result());
    let fetch = ["wget", "-Y", "off", "-q", "-O", "-", &format!("http://{address}:{DECLARED}/")];
    assert_eq!(eventually(|| run(lab.on_underlay(busybox()).args(fetch)).result()), PAGE);

    // It is mapped, as its answer at the mesh address shows.
    let mesh = eventually(|| kubectl(lab, &["get", "pod", "server", "--output=jsonpath={.status.hostIP}"]).result());
    assert_eq!(eventually(|| exec(lab, &format!("wget -q -O - http://{mesh}:{UNDECLARED}/")).result()), PAGE);
    assert!(connect(UNDECLARED).result().is_err(), "the underlay reaches a host port that is not declared");
}

fn a_pod_reaches_the_outside_as_its_node(lab: &Lab, worker: &Node) {
    let [a, b, c, _] = worker.address().octets();
    let address = format!("{}:{OUTSIDE_PORT}", Ipv4Addr::new(a, b, c, 1));
    let folder = tempfile::tempdir_in(lab.scratch.path()).unwrap();
    fs::write(folder.path().join("index.html"), PAGE).unwrap();
    let options = ["httpd", "-f", "-vv", "-p", &address, "-h"];
    let mut server = Running::start(lab.on_underlay(busybox()).args(options).arg(folder.path()));
    assert_eq!(eventually(|| exec(lab, &format!("wget -q -O - http://{address}/")).result()), PAGE);
    // Each line of its log starts with the caller.
    server.until_it_says(&format!("{}:", worker.address()));
}

/// The network's name server knows the names of its DHCP leases. Kubernetes does not know this address.
fn upstream_dns_answers(lab: &Lab, worker: &Node) {
    eventually(|| {
        let answer = exec(lab, &format!("nslookup -type=a {}.", worker.name())).result()?;
        let is_right = answer.contains("10.96.0.10") && answer.contains(&format!("Address: {}", worker.address()));
        is_right.then_some(()).ok_or(answer)
    });
}

fn a_pod_over_its_memory_limit_is_killed_and_the_node_stays_ready(lab: &Lab, worker: &Node) {
    let get = |kind: &str, name: &str| {
        let text = eventually(|| kubectl(lab, &["get", kind, name, "--output=json"]).result());
        serde_json::from_str::<Value>(&text).unwrap()["status"].clone()
    };
    let ended = eventually(|| {
        let status = get("pod", "greedy");
        status.pointer("/containerStatuses/0/state/terminated").cloned().ok_or(status.to_string())
    });
    // SIGKILL. containerd may miss the kernel's event, and then does not give `OOMKilled` as the reason.
    assert_eq!(ended["exitCode"], 137, "{ended}");
    assert_eq!(eventually(|| kubectl(lab, &["logs", "greedy"]).result()).trim(), MEMORY_LIMIT.to_string());

    let node = get("node", &worker.name());
    let is_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
    assert!(node["conditions"].as_array().unwrap().iter().any(is_ready), "{node}");
    let kib = |of: &str| {
        let amount = node[of]["memory"].as_str().unwrap();
        let number: u64 = amount.trim_end_matches(char::is_alphabetic).parse().unwrap();
        if amount.ends_with("Mi") { number << 10 } else { number }
    };
    assert!(kib("capacity") - kib("allocatable") >= 256 << 10, "the node has no reserve: {node}");
}

fn pod(name: &str, node: &Node, script: &str, limits: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": { "name": name, "labels": { "app": name } },
        "spec": {
            "nodeName": node.name(),
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "terminationGracePeriodSeconds": 1,
            "containers": [{
                "name": name,
                "image": IMAGE,
                "imagePullPolicy": "Never",
                "command": ["/bin/sh", "-c", script],
                "resources": { "requests": { "cpu": "100m" }, "limits": limits },
            }],
        },
    })
}

fn busybox() -> PathBuf {
    Tools::ensure(&|_| ()).unwrap().path("usr/bin/busybox")
}

fn kubectl(lab: &Lab, arguments: &[&str]) -> Finished {
    run(lab.kubectl(&["--namespace", NAMESPACE]).args(arguments))
}

/// For a failure's message.
fn said(lab: &Lab, arguments: &[&str]) -> String {
    kubectl(lab, arguments).result().unwrap_or_else(|cause| cause)
}

fn exec(lab: &Lab, script: &str) -> Finished {
    kubectl(lab, &["exec", "server", "--", "/bin/sh", "-c", script])
}

fn apply(lab: &Lab, manifest: &Value) -> Finished {
    let file = lab.scratch.path().join("traffic.json");
    fs::write(&file, manifest.to_string()).unwrap();
    kubectl(lab, &["apply", "--server-side", "--validate=false", "--filename", file.to_str().unwrap()])
}
