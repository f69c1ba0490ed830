//! etcd members on their mesh addresses, Stores that use them, and nodes to admit.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use cairn_kube::pki::{Pki, Subject};
use cairn_model::{Assurance, Digest, MachineId, Node, NodeId, NodeStatus, Ranges, Record, Role, WireguardKey};
use cairn_registry::admission::{Application, Decision};
use cairn_registry::etcd::Etcd;
use cairn_registry::etcd_members::peer_url;
use cairn_registry::{Store, Timing, View, Writes};
use tempfile::TempDir;
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use crate::support::netns::{Host, Network, PATIENCE};
use crate::support::servers::{self, Server};

pub const NOW: i64 = 1_000_000;
pub const DEADLINE: i64 = NOW + 100;
pub const LEASE: Duration = Duration::from_secs(4);
const ETCD_LIMIT: Duration = Duration::from_secs(4);
const POLL: Duration = Duration::from_millis(50);
/// For a whole test, so that a wait that never ends is a failure.
const TEST_LIMIT: Duration = Duration::from_secs(180);

pub struct Lab {
    running: Mutex<BTreeMap<u32, Server>>,
    members: Vec<Host>,
    /// Where the test and its Stores run.
    desk: Host,
    pub network: Network,
    pki: Pki,
    folder: TempDir,
}

impl Lab {
    /// Hosts for `size` members, none of them started.
    pub fn idle(size: u32) -> Self {
        let network = Network::new();
        Self {
            running: Mutex::default(),
            members: (0..size).map(|member| network.host(&format!("{}/16", address(member)))).collect(),
            desk: network.host("10.64.255.1/16"),
            network,
            pki: Pki::generate().unwrap(),
            folder: tempfile::tempdir().unwrap(),
        }
    }

    pub fn new(size: u32) -> Self {
        let lab = Self::idle(size);
        (0..size).for_each(|member| lab.start(member, size, "new"));
        lab
    }

    pub fn run(&self, test: impl Future<Output = ()> + Send) {
        self.desk.block_on(async { timeout(TEST_LIMIT, test).await.expect("the test hangs") });
    }

    /// Starts one of the first `size` members. With data from an earlier start, etcd ignores `size` and `state`.
    pub fn start(&self, member: u32, size: u32, state: &str) {
        let peers: Vec<_> = (0..size).map(|peer| format!("etcd-{peer}={}", peer_url(address(peer)))).collect();
        let flags = [format!("--initial-cluster={}", peers.join(",")), format!("--initial-cluster-state={state}")];
        let (name, host) = (format!("etcd-{member}"), &self.members[member as usize]);
        let server = servers::etcd(host, &self.folder.path().join(&name), &self.pki, &name, address(member), &flags);
        self.running.lock().unwrap().insert(member, server);
    }

    pub fn kill(&self, member: u32) {
        self.running.lock().unwrap().remove(&member).unwrap();
    }

    /// A running Store that is in step with `member`.
    pub async fn store(&self, member: u32) -> Arc<Store> {
        self.store_on(&self.desk, member, |_| {}).await
    }

    pub async fn store_on(
        &self,
        host: &Host,
        member: u32,
        on_departure: impl Fn(NodeId) + Send + Sync + 'static,
    ) -> Arc<Store> {
        let store = self.start_store(host, member, on_departure).await;
        retried(|| store.catch_up()).await.unwrap();
        store
    }

    pub async fn start_store(
        &self,
        host: &Host,
        member: u32,
        on_departure: impl Fn(NodeId) + Send + Sync + 'static,
    ) -> Arc<Store> {
        let timing = Timing { lease: LEASE, round: Duration::from_millis(200), etcd: ETCD_LIMIT, ..Timing::default() };
        let store = Arc::new(host.spawn(Store::new(self.etcd(), address(member), timing)).await.unwrap().unwrap());
        let running = store.clone();
        host.spawn(async move { running.run(on_departure).await });
        store
    }

    /// For what no Store would do.
    pub async fn client(&self, member: u32) -> etcd_client::Client {
        self.etcd().client(address(member)).await.unwrap()
    }

    fn etcd(&self) -> Etcd {
        let own = self.pki.etcd.issue(&Subject::client("test", "cairn")).unwrap();
        Etcd::new(self.pki.etcd.certificate(), &own.certificate, &own.key, ETCD_LIMIT)
    }
}

/// The address of the record in this slot, and of the etcd member with this number.
pub fn address(slot: u32) -> Ipv4Addr {
    Ranges::default().addresses(slot).unwrap().mesh
}

pub fn id(number: u32) -> NodeId {
    NodeId(u128::from(number).to_be_bytes())
}

/// A worker that needs no approval, with a name and a machine of its own.
pub fn worker(number: u32) -> Application {
    let unique = Digest::of(number.to_be_bytes());
    Application {
        id: id(number),
        name: format!("node-{number}").parse().unwrap(),
        wireguard: WireguardKey(unique.0),
        node: Node {
            role: Role::Worker,
            machine: MachineId(unique.0),
            assurance: Assurance::Tpm,
            image: "test".into(),
            components: Digest::ZERO,
            status: NodeStatus { address: [192, 0, 2, 1].into(), api_ready: false },
            boot: None,
            standing: Default::default(),
            provider_id: None,
        },
        cleared: true,
        objection: None,
        now: NOW,
        deadline: DEADLINE,
    }
}

pub fn control_plane(number: u32) -> Application {
    let mut application = worker(number);
    application.node.role = Role::ControlPlane;
    application
}

/// A worker's record in the slot of its number.
pub fn record(number: u32) -> Record {
    worker(number).record(Ranges::default().addresses(number).unwrap())
}

pub async fn apply(store: &Store, application: &Application, ranges: &Ranges) -> Decision {
    retried(|| store.transact(None, |view, writes| Ok(application.decide(ranges, view, writes)))).await.unwrap()
}

pub async fn admit(store: &Store, application: &Application) -> Record {
    match apply(store, application, &Ranges::default()).await {
        Decision::Admitted(record) => Record::clone(&record),
        other => panic!("{} was not admitted: {other:?}", application.name),
    }
}

pub async fn write(store: &Store, change: impl Fn(&View, &mut Writes)) {
    let decide = |view: &View, writes: &mut Writes| {
        change(view, writes);
        Ok(())
    };
    retried(|| store.transact(None, decide)).await.unwrap();
}

pub async fn put(store: &Store, record: Record) {
    write(store, |_, writes| writes.put(&record)).await;
}

/// Every record, with all acknowledged writes.
pub async fn records(store: &Store) -> BTreeMap<NodeId, Record> {
    retried(|| store.catch_up()).await.unwrap();
    store.view().records.iter().map(|(id, record)| (*id, Record::clone(record))).collect()
}

/// Repeats a call while it is UNAVAILABLE, as a node does.
pub async fn retried<T, F: Future<Output = Result<T, Status>>>(call: impl Fn() -> F) -> Result<T, Status> {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    loop {
        match call().await {
            Err(status) if status.code() == Code::Unavailable && tokio::time::Instant::now() < deadline => {}
            other => return other,
        }
        sleep(POLL).await;
    }
}

pub async fn until<F: Future<Output = bool>>(what: &str, condition: impl Fn() -> F) {
    let polling = async {
        while !condition().await {
            sleep(POLL).await;
        }
    };
    assert!(timeout(PATIENCE, polling).await.is_ok(), "gave up waiting until {what}");
}

#[track_caller]
pub fn assert_status(status: &Status, code: Code, words: &str) {
    assert!(status.code() == code && status.message().contains(words), "{status:?} is not {code:?} with {words:?}");
}
