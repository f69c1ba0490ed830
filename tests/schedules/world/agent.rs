//! What `cairnd` does with `cairn_trust`, without Kubernetes, the mesh or gRPC.

use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::Result;
use cairn_api::NodeState;
use cairn_channel::Via;
use cairn_model::{NodeStatus, Phase, Record};
use cairn_registry::membership::{self, Report};
use cairn_registry::{Store, Timing, holds};
use cairn_trust::{Authority, Boot, Booted, CallError, Found, Member, Node};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::World;
use super::machine::{self, Machine};
use super::process::Process;

const HEARTBEAT: Duration = Duration::from_secs(15);
const RETRY: Duration = Duration::from_secs(3);
/// Ample for an agent to act on what etcd has sent it.
const MOMENT: Duration = Duration::from_millis(10);
/// Certificates go by the real clock, which stands nearly still. So each boot of a control plane issues them for so
/// much longer, as if that time had passed.
const BETWEEN_BOOTS: Duration = Duration::from_secs(150 * 24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Booted,
    Unprovisioned,
    Locked,
    Enrolled,
    Mounted,
    Member,
}

pub struct Agent {
    pub process: Arc<Process>,
    pub boot: OnceLock<Arc<Boot>>,
    /// When a control plane last took its report.
    pub reported: Mutex<Option<Instant>>,
    world: Arc<World>,
    number: u8,
    stage: Mutex<Stage>,
    node: Mutex<Option<Node>>,
}

impl Agent {
    pub fn new(world: &Arc<World>, machine: &Machine) -> Arc<Self> {
        Arc::new(Self {
            process: Process::new(machine.fuse.clone()),
            boot: OnceLock::new(),
            reported: Mutex::default(),
            world: world.clone(),
            number: machine.number,
            stage: Mutex::new(Stage::Booted),
            node: Mutex::default(),
        })
    }

    pub fn stage(&self) -> Stage {
        *self.stage.lock().unwrap()
    }

    pub fn node(&self) -> Option<Node> {
        self.node.lock().unwrap().clone()
    }

    pub fn member(&self) -> Option<Arc<Member>> {
        self.node()?.member().ok().filter(|_| self.stage() == Stage::Member)
    }

    pub fn authority(&self) -> Option<Arc<Authority>> {
        self.node()?.authority().ok()
    }

    /// No disk fails here, so an error is a fault of the agent's.
    pub fn spawn(&self, work: impl Future<Output = Result<()>> + Send + 'static) {
        let (world, number) = (self.world.clone(), self.number);
        self.process.spawn(async move {
            if let Err(error) = work.await {
                world.ledger().broken(11, format!("the agent of machine {number} failed: {error:#}"));
            }
        });
    }

    pub async fn live(self: Arc<Self>) -> Result<()> {
        let boot = self.world.machine(self.number).boot(&self.world)?;
        self.boot.get_or_init(|| boot.clone());
        tokio::spawn(self.world.clone().reboot_when_asked(self.number, self.process.clone(), boot.shutdown.clone()));
        let (node, enrolled) = loop {
            self.enter(Stage::Booted);
            let booted = Booted::new(boot.clone()).await?;
            let node = booted.node();
            *self.node.lock().unwrap() = Some(node.clone());
            match booted.look_at_disk().await? {
                Found::Unprovisioned(unprovisioned) => {
                    self.enter(Stage::Unprovisioned);
                    break (node, unprovisioned.enrol().await?);
                }
                Found::Locked(locked) => {
                    self.enter(Stage::Locked);
                    locked.unlock().await;
                }
                Found::Enrolled(enrolled) => break (node, enrolled),
            }
        };
        self.enter(Stage::Enrolled);
        let mounted = enrolled.mount().await;
        self.enter(Stage::Mounted);
        let member = mounted.into_member().await?;
        self.enter(Stage::Member);
        self.world.ledger().note_member(self.number, member.measured.identity().node, member.is_returning);

        if member.bundle.issuer.is_some() {
            self.clone().serve_registry(&node, &member).await?;
        }
        loop {
            if let Some(control_planes) = self.report(&node, &member).await {
                *self.reported.lock().unwrap() = Some(Instant::now());
                if boot.status.state() != NodeState::Member {
                    boot.status.set_state(NodeState::Member);
                }
                if member.bundle.issuer.is_none() {
                    keep_control_planes(&member, control_planes).await?;
                }
            }
            sleep(HEARTBEAT).await;
        }
    }

    /// Gives the node's evidence again, and takes the certificates that are due.
    pub async fn attest(self: Arc<Self>) -> Result<()> {
        let Some(member) = self.member() else { return Ok(()) };
        let authority = self.authority();
        if let Ok(Some(renewal)) = member.attest(authority.as_deref()).await {
            renewal.adopt()?;
            member.write_header(member.peers.other_control_planes()).await?;
            self.world.ledger().count("certificates renewed");
        }
        Ok(())
    }

    fn enter(&self, stage: Stage) {
        *self.stage.lock().unwrap() = stage;
    }

    async fn serve_registry(self: Arc<Self>, node: &Node, member: &Arc<Member>) -> Result<()> {
        let boots = self.world.machine(self.number).state().boots;
        let mut timing = Timing::default();
        timing.certificate += BETWEEN_BOOTS * (boots - 1);
        let (client, sent) = self.world.etcd.start(self.number, member.peers.id).await;
        let store = Store::with_client(member.bundle.issuer.as_ref().unwrap().etcd(timing)?, client, timing);
        let authority = Arc::new(Authority::new(member.clone(), store)?);
        let store = authority.store.clone();
        self.process.spawn(async move { match store.run(|_| {}).await {} });

        while authority.enter().await.is_err() {
            if authority.store.is_below_floor() {
                self.world.ledger().count("tries to start on old data of etcd, refused");
            }
            sleep(RETRY).await;
        }
        node.serve_registry(authority.clone());
        self.spawn(follow_registry(member.clone(), authority.clone()));
        self.process.spawn(clear_away(authority.store.clone()));
        self.process.spawn(self.clone().note_what_it_hears(sent));
        Ok(())
    }

    /// From what etcd has sent, and not from what the agent made of it.
    async fn note_what_it_hears(self: Arc<Self>, mut sent: watch::Receiver<i64>) {
        loop {
            let revision = *sent.borrow_and_update();
            sleep(MOMENT).await;
            self.world.ledger().hear(self.number, revision);
            sent.changed().await.unwrap();
        }
    }

    /// A heartbeat, which also says that the join has finished. Returns the control planes.
    async fn report(&self, node: &Node, member: &Member) -> Option<Vec<Record>> {
        let (id, principal) = (member.peers.id, member.peers.credentials().principal());
        let status = NodeStatus { address: machine::address(self.number).addr().into(), api_ready: false };
        let report = Report { status, joined: true, boot: None, first_of_boot: false };
        let endpoints = match member.bundle.issuer {
            Some(_) => vec![machine::endpoint(self.number)],
            None => node.hints().with(member.peers.other_control_planes()),
        };
        for endpoint in endpoints {
            let caller = self.world.certified(Via::Mutual, principal);
            let reply = self.world.call(Some(self.number), &endpoint, move |_, node| async move {
                node.authorize("/cairn.v1.Registry/UpdateNodeStatus", &caller).await?;
                let store = node.authority()?.store.clone();
                let update = store.transact(None, |view, writes| {
                    membership::reported(id, report, view)?.inspect(|record| writes.put(record));
                    Ok(view.control_planes().map(|record| Record::clone(record)).collect())
                });
                Ok::<_, CallError>(update.await?)
            });
            if let Ok(control_planes) = reply.await {
                return Some(control_planes);
            }
        }
        None
    }
}

async fn follow_registry(member: Arc<Member>, authority: Arc<Authority>) -> Result<()> {
    let mut changes = authority.store.subscribe();
    loop {
        changes.mark_unchanged();
        authority.enforce();
        member.operators.save()?;
        authority.save().await?;
        let control_planes = authority.store.view().control_planes().map(|record| Record::clone(record)).collect();
        keep_control_planes(&member, control_planes).await?;
        changes.changed().await?;
        // After the call that made the change, since tokio wakes those who wait on one channel in a random order.
        sleep(MOMENT / 10).await;
    }
}

async fn keep_control_planes(member: &Member, records: Vec<Record>) -> Result<()> {
    if *member.peers.control_planes.borrow() != records {
        member.stored.save_control_planes(&records)?;
        member.peers.control_planes.send_replace(records);
        member.write_header(member.peers.other_control_planes()).await?;
    }
    Ok(())
}

/// The leader's duty to delete the records of nodes that are leaving. Here every control plane does it.
async fn clear_away(store: Arc<Store>) {
    let is_leaving = |record: &&Arc<Record>| record.phase == Phase::Leaving;
    loop {
        store.until(|view| view.records.values().any(|record| is_leaving(&record))).await;
        sleep(RETRY).await;
        let cleared = store.transact(None, |view, writes| {
            view.records.values().filter(is_leaving).for_each(|record| holds::replace_record(record.id, view, writes));
            Ok(())
        });
        cleared.await.ok();
    }
}
