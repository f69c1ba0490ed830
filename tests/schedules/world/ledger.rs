//! The test's own record of what has happened, and the rules of docs/security.md as checks against it.
//!
//! Nothing here asks an agent what it believes. It sees registers, replies, and what is written to etcd.

use std::collections::{BTreeMap, BTreeSet};

use cairn_api as api;
use cairn_model::{ClusterSecrets, Identity, NodeId, OperatorId, PublicKey, Role, SigningKey};
use prost::Message;
use tokio::time::Instant;

use super::guest::Guest;
use super::network::Prover;

/// How often each kind of event has happened.
pub type Tally = BTreeMap<String, u64>;

pub struct Ledger {
    pub history: Vec<String>,
    pub tally: Tally,
    /// The first rule that was broken, and how.
    pub violation: Option<String>,
    /// The identity key of every boot.
    pub keys: BTreeMap<NodeId, SigningKey>,
    /// The nodes that the owner has signed for as control planes, or has sent an Init.
    pub appointed: BTreeSet<NodeId>,
    /// The nodes that the owner or an admin has tried to remove.
    pub dismissed: BTreeSet<NodeId>,
    /// Each node that was admitted or founded the cluster, in order.
    pub nodes: Vec<Admission>,
    began: Instant,
    owner: PublicKey,
    secrets: ClusterSecrets,
    /// With the revision of etcd that did it.
    revoked: BTreeMap<Subject, i64>,
    /// By machine, for its present boot.
    knowledge: BTreeMap<u8, Knowledge>,
}

#[derive(Clone, Copy)]
pub struct Admission {
    pub id: NodeId,
    pub machine: u8,
    pub role: Role,
    /// Whether its disk's header was written, from which on it must keep its identity.
    pub is_member: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Node(NodeId),
    Operator(OperatorId),
}

/// The revisions of etcd up to which a boot has learnt of revocations.
#[derive(Clone, Copy, Default)]
pub struct Knowledge {
    /// From etcd, or with its disk key.
    pub heard: i64,
    /// From the owner's counter, on a node that runs. That takes the registry out of service, and names nobody.
    pub warned: i64,
    /// What the source of the last disk key knew. It counts once the key has opened the disk.
    offered: i64,
}

/// What is true of a caller and its server when the call begins.
pub struct Asker {
    pub server_knows: i64,
    id: NodeId,
    machine: u8,
    has_identity: bool,
    is_ours: bool,
}

impl Knowledge {
    pub fn most(self) -> i64 {
        self.heard.max(self.warned)
    }
}

impl Ledger {
    pub fn new(owner: PublicKey, secrets: ClusterSecrets) -> Self {
        Self {
            history: Vec::new(),
            tally: Tally::new(),
            violation: None,
            keys: BTreeMap::new(),
            appointed: BTreeSet::new(),
            dismissed: BTreeSet::new(),
            nodes: Vec::new(),
            began: Instant::now(),
            owner,
            secrets,
            revoked: BTreeMap::new(),
            knowledge: BTreeMap::new(),
        }
    }

    pub fn note(&mut self, line: String) {
        self.history.push(format!("{:8.3} {line}", self.began.elapsed().as_secs_f64()));
    }

    pub fn count(&mut self, event: &str) {
        *self.tally.entry(event.into()).or_default() += 1;
    }

    pub fn broken(&mut self, rule: u8, how: String) {
        let violation = format!("rule {rule} is broken: {how}");
        self.note(violation.clone());
        self.violation.get_or_insert(violation);
    }

    pub fn note_key(&mut self, key: &SigningKey) {
        self.keys.insert(key.public().node_id(), key.clone());
    }

    pub fn note_founder(&mut self, machine: u8, id: NodeId) {
        self.appointed.insert(id);
        self.admit(id, machine, Role::ControlPlane);
    }

    pub fn note_member(&mut self, machine: u8, id: NodeId, is_returning: bool) {
        self.count(if is_returning { "returns with a state disk" } else { "first boots as a member" });
        if self.member_on(machine).is_some_and(|member| member != id) && !self.is_revoked(Subject::Node(id)) {
            self.broken(11, format!("machine {machine} has lost its identity, and is {id} now"));
        }
        self.nodes.iter_mut().filter(|node| node.id == id).for_each(|node| node.is_member = true);
    }

    pub fn note_revoked(&mut self, subject: Subject, revision: i64) {
        if self.is_revoked(subject) {
            return;
        }
        self.revoked.insert(subject, revision);
        self.note(format!("revision {revision} revokes {subject:?}"));
        match subject {
            Subject::Operator(_) => self.count("operators revoked"),
            Subject::Node(id) if self.dismissed.contains(&id) => self.count("nodes removed"),
            Subject::Node(id) if self.node(id).is_some_and(|node| node.is_member) => {
                self.broken(11, format!("nobody removed the member {id}, and its record is gone"));
            }
            Subject::Node(_) => self.count("interrupted joins cleared away"),
        }
    }

    pub fn note_key_refused(&mut self, asker: &Asker, id: NodeId) {
        if self.revoked_until(asker.server_knows).contains(&Subject::Node(id)) {
            self.count("disk keys refused to a removed node");
        }
    }

    pub fn hear(&mut self, machine: u8, revision: i64) {
        let known = self.knowledge.entry(machine).or_default();
        known.heard = known.heard.max(revision);
    }

    pub fn warn(&mut self, machine: u8, revision: i64) {
        let known = self.knowledge.entry(machine).or_default();
        known.warned = known.warned.max(revision);
    }

    pub fn offer_key(&mut self, machine: u8, source_knows: i64) {
        self.knowledge.entry(machine).or_default().offered = source_knows;
    }

    pub fn forget(&mut self, machine: u8) {
        self.knowledge.remove(&machine);
    }

    pub fn knowledge(&self, machine: u8) -> Knowledge {
        self.knowledge.get(&machine).copied().unwrap_or_default()
    }

    pub fn revoked_at(&self, subject: Subject) -> Option<i64> {
        self.revoked.get(&subject).copied()
    }

    pub fn is_revoked(&self, subject: Subject) -> bool {
        self.revoked.contains_key(&subject)
    }

    pub fn revoked_until(&self, revision: i64) -> Vec<Subject> {
        self.revoked.iter().filter(|(_, at)| **at <= revision).map(|(subject, _)| *subject).collect()
    }

    pub fn node(&self, id: NodeId) -> Option<Admission> {
        self.nodes.iter().find(|node| node.id == id).copied()
    }

    /// The member that this machine is, and must come back as.
    pub fn member_on(&self, machine: u8) -> Option<NodeId> {
        let members = self.nodes.iter().filter(|node| node.machine == machine && node.is_member);
        members.map(|node| node.id).find(|id| !self.is_revoked(Subject::Node(*id)))
    }

    pub fn asker(&self, prover: &Prover, server: u8) -> Asker {
        Asker {
            server_knows: self.knowledge(server).most(),
            id: prover.attester.key().public().node_id(),
            machine: prover.guest.machine,
            has_identity: prover.guest.has_identity(),
            is_ours: prover.guest.owner == self.owner,
        }
    }

    /// Rule 1: the identity is in the register before the volume is mounted, and it is this machine's.
    pub fn check_mount(&mut self, guest: &Guest, identity: Identity) {
        let machine = guest.machine;
        if !guest.has_measured(identity) {
            self.broken(1, format!("machine {machine} mounts its disk, and its register lacks the identity"));
        }
        self.check_fixed(identity.node, machine, identity.role);
        self.hear(machine, self.knowledge(machine).offered);
    }

    /// Rule 1: a node uses a member's key only once it has measured that it is one.
    pub fn check_evidence(&mut self, guest: &Guest, key: &SigningKey) {
        if !guest.has_identity() && key.public() != guest.key.public() {
            self.broken(1, format!("machine {} shows a member's key, and no identity", guest.machine));
        }
    }

    pub fn check_bundle(&mut self, asker: &Asker, bundle: &api::Ticket) {
        let Asker { id, machine, .. } = *asker;
        let binding = bundle.deed.as_ref().unwrap();
        let role: Role = binding.role().try_into().unwrap();
        self.note(format!("machine {machine} is given the join bundle of {role} {id}"));
        self.count(if self.node(id).is_some() { "join bundles given again" } else { "join bundles given" });
        self.admit(id, machine, role);
        self.check_secret(asker, id, bundle.disk_key.as_ref().unwrap());
        self.check_fixed(id, machine, role);
        if binding.node_id != id.to_string() || bundle.record.as_ref().unwrap().id != id.to_string() {
            self.broken(7, format!("node {id} got the join bundle of another"));
        }
        let master = self.secrets.master.expose();
        let has_master = bundle.encode_to_vec().windows(master.len()).any(|bytes| bytes == master);
        if role == Role::Worker && (has_master || bundle.secrets.is_some() || bundle.pki.is_some()) {
            self.broken(2, format!("the worker {id} got a secret of the cluster"));
        }
        if role == Role::ControlPlane && !self.appointed.contains(&id) {
            self.broken(7, format!("node {id} became a control plane without the owner's signature"));
        }
    }

    pub fn check_key(&mut self, asker: &Asker, id: NodeId, key: &api::DiskKey) {
        self.note(format!("machine {} is given the disk key of {id}", asker.machine));
        self.count("disk keys given");
        self.check_secret(asker, id, key);
    }

    pub fn check_renewal(&mut self, asker: &Asker, renewal: &api::Renewal) {
        self.check_fixed(asker.id, asker.machine, renewal.deed.as_ref().unwrap().role().try_into().unwrap());
        self.check_not_removed(asker, asker.id, "new certificates");
    }

    fn admit(&mut self, id: NodeId, machine: u8, role: Role) {
        if self.node(id).is_none() {
            self.nodes.push(Admission { id, machine, role, is_member: false });
        }
    }

    /// Rules 2 and 7, for the disk key of `id`, alone or in a join bundle.
    fn check_secret(&mut self, asker: &Asker, id: NodeId, key: &api::DiskKey) {
        let machine = asker.machine;
        if asker.has_identity {
            self.broken(2, format!("machine {machine} has an identity, and got the disk key of {id}"));
        }
        if !asker.is_ours {
            self.broken(2, format!("machine {machine} obeys another owner, and got the disk key of {id}"));
        }
        let is_its_own = self.node(id).is_some_and(|node| node.machine == machine);
        if !is_its_own || key.secret != self.secrets.disk_key(id).expose() {
            self.broken(
                7,
                format!("machine {machine} asked for the disk key of {id}, and got one that is not its own"),
            );
        }
        self.check_not_removed(asker, id, "its disk key");
    }

    /// Rule 7: a node's machine and role are those of its admission.
    fn check_fixed(&mut self, id: NodeId, machine: u8, role: Role) {
        if !self.node(id).is_some_and(|node| node.machine == machine && node.role == role) {
            self.broken(7, format!("node {id} is a {role} on machine {machine}, and was not admitted so"));
        }
    }

    /// Rules 7 and 15: a removed node gets nothing from whoever has heard of that, whatever disk it has now.
    fn check_not_removed(&mut self, asker: &Asker, id: NodeId, what: &str) {
        if self.revoked_until(asker.server_knows).contains(&Subject::Node(id)) {
            self.broken(15, format!("the removed node {id} got {what}, from a control plane that has heard of that"));
        }
    }
}
