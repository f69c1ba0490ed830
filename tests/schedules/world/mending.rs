//! Rule 11: once the faults stop and the owner runs the commands again, every machine is a member.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use cairn_api::NodeState;
use cairn_model::Role;
use tokio::time::{Instant, sleep};

use super::agent::Stage;
use super::ledger::Subject;
use super::{FOUNDER, SELF_JOINER, World};

const ROUND: Duration = Duration::from_secs(20);
const ROUNDS: u32 = 20;

impl World {
    /// The owner reboots no node, and resets only those that were removed. So one that is stuck stays so.
    pub async fn mend(self: &Arc<Self>) {
        self.partition(BTreeSet::new());
        self.network().losses.clear();
        self.etcd.change(|state| state.loses_reply = false);
        self.numbers().for_each(|number| *self.machine(number).fuse.lock().unwrap() = None);
        self.attach_current_disks();

        let began = Instant::now();
        let unsettled =
            || self.used().into_iter().filter(|number| !self.is_settled(*number, began)).collect::<Vec<_>>();
        for round in 0..ROUNDS {
            for number in unsettled() {
                self.start(number);
                // First they get a chance to unlock each other.
                self.clone().help(number, round > 0).await;
            }
            sleep(ROUND).await;
            self.probe();
            if unsettled().is_empty() {
                return;
            }
        }
        let stuck = unsettled();
        self.ledger().broken(11, format!("the faults have stopped, and the machines {stuck:?} are no members"));
    }

    /// Makes members of these machines, with no faults.
    pub async fn grow(self: &Arc<Self>, numbers: &[u8]) {
        numbers.iter().for_each(|number| self.start(*number));
        self.mend().await;
    }

    /// Whether the owner has seen the first control plane serve, now or earlier.
    pub fn is_founded(&self) -> bool {
        let serves = self.machine(FOUNDER).agent().is_some_and(|agent| agent.authority().is_some());
        let mut workspace = self.owner.workspace();
        workspace.is_founded |= serves;
        workspace.is_founded
    }

    /// It is a node that was removed, or a reset of it has not finished.
    pub fn needs_reset(&self, number: u8) -> bool {
        let Some(node) = self.machine(number).agent().and_then(|agent| agent.node()) else { return false };
        let identity = node.observer().identity();
        let is_half_wiped = identity.is_none() && node.describe().lifecycle() == NodeState::Locked;
        let id = identity.map_or(node.id(), |identity| identity.node);
        let ledger = self.ledger();
        ledger.member_on(number).is_none() && (is_half_wiped || ledger.is_revoked(Subject::Node(id)))
    }

    async fn help(self: Arc<Self>, number: u8, may_recover: bool) {
        let stage = self.machine(number).agent().map(|agent| agent.stage());
        let outcome = match stage {
            _ if !self.is_founded() && number == FOUNDER => self.init().await,
            _ if !self.is_founded() => Ok(()),
            _ if self.needs_reset(number) => self.reset(number).await,
            Some(Stage::Unprovisioned) if number != SELF_JOINER => self.add(number).await,
            _ if may_recover => self.recover(number).await,
            _ => Ok(()),
        };
        // The next round tries again.
        outcome.ok();
    }

    /// It is the member that the ledger expects, and the registry has taken a report of it since `began`.
    fn is_settled(&self, number: u8, began: Instant) -> bool {
        let machine = self.machine(number);
        let Some((agent, member)) = machine.agent().zip(self.member(number)) else { return false };
        let has_reported = agent.reported.lock().unwrap().is_some_and(|time| time > began);
        has_reported
            && self.ledger().member_on(number) == Some(member.peers.id)
            && member.bundle.role == machine.role
            && (machine.role == Role::Worker || self.etcd.serves(number))
    }
}
