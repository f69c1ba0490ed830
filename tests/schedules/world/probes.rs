//! What is checked after every step, besides what the ledger checks as it happens.

use std::sync::Arc;

use cairn_channel::{Principal, Via};

use super::World;
use super::agent::Agent;
use super::ledger::Subject;

impl World {
    pub fn probe(self: &Arc<Self>) {
        for number in self.numbers() {
            let agent = self.machine(number).agent();
            self.check_measured_first(number, agent.as_deref());
            if let Some(agent) = agent.filter(|agent| agent.member().is_some_and(|it| it.bundle.issuer.is_some())) {
                agent.process.spawn(self.clone().try_revoked_credentials(number, agent.clone()));
            }
        }
    }

    /// Rule 1.
    fn check_measured_first(&self, number: u8, agent: Option<&Agent>) {
        let machine = self.machine(number);
        let has_identity = machine.state().guest.as_ref().is_some_and(|guest| guest.has_identity());
        let has_state = machine.root.join("var").exists() || agent.is_some_and(|agent| agent.member().is_some());
        if has_state && !(has_identity && machine.state().is_mounted) {
            self.ledger().broken(1, format!("machine {number} has state, and has not measured and mounted it"));
        }
    }

    /// Rules 7 and 15: what a control plane has heard to be revoked does not pass its gate.
    async fn try_revoked_credentials(self: Arc<Self>, number: u8, agent: Arc<Agent>) {
        let node = agent.node().unwrap();
        let known = self.ledger().knowledge(number);
        let revoked = self.ledger().revoked_until(known.most());
        for subject in revoked {
            let is_named = self.ledger().revoked_until(known.heard).contains(&subject);
            let (principal, rpc) = match subject {
                Subject::Node(id) => {
                    let Some(role) = self.ledger().node(id).map(|node| node.role) else { continue };
                    (Principal::Node { id, role }, "/cairn.v1.Keys/GetDataKey")
                }
                Subject::Operator(id) if is_named => (Principal::Operator { id }, "/cairn.v1.Node/Describe"),
                // A node that knows only that it is behind still lets operators read.
                Subject::Operator(id) => (Principal::Operator { id }, "/cairn.v1.Registry/RemoveNode"),
            };
            match node.authorize(rpc, &self.certified(Via::Mutual, principal)).await {
                Ok(()) => self.ledger().broken(15, format!("machine {number} lets the revoked {principal} call {rpc}")),
                Err(_) => self.ledger().count("revoked credentials refused"),
            }
        }
    }
}
