//! A control plane as the namespace tests have it, but with an image's timing, and a way past it to its etcd.

use std::net::Ipv4Addr;
use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use cairn_api as api;
use cairn_kube::pki::{Pki, Subject};
use cairn_model::{Record, Role};
use cairn_registry::Writes;
use cairn_registry::etcd::Etcd;
use etcd_client::{Client, GetOptions, Txn, TxnOp};
use tokio::time::timeout;

use super::clients::Clients;
use super::clients::members::{self, Members, Order};
use super::{LIMIT, fleet};
use crate::support::cluster::{Lab, Node};
use crate::support::netns::within;

const NODES: &str = "/cairn/v1/nodes/";
/// Every write of the registry touches it.
const HEAD: &str = "/cairn/v1/head";
/// Between looks that read every record.
pub const POLL: Duration = Duration::from_millis(500);

pub struct Plane {
    pub etcd: Client,
    pub pki: Pki,
    pub node: Node,
    pub lab: Lab,
}

impl Plane {
    pub fn found() -> Self {
        eprintln!("founding a cluster");
        let lab = Lab::new();
        let node = pristine(&lab, "first");
        lab.cairn(&format!("init {}", node.address)).json();
        node.host.run(&format!("ip route add local {} dev lo", fleet::DOORS));

        let pki = Pki::try_from(node.ticket().pki.unwrap()).unwrap();
        let own = pki.etcd.issue(&Subject::client("bench", "cairn")).unwrap();
        let etcd = Etcd::new(pki.etcd.certificate(), &own.certificate, &own.key, LIMIT);
        Self { etcd: node.host.block_on(etcd.client(Ipv4Addr::LOCALHOST)).unwrap(), pki, node, lab }
    }

    pub fn add_control_plane(&self) -> Node {
        eprintln!("adding a control plane");
        let node = pristine(&self.lab, "second");
        self.lab.cairn(&format!("node add {} --role control-plane", node.address)).json();
        node
    }

    /// Runs a future in the control plane's namespace.
    #[track_caller]
    pub fn run<T: Send>(&self, work: impl Future<Output = T> + Send) -> T {
        self.node.host.block_on(async { timeout(LIMIT, work).await }).expect("a step did not end")
    }

    /// Puts these workers of the fleet in the registry, which is far quicker than admitting them.
    pub fn enrol(&self, numbers: Range<usize>) {
        let records: Vec<_> = numbers.map(|number| fleet::record(number, false)).collect();
        for batch in records.chunks(Writes::BATCH) {
            self.run(write(&self.etcd, batch));
        }
    }

    /// A process for the fleet's workers. None is connected yet.
    pub fn members(&self) -> Clients<Members> {
        let owner = self.lab.owner();
        Clients::start(&self.node.host, &members::Setup { owner: owner.key, secrets: owner.secrets })
    }

    /// Connects the first `count` workers anew, here or `through` another control plane, and lets them come to rest.
    pub fn connect(&self, members: &mut Clients<Members>, count: usize, through: Option<Ipv4Addr>) {
        eprintln!("connecting {count} members");
        members.ask(&Order::Connect { count, through });
        // Watching begins afterwards, or each member would be told of every other's health.
        within(LIMIT, "the leader has heard every member", || {
            sleep(POLL);
            self.workers().iter().filter(|record| record.healthy).count() >= count
        });
        members.ask(&Order::Watch { after: self.revision() });
    }

    pub fn workers(&self) -> Vec<Record> {
        let mut client = self.etcd.kv_client().max_decoding_message_size(api::MAX_REPLY_BYTES);
        let found = self.run(client.get(NODES, Some(GetOptions::new().with_prefix()))).unwrap();
        let records = found.kvs().iter().map(|pair| serde_json::from_slice::<Record>(pair.value()).unwrap());
        records.filter(|record| record.role() == Some(Role::Worker)).collect()
    }

    /// Of all of etcd, Kubernetes included.
    pub fn revision(&self) -> i64 {
        self.run(self.etcd.kv_client().get(HEAD, None)).unwrap().header().unwrap().revision()
    }

    /// The revision of the registry's last write.
    pub fn head(&self) -> i64 {
        self.run(self.etcd.kv_client().get(HEAD, None)).unwrap().kvs()[0].mod_revision()
    }
}

/// One transaction, as another control plane would make it.
pub async fn write(etcd: &Client, records: &[Record]) {
    let mut puts = vec![TxnOp::put(HEAD, "", None)];
    for record in records {
        puts.push(TxnOp::put(format!("{NODES}{}", record.id), serde_json::to_vec(record).unwrap(), None));
    }
    etcd.kv_client().txn(Txn::new().and_then(puts)).await.unwrap();
}

fn pristine(lab: &Lab, name: &str) -> Node {
    let mut node = lab.machine(name, lab.tpm(), "");
    node.usual_timing = true;
    node.restart_agent();
    node.await_console("pristine");
    node
}
