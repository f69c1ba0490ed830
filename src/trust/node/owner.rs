//! The calls that move a node through its lifecycle. Each has passed the gate.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use cairn_api::{self as api, NodeState, field, fields, required};
use cairn_channel::{Caller, Principal, Who};
use cairn_model::{Approval, ClusterId, Invalid, JoinConfig, NodeId, Role, Secret, ports};
use tokio::sync::watch;
use tonic::Status;

use super::Node;
use crate::bundle::JoinBundle;
use crate::founding::{Founding, already};
use crate::joining::Invitation;
use crate::phase::Phase;
use crate::status::REMOVED;
use crate::unlocking::Lock;

/// How a node stands to a cluster that it is asked to be part of.
enum Availability {
    Free(watch::Sender<Option<Invitation>>),
    Taken(Arc<JoinBundle>),
}

impl Node {
    /// Founds a cluster, or finds that the same request has done so.
    pub async fn init(&self, caller: &Caller, request: api::InitRequest) -> Result<api::InitResult, Status> {
        let founding = Founding::read(request, self.own.boot.config.owner_key)?;
        let cluster = founding.issuer.cluster_id();
        // An Init that a power cut interrupted goes on with the same command.
        let phase = self.phase.borrow().clone();
        if let Phase::Locked(lock) = phase
            && let binding = &lock.header.binding
            && binding.identity.cluster == cluster
            && binding.identity.role == Role::ControlPlane
        {
            if binding.generation() != founding.issuer.generation() {
                let message = "the state disk is of another generation of this cluster; `cairn node reset` wipes it";
                return Err(Status::failed_precondition(message));
            }
            // The owner sends this only while its cluster has no member, and so nothing to revoke.
            self.unlock(&lock, &founding.issuer.disk_key(binding.identity.node), 0)?;
        }
        let bundle = match self.availability(caller, cluster)? {
            Availability::Taken(bundle) => bundle,
            Availability::Free(_) => {
                self.claim(founding.first_bundle(&self.own).await?, Some(caller.connection)).bundle
            }
        };
        founding.check_same(&bundle)?;
        Ok(api::InitResult {
            cluster_id: cluster.to_string(),
            owner_id: bundle.identity().owner.to_string(),
            name: bundle.record.name.to_string(),
            kubeconfig: String::new(),
        })
    }

    /// Has the node join a cluster with the owner's approval.
    pub fn activate(&self, caller: &Caller, request: api::ActivateRequest) -> Result<(), Status> {
        let cluster_id = field("cluster_id", &request.cluster_id)?;
        let cluster = JoinConfig { cluster_id, endpoints: fields("endpoints", &request.endpoints)?, tag: None };
        cluster.check()?;
        let approval: Approval = required("approval", request.approval)?;
        if !approval.holds(&self.own.boot.config.owner_key, cluster_id, self.id()) {
            return Err(Status::invalid_argument("the approval is not the owner's for this node, cluster and role"));
        }
        self.own.hints.add(cluster.endpoints.clone());
        match self.availability(caller, cluster_id)? {
            Availability::Taken(bundle) if bundle.role != approval.role => return Err(already(&bundle)),
            Availability::Taken(_) => {}
            Availability::Free(invitation) => {
                invitation.send_replace(Some(Invitation { cluster, approval: Some(approval) }));
            }
        }
        Ok(())
    }

    /// Of the keys that it has now. A locked node's is not the one of its disk.
    pub fn id(&self) -> NodeId {
        self.own.keys.id()
    }

    /// Takes the disk key from the owner. A node that is open already takes only the revocation counter.
    pub fn recover(&self, key: api::DiskKey) -> Result<(), Status> {
        let phase = self.phase.borrow().clone();
        let status = &self.own.boot.status;
        let floor = key.revocations;
        if (self.is_returning || phase.member().is_some()) && floor > 0 {
            // A registry that is older goes out of service.
            if let Some(authority) = phase.authority() {
                authority.store.raise_floor(floor.saturating_sub(authority.issuer.first_count()));
            }
            return self.own.boot.saved.raise_floor(floor).map_err(api::internal);
        }
        let key = Secret::try_from(key)?;
        match phase {
            Phase::Locked(lock) => self.unlock(&lock, &key, floor),
            _ if self.is_returning => Ok(()),
            Phase::Starting => Err(Status::unavailable(status.explain("the node is still starting"))),
            _ => Err(Status::failed_precondition(status.explain("this node has no disk that a key opens"))),
        }
    }

    pub fn announce(&self, caller: &Caller, request: api::AnnounceRequest) -> Result<api::AnnounceResponse, Status> {
        if !(1..=JoinConfig::MAX_ENDPOINTS).contains(&request.control_planes.len()) {
            return Err(Invalid(format!("name 1 to {} control planes", JoinConfig::MAX_ENDPOINTS)).into());
        }
        let parse = |(id, address): (&String, &String)| Ok((field("node_id", id)?, field("address", address)?));
        let places: Vec<(NodeId, IpAddr)> = request.control_planes.iter().map(parse).collect::<Result<_, Invalid>>()?;
        self.own.hints.add(places.iter().map(|(_, address)| SocketAddr::new(*address, ports::AGENT).into()));

        // While the registry can be reached, only it says where a node is.
        if let Some(peers) = self.observer().peers().filter(|peers| peers.is_lost()) {
            let speaks_for = |node| match caller.who {
                Who::Certified { principal: Principal::Node { id, .. }, .. } => id == node,
                _ => true,
            };
            places.into_iter().filter(|(id, _)| speaks_for(*id)).for_each(|(id, address)| peers.relocate(id, address));
        }
        Ok(api::AnnounceResponse { address: self.address() })
    }

    /// Destroys the keys of the state disk, and reboots.
    pub async fn reset(self) -> Result<(), Status> {
        self.own.disk.reset().await.map_err(api::internal)
    }

    fn unlock(&self, lock: &Lock, key: &Secret, floor: u64) -> Result<(), Status> {
        lock.header.check_key(key)?;
        lock.accept(&self.own, key, floor, None).map_err(api::internal)?;
        tracing::info!("the owner gave the disk key");
        Ok(())
    }

    /// Fails unless the node may become part of `cluster`, or is so already.
    fn availability(&self, caller: &Caller, cluster: ClusterId) -> Result<Availability, Status> {
        let phase = self.phase.borrow().clone();
        let status = &self.own.boot.status;
        if status.state() == NodeState::Removed {
            return Err(Status::failed_precondition(REMOVED));
        }
        if let Some(bundle) = phase.bundle() {
            let is_same = bundle.identity().cluster == cluster;
            return if is_same { Ok(Availability::Taken(bundle.clone())) } else { Err(already(bundle)) };
        }
        let on_disk = phase.binding().map(|binding| binding.identity.cluster);
        let invitation = match (phase, on_disk) {
            (Phase::Unprovisioned(invitation), _) => invitation,
            (Phase::Unusable, _) => return Err(Status::failed_precondition(status.error())),
            (_, None) => return Err(Status::unavailable(status.explain("the node is still starting"))),
            (_, Some(on_disk)) if on_disk == cluster => {
                return Err(Status::unavailable(status.explain("the node is returning with its state disk")));
            }
            (_, Some(other)) => {
                let message = format!("the state disk belongs to cluster {other}; `cairn node reset` wipes it");
                return Err(Status::failed_precondition(message));
            }
        };
        if !matches!(caller.who, Who::Certified { cluster: certified, .. } if certified == cluster) {
            return Err(Status::invalid_argument("the request and the caller's certificate are of different clusters"));
        }
        if let Some(join) = self.own.boot.config.join.as_ref().filter(|join| join.cluster_id != cluster) {
            let message = format!("this node's configuration names another cluster, {}", join.cluster_id);
            return Err(Status::failed_precondition(message));
        }
        Ok(Availability::Free(invitation))
    }
}
