//! The node as its callers see it, in whatever state it is. Only the RPC services get one.

mod owner;
mod secrets;

use std::sync::Arc;

use cairn_api::{self as api, Reason};
use cairn_channel::{Caller, ConnectionId, Principal, Server, Who};
use cairn_model::{BootId, Identity, NodeId, NodeName, Record};
use cairn_registry::{attestation, now};
use tokio::sync::watch;
use tonic::Status;

use crate::admission::highest_counter;
use crate::authority::Authority;
use crate::bundle::JoinBundle;
use crate::calling::Hints;
use crate::gate::{self, Allowed, Known};
use crate::member::Member;
use crate::own::Own;
use crate::peers::Peers;
use crate::phase::{Claim, Phase};
use crate::stored::Stored;

#[derive(Clone)]
pub struct Node {
    pub boot_id: BootId,
    pub(crate) own: Arc<Own>,
    pub(crate) phase: watch::Sender<Phase>,
    /// Whether it has been unlocked in this boot.
    pub(crate) is_returning: bool,
}

/// A view of a [`Node`] that changes nothing, and shows no secret.
#[derive(Clone)]
pub struct Observer(Node);

impl Node {
    pub fn server(&self) -> &Server {
        &self.own.server
    }

    pub fn hints(&self) -> &Hints {
        &self.own.hints
    }

    pub fn observer(&self) -> Observer {
        Observer(self.clone())
    }

    /// Its files are absent while the state disk is not mounted.
    pub fn stored(&self) -> Stored {
        Stored::under(&self.own.boot.root, &self.own.keys)
    }

    pub fn bundle(&self) -> Option<Arc<JoinBundle>> {
        self.phase.borrow().bundle().cloned()
    }

    pub fn member(&self) -> Result<Arc<Member>, Status> {
        let member = self.phase.borrow().member().cloned();
        member.ok_or_else(|| Status::unavailable(self.own.boot.status.explain("the state disk is not open")))
    }

    pub fn authority(&self) -> Result<Arc<Authority>, Status> {
        let phase = self.phase.borrow();
        phase.authority().cloned().ok_or_else(|| match phase.bundle().and_then(|bundle| bundle.issuer.as_ref()) {
            Some(_) => Status::unavailable("this control plane is still starting"),
            None => Status::failed_precondition("this node is not a control plane"),
        })
    }

    /// Lets the registry answer. It must be in service.
    pub fn serve_registry(&self, authority: Arc<Authority>) {
        // First, since the policy and the operators from the disk may be older.
        authority.enforce();
        self.phase.send_replace(Phase::ControlPlane(authority));
    }

    /// The gate of every call.
    pub async fn authorize(&self, path: &str, caller: &Caller) -> Result<(), Status> {
        match gate::decide(path, caller.via, &caller.who, &self.known(&caller.who))? {
            Allowed::Yes => Ok(()),
            Allowed::IfLive(id) => self.check_live(id).await,
        }
    }

    pub fn known(&self, who: &Who) -> Known {
        let phase = self.phase.borrow().clone();
        let cluster = phase.bundle().map(|bundle| bundle.identity().cluster);
        let (Who::Certified { principal: Principal::Operator { id }, .. }, Some(member)) = (who, phase.member()) else {
            return Known { cluster, ..Known::default() };
        };
        let is_current = match phase.authority() {
            Some(authority) => authority.store.require_quorum().is_ok(),
            None => member.operators.is_following() && !member.peers.is_lost(),
        };
        Known { cluster, operator: member.operators.get(*id), is_current, now: now() }
    }

    async fn check_live(&self, id: NodeId) -> Result<(), Status> {
        let phase = self.phase.borrow().clone();
        if let Some(authority) = phase.authority() {
            let removed = || Status::permission_denied(format!("node {id} is no longer in the cluster"));
            let record = authority.store.live(id).await?.ok_or_else(|| Reason::Removed.attach(removed()))?;
            return attestation::check_not_isolated(&record);
        }
        let is_trusted = |record: &Record| record.is_live() && !record.is_isolated();
        if phase.member().is_some_and(|member| member.peers.node_cache.borrow().get(&id).is_some_and(is_trusted)) {
            return Ok(());
        }
        // The node cache may be behind, so the caller is not told that it was removed.
        Err(Status::unavailable("this node does not know the caller"))
    }

    pub fn describe(&self) -> api::Description {
        let status = &self.own.boot.status;
        let state = status.state();
        api::Description {
            lifecycle: state.into(),
            state: state.to_string(),
            error: status.error(),
            boot_id: self.boot_id.to_string(),
            address: self.address(),
            deed: self.phase.borrow().binding().map(|binding| binding.message().clone()),
        }
    }

    /// For a control plane to tell the owner, whose workspace keeps it.
    pub fn revocation_counter(&self) -> Option<u64> {
        let authority = self.authority().ok()?;
        highest_counter(&authority.member, Some(&authority)).ok()
    }

    /// Takes this join bundle, unless the node has one. Returns the claim that holds.
    pub(crate) fn claim(&self, bundle: JoinBundle, connection: Option<ConnectionId>) -> Claim {
        let mut claim = Claim { bundle: bundle.into(), connection };
        self.phase.send_modify(|phase| match (&*phase, phase.member()) {
            (Phase::Claimed(held), _) => claim = held.clone(),
            (_, Some(member)) => claim.bundle = member.bundle.clone(),
            _ => *phase = Phase::Claimed(claim.clone()),
        });
        self.own.boot.status.set_node(claim.bundle.record.id, &claim.bundle.record.name);
        claim
    }

    fn address(&self) -> String {
        self.own.boot.surroundings.address().map(|underlay| underlay.addr().to_string()).unwrap_or_default()
    }
}

impl Observer {
    /// The name that the node has, or would ask for.
    pub fn name(&self) -> Option<NodeName> {
        let kept = self.0.bundle().map(|bundle| bundle.record.name.clone());
        kept.or_else(|| self.0.own.boot.name_for(self.0.own.keys.id()).ok())
    }

    /// As its state disk or its join bundle has it.
    pub fn identity(&self) -> Option<Identity> {
        self.0.phase.borrow().binding().map(|binding| binding.identity)
    }

    pub fn is_locked(&self) -> bool {
        matches!(*self.0.phase.borrow(), Phase::Locked(_))
    }

    /// Present once it is a member.
    pub fn peers(&self) -> Option<Arc<Peers>> {
        self.0.phase.borrow().member().map(|member| member.peers.clone())
    }
}
