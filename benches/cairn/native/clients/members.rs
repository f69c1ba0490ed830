//! The fleet's workers as members, each with a certificate and a connection of its own.

use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use cairn_channel::{self as channel, ClusterCa, Credentials, Expect};
use cairn_model::{ClusterId, ClusterSecrets, Endpoint, PublicKey, Role, SigningKey, ports};
use cairn_registry::Timing;
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::arrivals::{POLL, WAIT};
use super::session::{Session, Shared, Worker};
use super::{Crowd, DIALS_AT_ONCE};
use crate::native::fleet;

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub owner: SigningKey,
    pub secrets: ClusterSecrets,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Ends all sessions. The first `count` workers then connect, on loopback or `through` another control plane.
    Connect { count: usize, through: Option<Ipv4Addr> },
    /// They open their streams, as members that know the registry up to this revision.
    Watch { after: i64 },
    /// One reports another address. The answer is the 99th percentile of the time until each has the event.
    Move { number: usize },
    /// Waits until all have had this revision.
    Reach { revision: i64 },
    /// Waits until all have lost their connection, and work on another.
    AwaitReturn,
    /// Fails if any has lost its connection.
    CheckUnbroken,
}

pub struct Members {
    owner: PublicKey,
    cluster: ClusterId,
    ca: ClusterCa,
    workers: Vec<Arc<Worker>>,
    sessions: Vec<Arc<Session>>,
    tasks: JoinSet<()>,
    shared: Arc<Shared>,
}

impl Crowd for Members {
    const NAME: &'static str = "members";
    type Setup = Setup;
    type Order = Order;

    async fn gather(Setup { owner, secrets }: Setup) -> Self {
        let cluster = secrets.cluster_id();
        let ca = ClusterCa::certify(&owner, &secrets, 0).unwrap();
        let (workers, sessions, tasks, shared) = Default::default();
        Self { owner: owner.public(), cluster, ca, workers, sessions, tasks, shared }
    }

    async fn obey(&mut self, order: Order) -> Value {
        match order {
            Order::Connect { count, through } => self.connect(count, through).await,
            Order::Watch { after } => {
                self.workers.iter().for_each(|worker| worker.revision.store(after, Relaxed));
                self.shared.watch.send_replace(true);
                self.until_all("watch", Session::is_whole).await;
                self.check_unbroken();
            }
            Order::Move { number } => {
                let worker = &self.workers[number % self.sessions.len()];
                let change = async { worker.relocate() };
                return self.shared.arrivals.time(worker.id.to_string(), self.sessions.len(), change).await.into();
            }
            Order::Reach { revision } => {
                self.until_all("have the last event", |session| session.worker.revision.load(Relaxed) >= revision)
                    .await;
                self.check_unbroken();
            }
            Order::AwaitReturn => {
                self.until_all("are back", |session| session.losses.load(Relaxed) > 0 && session.is_whole()).await;
                return json!({
                    "lost_connections": self.losses(),
                    "failed_dials": self.shared.failed_dials.load(Relaxed),
                    "snapshots": self.shared.snapshots.load(Relaxed),
                });
            }
            Order::CheckUnbroken => self.check_unbroken(),
        }
        Value::Null
    }
}

impl Members {
    async fn connect(&mut self, count: usize, through: Option<Ipv4Addr>) {
        for number in self.workers.len()..count {
            let key = fleet::key(number);
            let (id, life) = (key.public().node_id(), Timing::default().certificate);
            let chain = self.ca.issue_node(&key.public(), Role::Worker, life).unwrap();
            let credentials = Credentials::for_node(self.owner, self.cluster, key, chain).unwrap();
            self.workers.push(Arc::new(Worker::new(number, id, credentials)));
        }
        self.tasks.shutdown().await;
        self.sessions.clear();
        self.shared = Arc::default();

        let elsewhere = through.map(|address| Endpoint::from(SocketAddr::from((address, ports::AGENT))));
        let dial = |worker: Arc<Worker>| {
            let endpoint = elsewhere.clone().unwrap_or_else(|| worker.door());
            async move {
                let channel = channel::dial_member(&endpoint, &worker.credentials, Expect::ControlPlane).await.unwrap();
                (worker, channel)
            }
        };
        let workers = futures::stream::iter(self.workers[..count].iter().cloned());
        let mut dialled = workers.map(dial).buffer_unordered(DIALS_AT_ONCE);
        while let Some((worker, channel)) = dialled.next().await {
            let session = Arc::new(Session::new(worker, self.shared.clone()));
            self.tasks.spawn(session.clone().run(channel));
            self.sessions.push(session);
        }
        self.until_all("send heartbeats", Session::is_reporting).await;
    }

    async fn until_all(&self, what: &str, test: impl Fn(&Session) -> bool) {
        let (began, count) = (Instant::now(), self.sessions.len());
        loop {
            let done = self.sessions.iter().map(Arc::as_ref).filter(|&session| test(session)).count();
            if done == count {
                return;
            }
            assert!(began.elapsed() < WAIT, "only {done} of {count} members {what}; {}", self.last_error());
            tokio::time::sleep(POLL).await;
        }
    }

    fn check_unbroken(&self) {
        assert_eq!(self.losses(), 0, "members lost their connections; {}", self.last_error());
    }

    fn losses(&self) -> u32 {
        self.sessions.iter().map(|session| session.losses.load(Relaxed)).sum()
    }

    fn last_error(&self) -> String {
        format!("the last error was {:?}", self.shared.last_error.lock().unwrap())
    }
}
