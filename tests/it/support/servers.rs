//! Real etcd and a real kube-apiserver, inside a [`Host`]. They need no kubelet, and die with their handle.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;

use cairn_kube::Paths;
use cairn_kube::pki::{Pki, Subject};
use cairn_model::{Ranges, ports};
use cairn_registry::etcd_members::peer_url;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::netns::{Host, Process};

/// Lines of a server's log that a failed test prints.
const LOG_TAIL: usize = 15;

pub struct Server {
    process: Process,
    pub log: PathBuf,
}

/// Starts etcd on `address` and on loopback, alone unless `flags` has `--initial-cluster`. A later flag wins.
///
/// Its keys, data and log are under `root`, so a second call with the same folder is a restart.
pub fn etcd(host: &Host, root: &Path, pki: &Pki, name: &str, address: Ipv4Addr, flags: &[String]) -> Server {
    let paths = Paths::under(root);
    let addresses = [address.into(), Ipv4Addr::LOCALHOST.into()];
    let subject = Subject { name, client: true, addresses: &addresses, ..Subject::default() };
    pki.write(&paths).unwrap();
    pki.etcd.issue(&subject).unwrap().write(&paths, "etcd/server").unwrap();

    let mut command = host.command(crate::support::go_program("etcd"));
    let client_url = |address: Ipv4Addr| format!("https://{address}:{}", ports::ETCD_CLIENT);
    let mut listen = vec![client_url(Ipv4Addr::LOCALHOST), client_url(address)];
    listen.dedup();
    command.args([
        format!("--name={name}"),
        format!("--data-dir={}", root.join("var/lib/etcd").display()),
        format!("--listen-client-urls={}", listen.join(",")),
        format!("--advertise-client-urls={}", client_url(address)),
        format!("--listen-peer-urls={}", peer_url(address)),
        format!("--initial-advertise-peer-urls={}", peer_url(address)),
        format!("--initial-cluster={name}={}", peer_url(address)),
        // Tests kill processes, never the machine.
        "--unsafe-no-fsync".into(),
    ]);
    for side in ["", "peer-"] {
        command.arg(format!("--{side}client-cert-auth"));
        for (flag, file) in [("cert", "etcd/server.crt"), ("key", "etcd/server.key"), ("trusted-ca", "etcd/ca.crt")] {
            command.arg(format!("--{side}{flag}-file={}", paths.pki(file).display()));
        }
    }
    Server::start(command.args(flags), root.join("etcd.log"))
}

/// Starts an API server for `address` and loopback, on the etcd of the same host. A later flag wins.
///
/// It allows every request unless `flags` says how to authorize. `kube::client::check_ready` tells when it serves.
pub fn api_server(host: &Host, root: &Path, pki: &Pki, address: Ipv4Addr, flags: &[String]) -> Server {
    let paths = Paths::under(root);
    let addresses: [IpAddr; 2] = [address.into(), Ipv4Addr::LOCALHOST.into()];
    let serving = Subject { name: "kube-apiserver", addresses: &addresses, ..Subject::default() };
    pki.write(&paths).unwrap();
    pki.kubernetes.issue(&serving).unwrap().write(&paths, "apiserver").unwrap();
    let to_etcd = pki.etcd.issue(&Subject::client("kube-apiserver-etcd-client", "cairn")).unwrap();
    to_etcd.write(&paths, "apiserver-etcd-client").unwrap();

    let mut command = host.command(crate::support::go_program("kube-apiserver"));
    command.args([
        format!("--advertise-address={address}"),
        format!("--secure-port={}", ports::KUBERNETES_API),
        format!("--etcd-servers=https://{}:{}", Ipv4Addr::LOCALHOST, ports::ETCD_CLIENT),
        format!("--service-cluster-ip-range={}", Ranges::default().services),
        "--service-account-issuer=https://kubernetes.default.svc.cluster.local".into(),
        "--allow-privileged".into(),
    ]);
    for (flag, file) in [
        ("client-ca-file", "ca.crt"),
        ("tls-cert-file", "apiserver.crt"),
        ("tls-private-key-file", "apiserver.key"),
        ("etcd-cafile", "etcd/ca.crt"),
        ("etcd-certfile", "apiserver-etcd-client.crt"),
        ("etcd-keyfile", "apiserver-etcd-client.key"),
        ("service-account-key-file", "sa.pub"),
        ("service-account-signing-key-file", "sa.key"),
    ] {
        command.arg(format!("--{flag}={}", paths.pki(file).display()));
    }
    Server::start(command.args(flags), root.join("kube-apiserver.log"))
}

impl Server {
    fn start(command: &mut Command, log: PathBuf) -> Self {
        let file = File::options().create(true).append(true).open(&log).unwrap();
        Self { process: Process::start(command.stdout(file.try_clone().unwrap()).stderr(file)), log }
    }

    pub fn has_ended(&mut self) -> bool {
        self.process.0.try_wait().unwrap().is_some()
    }

    pub fn pause(&self) {
        self.signal(Signal::SIGSTOP);
    }

    pub fn resume(&self) {
        self.signal(Signal::SIGCONT);
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.process.0.id().try_into().unwrap()), signal).unwrap();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if thread::panicking() {
            let text = fs::read_to_string(&self.log).unwrap_or_default();
            let lines: Vec<_> = text.lines().collect();
            eprintln!("{} ends:\n{}", self.log.display(), lines[lines.len().saturating_sub(LOG_TAIL)..].join("\n"));
        }
    }
}
