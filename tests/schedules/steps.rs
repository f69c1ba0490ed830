//! The steps of a schedule: how the next is drawn, and what it does.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use cairn_channel::Principal;
use cairn_model::{NodeId, Role};
use cairn_trust::CallError;
use fastrand::Rng;
use tokio::time::sleep;

use crate::world::agent::Stage;
use crate::world::host::Snapshot;
use crate::world::hostile::Attack;
use crate::world::ledger::Subject;
use crate::world::network::Loss;
use crate::world::process::{Fuse, Outage};
use crate::world::{CONTROL_PLANES, FOUNDER, SELF_JOINER, World};

/// After a step, in milliseconds. The short ones land the next step in the middle of a call.
const PAUSES: [u64; 10] = [7, 13, 19, 300, 1500, 1500, 4000, 4000, 12_000, 30_000];
/// A join passes about so many points, from the start of its agent to the disk's header.
const POINTS: u32 = 28;
const FIRST_OUTSIDER: u8 = 100;

/// Bare numbers are machines. A command goes to the control plane `via`.
#[derive(Clone, Debug)]
pub enum Step {
    Init,
    SwitchOn(u8),
    Add(u8),
    Recover(u8),
    Reset(u8),
    Status {
        via: u8,
    },
    Remove {
        via: u8,
        node: NodeId,
        by_admin: Option<usize>,
    },
    AddAdmin {
        via: u8,
    },
    Revoke {
        via: u8,
        admin: usize,
    },
    Attest(u8),
    Strike {
        machine: u8,
        outage: Outage,
        seconds: u64,
    },
    /// Hits the next call of a machine, or of the owner.
    Lose(Option<u8>, Loss),
    LoseReplyOfEtcd,
    Arm(u8, Fuse),
    Partition(BTreeSet<u8>),
    Snapshot,
    OldDisk {
        machine: u8,
        snapshot: usize,
    },
    OldCluster {
        snapshot: usize,
        spared: Option<u8>,
    },
    CurrentDisks,
    Attack {
        attack: Attack,
        victim: u8,
        server: u8,
    },
}

pub struct Stepper {
    world: Arc<World>,
    rng: Rng,
    snapshots: Vec<Snapshot>,
    next_outsider: u8,
}

impl Stepper {
    pub fn new(world: &Arc<World>, seed: u64) -> Self {
        Self { world: world.clone(), rng: Rng::with_seed(seed), snapshots: Vec::new(), next_outsider: FIRST_OUTSIDER }
    }

    /// Takes a step, with the faults that are to hit it, and lets some time pass.
    pub async fn advance(&mut self) {
        let step = self.draw();
        for preparation in self.prepare(&step) {
            self.take(preparation);
        }
        self.take(step);
        sleep(Duration::from_millis(self.rng.choice(PAUSES).unwrap())).await;
    }

    fn draw(&mut self) -> Step {
        let mut choices: Vec<_> = [self.commands(), self.faults()].concat();
        choices.retain(|(_, step)| step.is_some());
        let mut lot = self.rng.u32(..choices.iter().map(|(weight, _)| weight).sum::<u32>());
        let drawn = choices.into_iter().find(|(weight, _)| lot.checked_sub(*weight).map(|rest| lot = rest).is_none());
        drawn.unwrap().1.unwrap()
    }

    /// With their weights. One that makes no sense now is `None`.
    fn commands(&mut self) -> Vec<(u32, Option<Step>)> {
        let world = self.world.clone();
        let stage = |number| world.machine(number).agent().map(|agent| agent.stage());
        if !world.is_founded() {
            return vec![(150, Some(Step::Init)), (3, Some(Step::SwitchOn(SELF_JOINER)))];
        }
        let unused = self.machine(|number| !world.used().contains(&number));
        let unprovisioned = self.machine(|number| number != SELF_JOINER && stage(number) == Some(Stage::Unprovisioned));
        let locked = self.machine(|number| CONTROL_PLANES.contains(&number) && stage(number) == Some(Stage::Locked));
        let has_registry = |number| world.machine(number).agent().is_some_and(|agent| agent.authority().is_some());
        let via = self.machine(has_registry);
        let heard = world.owner.workspace().heard;
        let behind = self.machine(|number| has_registry(number) && world.ledger().knowledge(number).most() < heard);
        let worker = self.machine(|number| !CONTROL_PLANES.contains(&number) && world.member(number).is_some());
        // The owner changes nothing in a cluster that is on old data.
        let current = via.filter(|_| !world.etcd.is_old());
        let admins = world.owner.workspace().admins.clone();
        let is_valid = |admin: &usize| !world.ledger().is_revoked(Subject::Operator(admins[*admin].id));
        let admin = self.rng.choice((0..admins.len()).filter(is_valid).collect::<Vec<_>>());
        let mut nodes = world.ledger().nodes.clone();
        nodes.retain(|node| node.machine < FIRST_OUTSIDER && !world.ledger().is_revoked(Subject::Node(node.id)));
        let removed = self.rng.choice(&nodes).filter(|_| nodes.len() > 1);
        let remove = current.zip(removed).map(|(via, node)| Step::Remove {
            via,
            node: node.id,
            by_admin: admin.filter(|_| node.role == Role::Worker),
        });
        vec![
            (40 / world.used().len() as u32, unused.map(Step::SwitchOn)),
            (50, unprovisioned.map(Step::Add)),
            (25, locked.map(Step::Recover)),
            (4, self.machine(|number| world.needs_reset(number)).map(Step::Reset)),
            (4, via.map(|via| Step::Status { via })),
            (25, behind.map(|via| Step::Status { via })),
            (10, remove),
            (8, current.filter(|_| admin.is_none()).map(|via| Step::AddAdmin { via })),
            (10, current.zip(admin).map(|(via, admin)| Step::Revoke { via, admin })),
            (2, self.machine(|number| world.member(number).is_some()).map(Step::Attest)),
            (8, worker.map(Step::Attest)),
        ]
    }

    fn faults(&mut self) -> Vec<(u32, Option<Step>)> {
        let world = self.world.clone();
        let (used, is_old) = (world.used(), world.etcd.is_old());
        let machine = self.rng.choice(&used).copied().unwrap();
        let strike = Step::Strike { machine, outage: self.outage(), seconds: self.rng.choice([1, 1, 3, 60]).unwrap() };
        let is_apart = !world.network().apart.is_empty();
        let apart = BTreeSet::from([machine, self.rng.choice(&used).copied().unwrap()]);
        let snapshot = self.rng.choice(0..self.snapshots.len());
        let old_disk = snapshot.and_then(|snapshot| {
            Some(Step::OldDisk { machine: *self.rng.choice(self.snapshots[snapshot].disks.keys())?, snapshot })
        });
        let spared = self.rng.choice([None, None, None, Some(0), Some(1), Some(2)]).unwrap();
        let attack = self.rng.choice(Attack::ALL).unwrap();
        let victim = self.machine(|number| world.member(number).is_some());
        let server = self.machine(|number| CONTROL_PLANES.contains(&number) && world.member(number).is_some());
        vec![
            (12, Some(strike)),
            (3, Some(Step::Partition(apart))),
            (6, is_apart.then(|| Step::Partition(BTreeSet::new()))),
            (1, (!is_old).then_some(Step::Snapshot)),
            (5, old_disk),
            (12, snapshot.filter(|_| !is_old).map(|snapshot| Step::OldCluster { snapshot, spared })),
            (8, is_old.then_some(Step::CurrentDisks)),
            (10, victim.zip(server).map(|(victim, server)| Step::Attack { attack, victim, server })),
        ]
    }

    /// A fault matters most while something happens, and an old disk most if it is from just before a revocation.
    fn prepare(&mut self, step: &Step) -> Vec<Step> {
        let (busy, mut steps) = match *step {
            Step::Init => (FOUNDER, Vec::new()),
            Step::Remove { via, .. } | Step::Revoke { via, .. } => (via, vec![Step::Snapshot]),
            Step::SwitchOn(machine)
            | Step::Add(machine)
            | Step::Recover(machine)
            | Step::Reset(machine)
            | Step::Attest(machine)
            | Step::Strike { machine, .. } => (machine, Vec::new()),
            _ => return Vec::new(),
        };
        let points = if matches!(step, Step::Reset(_) | Step::Attest(_)) { POINTS / 4 } else { POINTS };
        let fuse = Fuse { points: self.rng.u32(..points), outage: self.outage() };
        let loss = self.rng.choice([Loss::Request, Loss::Reply, Loss::Reply]).unwrap();
        steps.extend(match self.rng.u8(..20) {
            0..6 => Some(Step::Arm(busy, fuse)),
            6 => Some(Step::Arm(self.rng.u8(CONTROL_PLANES), Fuse { points: fuse.points / 4, ..fuse })),
            7..10 => Some(Step::Lose(Some(busy), loss)),
            10 => Some(Step::Lose(None, loss)),
            11 => Some(Step::LoseReplyOfEtcd),
            _ => None,
        });
        steps
    }

    /// Commands and attacks go on while the next steps are taken.
    fn take(&mut self, step: Step) {
        let world = self.world.clone();
        world.ledger().note(format!("STEP {step:?}"));
        let admin = |index: usize| self.world.owner.workspace().admins[index].clone();
        match step {
            Step::Init => self.run(world.init()),
            Step::SwitchOn(machine) => world.start(machine),
            Step::Add(machine) => self.run(world.add(machine)),
            Step::Recover(machine) => self.run(world.recover(machine)),
            Step::Reset(machine) => self.run(world.reset(machine)),
            Step::Status { via } => self.run(world.status(via)),
            Step::Remove { via, node, by_admin } => {
                let by = by_admin.map_or(Principal::Owner, |index| Principal::Operator { id: admin(index).id });
                self.run(world.remove(via, by, node));
            }
            Step::AddAdmin { via } => self.run(world.add_admin(via)),
            Step::Revoke { via, admin: index } => self.run(world.revoke(via, admin(index))),
            Step::Attest(machine) => {
                let agent = world.machine(machine).agent().unwrap();
                agent.spawn(agent.clone().attest());
            }
            Step::Strike { machine, outage, seconds } => world.strike(machine, outage, Duration::from_secs(seconds)),
            Step::Lose(caller, loss) => world.network().losses.extend([(caller, loss)]),
            Step::LoseReplyOfEtcd => world.etcd.change(|state| state.loses_reply = true),
            Step::Arm(machine, fuse) => *world.machine(machine).fuse.lock().unwrap() = Some(fuse),
            Step::Partition(apart) => world.partition(apart),
            Step::Snapshot => self.snapshots.push(world.snapshot()),
            Step::OldDisk { machine, snapshot } => world.attach(machine, &self.snapshots[snapshot].disks[&machine]),
            Step::OldCluster { snapshot, spared } => world.roll_back(&self.snapshots[snapshot], spared),
            Step::CurrentDisks => world.attach_current_disks(),
            Step::Attack { attack, victim, server } => {
                self.next_outsider += 1;
                self.run(world.attack(attack, victim, server, self.next_outsider));
            }
        }
    }

    fn run(&self, command: impl Future<Output = Result<(), CallError>> + Send + 'static) {
        let world = self.world.clone();
        tokio::spawn(async move {
            if let Err(error) = command.await {
                world.ledger().note(format!("a call failed: {error}"));
            }
        });
    }

    fn machine(&mut self, fits: impl Fn(u8) -> bool) -> Option<u8> {
        self.rng.choice(self.world.numbers().filter(|number| fits(*number)).collect::<Vec<_>>())
    }

    fn outage(&mut self) -> Outage {
        if self.rng.bool() { Outage::Crash } else { Outage::PowerCut }
    }
}
