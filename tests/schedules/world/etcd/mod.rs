//! A double of etcd: one copy of the data, which a member serves only while it is with a majority.

mod data;
mod messages;
mod service;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use cairn_model::{NodeId, Operator, Record};
use etcd_client::Client;
use tokio::sync::watch;

use super::ledger::{Ledger, Subject};
use data::Data;
use messages::{DELETE, Event, TxnRequest};
use service::Connection;

#[derive(Clone)]
pub struct Etcd {
    state: watch::Sender<State>,
    ledger: Arc<Mutex<Ledger>>,
}

#[derive(Default)]
pub struct State {
    /// The partition, as the network has it.
    pub apart: BTreeSet<u8>,
    /// The next transaction is carried out, and its reply is lost.
    pub loses_reply: bool,
    /// An old copy that the host has put back, and the machines that have it. The others have no part in it.
    ///
    /// It takes no writes, so the revisions of a schedule stay one line, and the current data can return.
    pub old: Option<(Contents, BTreeSet<u8>)>,
    current: Contents,
    /// By machine. etcd outlasts an agent, and ends with the power.
    running: BTreeMap<u8, NodeId>,
    expelled: BTreeSet<NodeId>,
}

#[derive(Clone, Default)]
pub struct Contents {
    data: Data,
    pub members: BTreeSet<NodeId>,
}

impl Etcd {
    pub fn new(ledger: Arc<Mutex<Ledger>>) -> Self {
        Self { state: watch::Sender::default(), ledger }
    }

    /// Returns a client of the machine's member, and the last revision that it has been sent.
    pub async fn start(&self, machine: u8, node: NodeId) -> (Client, watch::Receiver<i64>) {
        self.change(|state| state.running.extend([(machine, node)]));
        let connection = Connection { etcd: self.clone(), machine, sent: watch::Sender::default() };
        let sent = connection.sent.subscribe();
        (connection.into_client().await, sent)
    }

    pub fn stop(&self, machine: u8) {
        self.change(|state| state.running.retain(|running, _| *running != machine));
    }

    /// Then adds the control planes that wait, as the leader would.
    pub fn change(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(|state| {
            change(state);
            for (machine, node) in state.running.clone() {
                let is_founder = state.current.members.is_empty();
                if state.old.is_none() && !state.expelled.contains(&node) && (is_founder || state.has_quorum(machine)) {
                    state.current.members.insert(node);
                }
            }
        });
    }

    pub fn serves(&self, machine: u8) -> bool {
        self.state.borrow().serves(machine)
    }

    pub fn is_old(&self) -> bool {
        self.state.borrow().old.is_some()
    }

    pub fn revision(&self) -> i64 {
        self.state.borrow().contents().data.revision()
    }

    pub fn copy(&self) -> Contents {
        self.state.borrow().contents().clone()
    }

    /// Whether its comparisons held. The ledger learns of revocations here, from what is written.
    fn commit(&self, request: TxnRequest) -> bool {
        let mut succeeded = false;
        self.change(|state| {
            let Some(events) = state.current.data.txn(request) else { return };
            succeeded = true;
            for subject in events.iter().flat_map(revoked_by) {
                self.ledger.lock().unwrap().note_revoked(subject, state.current.data.revision());
                if let Subject::Node(node) = subject {
                    state.current.members.remove(&node);
                    state.expelled.insert(node);
                }
            }
        });
        succeeded
    }
}

impl State {
    fn contents(&self) -> &Contents {
        self.old.as_ref().map_or(&self.current, |(old, _)| old)
    }

    fn is_member(&self, machine: u8) -> bool {
        self.running.get(&machine).is_some_and(|node| self.contents().members.contains(node))
            && self.old.as_ref().is_none_or(|(_, holders)| holders.contains(&machine))
    }

    /// On the machine's side of the partition.
    fn has_quorum(&self, machine: u8) -> bool {
        let is_near = |other: &u8| self.apart.contains(other) == self.apart.contains(&machine);
        let present = self.running.keys().filter(|other| is_near(other) && self.is_member(**other)).count();
        2 * present > self.contents().members.len()
    }

    fn serves(&self, machine: u8) -> bool {
        self.is_member(machine) && self.has_quorum(machine)
    }
}

fn revoked_by(event: &Event) -> Vec<Subject> {
    let Event { kind, kv } = event;
    if kv.key == "/cairn/v1/operators" {
        let operators: Vec<Operator> = serde_json::from_slice(&kv.value).unwrap();
        return operators.iter().filter(|held| held.revoked).map(|held| Subject::Operator(held.id)).collect();
    }
    let is_gone = || *kind == DELETE || !serde_json::from_slice::<Record>(&kv.value).unwrap().is_live();
    let node = kv.key.strip_prefix("/cairn/v1/nodes/").filter(|_| is_gone());
    node.map(|id| Subject::Node(id.parse().unwrap())).into_iter().collect()
}
