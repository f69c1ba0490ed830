//! Kubeconfigs with the real kubectl and API server: where they go, and how they and their connections end.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use base64::prelude::{BASE64_STANDARD, Engine};
use cairn_channel::tls::PROVIDER;
use cairn_model::ports;
use cairn_os::program;
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{CLUSTERS, Cluster};
use crate::cli::git::{git, taken};
use crate::support::cluster::{Lab, Node, Ran, Running};
use crate::support::netns::{PATIENCE, eventually};

/// Kubelets and readers may watch these too.
const WATCH: &str = "GET /api/v1/namespaces/default/services?watch=1";
/// `exec` and `port-forward` begin with the same upgrade, but need a kubelet. The key is RFC 6455's example.
const WEBSOCKET: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\nOrigin: https://example.org\r\n\
    Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n";

#[test]
fn a_credential_takes_only_its_own_connections_with_it() {
    let Cluster { lab, first, .. } = &*CLUSTERS.own();
    let streams = |file: &Path| [Stream::watch(lab, first, file), Stream::websocket(lab, first, file)];
    let operator = |name: &str, time: &str| {
        lab.cairn(&format!("operator add {name} --valid-for {time}")).json();
        let folder = lab.path("operators").join(name);
        lab.cairn(&format!("--workspace {} kubeconfig", folder.display())).json();
        streams(&folder.join("kubeconfig"))
    };
    let (mut owners, mut others) = (streams(&lab.path("kubeconfig")), Vec::from(operator("stays", "1d")));
    others.push(Stream::with_token(lab, first, &token(lab)));
    let (expiring, revoked) = (operator("expires", "20s"), operator("goes", "1d"));

    lab.cairn("operator revoke goes").json();
    revoked.into_iter().chain(expiring).for_each(Stream::assert_ends);
    Stream::assert_alive(lab, &mut owners);
    lab.cairn(&format!("--workspace {} kubeconfig --revoke", lab.path("operators/stays").display()))
        .assert_failed(1, "only the owner");

    // First the kubeconfig of `cairn init`, which names no series, and then one that does.
    for _ in 0..2 {
        let stolen = lab.path("stolen.kubeconfig");
        fs::copy(lab.path("kubeconfig"), &stolen).unwrap();
        let thiefs = streams(&stolen);
        lab.cairn("kubeconfig --revoke").json();
        thiefs.into_iter().for_each(Stream::assert_ends);
        lab.kubectl_on(&lab.desk, &stolen, "get --raw=/api/v1/nodes", "")
            .assert_failed(1, "this kubeconfig is revoked");
    }
    Stream::assert_alive(lab, &mut others);
}

#[test]
fn the_proxy_names_the_client_and_passes_on_no_other_name() {
    let Cluster { lab, first, .. } = &*CLUSTERS.shared();
    let known = lab.kubectl("auth whoami -o json", "").json()["status"]["userInfo"].take();
    assert_eq!((&known["username"], &known["groups"][0]), (&json!("cairn:owner"), &json!("cairn:admins")));
    assert!(known["extra"]["authentication.kubernetes.io/credential-id"].is_array(), "{known}");

    lab.cairn("operator add poser").json();
    lab.cairn(&format!("--workspace {} kubeconfig", lab.path("operators/poser").display())).json();
    let claims = "X-Remote-User: cairn:agent\r\nX-Remote-Group: system:masters\r\nX-Forwarded-For: 192.0.2.77\r\n";
    for file in [Some(lab.path("operators/poser/kubeconfig")), None] {
        Stream::open(lab, first, file.as_deref(), "GET /api/v1/secrets?limit=19", claims, "403 Forbidden");
    }
    let mut event = Value::Null;
    eventually("the audit log has the request", || {
        let log = lab.cairn("logs first kube-audit").json()["logs"]["kube-audit"].take();
        let line = log.as_str().unwrap().lines().find(|line| line.contains("secrets?limit=19"));
        line.map(|line| event = serde_json::from_str(line).unwrap()).is_some()
    });
    assert_eq!(event["user"]["username"], "cairn:operator:poser");
    assert_eq!(event["sourceIPs"], json!(["192.0.2.250", "127.0.0.1"]));
}

#[test]
fn an_encrypted_workspace_serves_kubectl_without_a_plain_key() {
    let Cluster { lab, first, .. } = &*CLUSTERS.shared();
    let (folder, outside) = (copy_of_workspace(lab), TempDir::new().unwrap());
    let (at, file) = (folder.path(), folder.path().join("kubeconfig"));
    let run = |program: &Path, line: &str, passphrase: &str| {
        let mut command = lab.desk.command(program);
        command.env_clear().env("PATH", "/usr/bin:/bin").env("CAIRN_PASSPHRASE", passphrase);
        command.env("KUBECONFIG", &file).env("KUBECACHEDIR", outside.path());
        Running::start(command.args(line.split(' ')), "").finish()
    };
    let program = Path::new(env!("CARGO_BIN_EXE_cairn"));
    let cairn = |line: &str| run(program, &format!("--json --workspace {} {line}", at.display()), "right").json();
    let kubectl = |passphrase: &str| -> Ran {
        run(&crate::support::go_program("kubectl"), "get --raw=/api/v1/nodes/first", passphrase)
    };

    for line in ["secrets encrypt", "kubeconfig", &format!("init {}", first.address)] {
        cairn(line);
        let found = Command::new("grep").args(["-rlE", "client-key|PRIVATE KEY"]).arg(at).output().unwrap();
        assert_eq!(found.status.code(), Some(1), "{line}: {found:?}");
        assert_eq!(kubectl("right").json()["kind"], "Node", "{line}");
    }
    kubectl("wrong").assert_failed(1, "the passphrase is wrong");

    // One that is written elsewhere works without the workspace.
    let exported = outside.path().join("exported");
    assert_eq!(cairn(&format!("kubeconfig --output {}", exported.display()))["plugin"], false);
    lab.kubectl_on(&lab.desk, &exported, "get --raw=/api/v1/nodes", "").text();
}

#[test]
fn a_kubeconfig_is_added_to_a_file_with_other_clusters() {
    let Cluster { lab, .. } = &*CLUSTERS.shared();
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("config");
    let kubectl = |line: &str| lab.kubectl_on(&lab.desk, &file, line, "");
    let write = || lab.cairn(&format!("kubeconfig --output {}", file.display()));
    let view = || kubectl("config view --raw -o json").json();
    // One has this cluster's name, and one a name that YAML would take for a boolean.
    for name in ["lab", "no"] {
        kubectl(&format!("config set-cluster {name} --server=https://192.0.2.99")).text();
        kubectl(&format!("config set-credentials {name} --token=0123")).text();
        kubectl(&format!("config set-context {name} --cluster={name} --user={name} --namespace=1e3")).text();
    }
    let before = view();
    write().json();
    kubectl("config set-context --current --namespace=kube-system").text();
    write().json();
    for list in ["clusters", "users", "contexts"] {
        let (old, new) = (before[list].as_array().unwrap(), view()[list].as_array().unwrap().clone());
        assert!(new.len() == 3 && old.iter().all(|entry| new.contains(entry)), "{list}: {new:#?}");
    }
    assert!(kubectl("get configmaps -o name").text().contains("configmap/coredns"));

    fs::write(&file, "kind: Config\n# Ask before you use these.\n").unwrap();
    write().assert_failed(2, "a kubeconfig without comments");
    fs::write(&file, lab.cairn("kubeconfig --output -").text()).unwrap();
    kubectl("get --raw=/api/v1/nodes").text();
}

#[test]
fn git_takes_no_key_wherever_it_was_written() {
    let Cluster { lab, .. } = &*CLUSTERS.shared();
    let (repository, folder) = (TempDir::new().unwrap(), copy_of_workspace(lab));
    git(repository.path(), &["init"]);
    let (inside, beside) = (folder.path().display(), repository.path().display());
    for line in [
        "operator add tracked".into(),
        format!("kubeconfig --output {inside}/ci/[a]*.yaml"),
        format!("operator add elsewhere --output {beside}/team"),
        format!("vpn --name tracked --output {beside}/wg0.conf"),
        "node remove tracked".into(),
    ] {
        lab.cairn(&format!("--workspace {inside} {line}")).json();
    }
    for file in taken(folder.path()).into_iter().chain(taken(repository.path())) {
        let public = [".gitignore", "cluster.toml", "policy.toml", "workspace.toml", "nodes.toml", "revocations.toml"];
        assert!(public.contains(&file.rsplit('/').next().unwrap()), "git takes {file}");
    }
}

/// Of a service account that may watch.
pub fn token(lab: &Lab) -> String {
    let name = unique("watcher");
    lab.kubectl(&format!("create serviceaccount {name}"), "").text();
    let role = "--clusterrole=system:aggregate-to-view";
    lab.kubectl(&format!("create rolebinding {name} {role} --serviceaccount=default:{name}"), "").text();
    lab.kubectl(&format!("create token {name}"), "").text().trim().into()
}

/// A request from the owner's machine, on a connection of its own.
pub struct Stream(StreamOwned<ClientConnection, TcpStream>);

impl Stream {
    pub fn watch(lab: &Lab, node: &Node, kubeconfig: &Path) -> Self {
        Self::open(lab, node, Some(kubeconfig), WATCH, "", "200 OK")
    }

    pub fn with_token(lab: &Lab, node: &Node, token: &str) -> Self {
        Self::open(lab, node, None, WATCH, &format!("Authorization: Bearer {token}\r\n"), "200 OK")
    }

    fn websocket(lab: &Lab, node: &Node, kubeconfig: &Path) -> Self {
        Self::open(lab, node, Some(kubeconfig), WATCH, WEBSOCKET, "101 Switching Protocols")
    }

    #[track_caller]
    fn open(lab: &Lab, node: &Node, kubeconfig: Option<&Path>, request: &str, headers: &str, status: &str) -> Self {
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_file(node.kubernetes().pki("ca.crt")).unwrap()).unwrap();
        let config = ClientConfig::builder_with_provider(PROVIDER.clone()).with_safe_default_protocol_versions();
        let config = config.unwrap().with_root_certificates(roots);
        let config = match kubeconfig {
            None => config.with_no_client_auth(),
            Some(file) => {
                let file: Value = serde_json::from_slice(&fs::read(file).unwrap()).unwrap();
                let pem = |field| BASE64_STANDARD.decode(file["users"][0]["user"][field].as_str().unwrap()).unwrap();
                let chain = vec![CertificateDer::from_pem_slice(&pem("client-certificate-data")).unwrap()];
                config
                    .with_client_auth_cert(chain, PrivateKeyDer::from_pem_slice(&pem("client-key-data")).unwrap())
                    .unwrap()
            }
        };
        let socket = lab.desk.enter(|| TcpStream::connect((node.address, ports::KUBERNETES_API)).unwrap());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let connection = ClientConnection::new(Arc::new(config), node.address.into()).unwrap();
        let mut stream = Self(StreamOwned::new(connection, socket));
        stream.0.write_all(format!("{request} HTTP/1.1\r\nHost: kubernetes\r\n{headers}\r\n").as_bytes()).unwrap();
        let line = stream.until("\r\n").expect("the connection ended before an answer");
        assert!(line.contains(status), "{request}: {line}");
        stream
    }

    /// Each watch still brings news.
    #[track_caller]
    pub fn assert_alive(lab: &Lab, streams: &mut [Self]) {
        let name = unique("news");
        lab.kubectl(&format!("create service externalname {name} --external-name=example.org"), "").text();
        for (index, stream) in streams.iter_mut().enumerate() {
            assert!(stream.until(&name).is_some(), "stream {index} has ended");
        }
        lab.kubectl(&format!("delete service {name}"), "").text();
    }

    pub fn assert_ends(mut self) {
        assert_eq!(self.until("what no server says"), None);
    }

    /// What came up to `text`, or `None` if the connection ended first.
    fn until(&mut self, text: &str) -> Option<String> {
        let (mut read, mut byte) = (Vec::new(), [0]);
        while !read.ends_with(text.as_bytes()) {
            match self.0.read_exact(&mut byte) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    panic!("the connection is still open, and silent")
                }
                Err(_) => return None,
                Ok(()) => read.extend(byte),
            }
        }
        Some(String::from_utf8_lossy(&read).into_owned())
    }
}

fn copy_of_workspace(lab: &Lab) -> TempDir {
    let folder = TempDir::new().unwrap();
    let names = [".gitignore", "cluster.toml", "policy.toml", "workspace.toml", "nodes.toml", "secrets", "kubeconfig"];
    program::output(Command::new("cp").arg("--recursive").args(names.map(|name| lab.path(name))).arg(folder.path()))
        .unwrap();
    folder
}

fn unique(prefix: &str) -> String {
    static COUNT: AtomicU32 = AtomicU32::new(100);
    format!("{prefix}-{}", COUNT.fetch_add(1, Ordering::Relaxed))
}
