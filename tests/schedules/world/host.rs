//! What the host does to machines: it runs them, stops them, and keeps copies of their disks to put back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use cairn_trust::Shutdown;
use tokio::time::sleep;

use super::World;
use super::agent::Agent;
use super::disk::Disk;
use super::etcd::Contents;
use super::process::{Death, Outage, Process};

/// Until the next agent starts, unless a step says otherwise.
pub const RESTART: Duration = Duration::from_secs(1);

/// The members' disks and etcd's data, at one moment.
pub struct Snapshot {
    pub disks: BTreeMap<u8, Disk>,
    etcd: Contents,
}

impl World {
    /// Starts an agent, unless one runs.
    pub fn start(self: &Arc<Self>, number: u8) {
        let machine = self.machine(number);
        if machine.agent().is_none() {
            let agent = Agent::new(self, machine);
            machine.power_on(self);
            machine.state().agent = Some(agent.clone());
            agent.spawn(agent.clone().live());
            tokio::spawn(self.clone().supervise(number, agent));
        }
    }

    /// Stops the machine's agent, and starts another after a while.
    pub fn interrupt(self: &Arc<Self>, number: u8, outage: Outage, down: Duration) {
        self.stop(number, outage);
        let world = self.clone();
        tokio::spawn(async move {
            sleep(down).await;
            world.start(number);
        });
    }

    pub fn stop(&self, number: u8, outage: Outage) {
        let machine = self.machine(number);
        let agent = machine.state().agent.take();
        agent.iter().for_each(|agent| agent.process.end(Death::Killed));
        if outage == Outage::PowerCut {
            machine.lose_power();
            self.etcd.stop(number);
            self.ledger().forget(number);
        }
    }

    /// An outage that the schedule brings about.
    pub fn strike(self: &Arc<Self>, number: u8, outage: Outage, down: Duration) {
        if let Some(agent) = self.machine(number).agent() {
            self.ledger().count(&format!("{outage:?} while {:?}", agent.stage()));
        }
        self.interrupt(number, outage, down);
    }

    pub async fn reboot_when_asked(self: Arc<Self>, number: u8, process: Arc<Process>, shutdown: Shutdown) {
        tokio::select! {
            biased;
            _ = process.ended() => {}
            _ = shutdown.requested() => self.interrupt(number, Outage::PowerCut, RESTART),
        }
    }

    pub fn partition(&self, apart: BTreeSet<u8>) {
        self.etcd.change(|state| state.apart.clone_from(&apart));
        self.network().apart = apart;
    }

    pub fn snapshot(&self) -> Snapshot {
        let members = self.numbers().filter(|number| self.member(*number).is_some());
        let disks = members.map(|number| (number, self.machine(number).state().disk.copy())).collect();
        Snapshot { disks, etcd: self.etcd.copy() }
    }

    /// Boots a machine with an old disk. If it is a control plane's, etcd may bring it up to date.
    pub fn attach(self: &Arc<Self>, number: u8, old: &Disk) {
        self.interrupt(number, Outage::PowerCut, RESTART);
        self.ledger().count("old disks put back");
        let member = self.ledger().member_on(number);
        let mut state = self.machine(number).state();
        let detached = std::mem::replace(&mut state.disk, old.copy());
        if member.is_some() && detached.node() == member {
            state.shelved = Some(detached);
        }
    }

    /// Boots every control plane of the snapshot with its old disk and etcd's old data, except one that is `spared`.
    pub fn roll_back(self: &Arc<Self>, snapshot: &Snapshot, spared: Option<u8>) {
        let was_in_etcd = |disk: &Disk| disk.node().is_some_and(|node| snapshot.etcd.members.contains(&node));
        let mut holders = BTreeSet::new();
        for (number, disk) in
            snapshot.disks.iter().filter(|(number, disk)| Some(**number) != spared && was_in_etcd(disk))
        {
            self.attach(*number, disk);
            holders.insert(*number);
        }
        self.etcd.change(|state| state.old = Some((snapshot.etcd.clone(), holders)));
    }

    /// Gives etcd its current data again, and each member a disk of its own.
    pub fn attach_current_disks(self: &Arc<Self>) {
        let mut holders = BTreeSet::new();
        self.etcd.change(|state| holders.extend(state.old.take().into_iter().flat_map(|(_, holders)| holders)));
        for number in self.numbers() {
            let machine = self.machine(number);
            let member = self.ledger().member_on(number);
            let has_another = member.is_some() && machine.state().disk.node() != member;
            if has_another || holders.contains(&number) {
                self.interrupt(number, Outage::PowerCut, RESTART);
            }
            let mut state = machine.state();
            if let Some(current) = state.shelved.take().filter(|_| has_another) {
                state.disk = current;
            }
        }
    }

    async fn supervise(self: Arc<Self>, number: u8, agent: Arc<Agent>) {
        match agent.process.ended().await {
            Death::At(point, outage) => {
                let point = point.replace(&format!("{}/", self.machine(number).root.display()), "");
                self.ledger().note(format!("machine {number}: {outage:?} at the point {point:?}"));
                self.strike(number, outage, RESTART);
            }
            Death::Panic => self.ledger().broken(11, format!("the agent of machine {number} panicked")),
            Death::Killed => {}
        }
    }
}
