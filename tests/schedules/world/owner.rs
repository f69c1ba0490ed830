//! The owner's keys and workspace, and the calls that the commands of `cairn` make.

use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use cairn_api as api;
use cairn_attest::Policy;
use cairn_channel::{Caller, ClusterCa, Principal, Via};
use cairn_model::{
    Approval, ClusterFile, ClusterId, ClusterSecrets, Level, NodeId, Operator, Role, Secret, SigningKey,
};
use cairn_registry::{Timing, View, Writes, membership, now, operators};
use cairn_trust::{CallError, Node};
use tokio::time::sleep;
use tonic::Status;

use super::agent::Agent;
use super::ledger::Subject;
use super::{FOUNDER, World, guest, machine};

static POLICY: LazyLock<Policy> = LazyLock::new(guest::policy);

pub struct Owner {
    pub key: SigningKey,
    pub secrets: ClusterSecrets,
    generation: u32,
    workspace: Mutex<Workspace>,
}

#[derive(Default)]
pub struct Workspace {
    pub is_founded: bool,
    pub admins: Vec<Operator>,
    /// The revocation counter, as control planes have told it.
    counter: u64,
    /// The revision of etcd up to which that counter must cover the revocations.
    pub heard: i64,
}

type Outcome = Result<(), CallError>;

impl Owner {
    pub fn new(generation: u32) -> Self {
        Self { key: SigningKey::random(), secrets: ClusterSecrets::random(), generation, workspace: Mutex::default() }
    }

    pub fn cluster(&self) -> ClusterId {
        self.secrets.cluster_id()
    }

    pub fn workspace(&self) -> MutexGuard<'_, Workspace> {
        self.workspace.lock().unwrap()
    }

    pub fn ca(&self, generation: u32) -> ClusterCa {
        ClusterCa::certify(&self.key, &self.secrets, generation).unwrap()
    }

    pub fn init_request(&self) -> api::InitRequest {
        let file = format!("name = 'schedule'\nkubernetes.version = '{}'", guest::kubernetes().version);
        let spec = ClusterFile::parse(file.as_bytes()).unwrap().into_spec(&machine::endpoint(FOUNDER).host);
        let ca = self.ca(self.generation).certificate().to_vec();
        let secrets = api::ClusterSecrets::new(&self.secrets, ca, &POLICY);
        api::InitRequest { spec: Some((&spec).into()), secrets: Some(secrets), restore: None }
    }

    pub fn disk_key(&self, id: NodeId) -> Secret {
        self.secrets.disk_key(id)
    }
}

impl World {
    pub fn as_owner(&self) -> Caller {
        self.certified(Via::Attested, Principal::Owner)
    }

    /// The owner's signature, which the ledger must know of.
    pub fn approve(&self, id: NodeId, role: Role) -> Approval {
        if role == Role::ControlPlane {
            self.ledger().appointed.insert(id);
        }
        Approval::sign(&self.owner.key, self.owner.cluster(), id, role)
    }

    pub fn activate_request(&self, id: NodeId, role: Role) -> api::ActivateRequest {
        api::ActivateRequest {
            cluster_id: self.owner.cluster().to_string(),
            endpoints: self.control_planes().iter().map(|(number, _)| machine::endpoint(*number).to_string()).collect(),
            approval: Some((&self.approve(id, role)).into()),
        }
    }

    /// `cairn init`, which is run again until it finds the registry in service.
    pub async fn init(self: Arc<Self>) -> Outcome {
        let reply = self.command(FOUNDER, "/cairn.v1.Node/Init", |world, _, node| async move {
            if node.observer().identity().is_none() {
                world.ledger().note_founder(FOUNDER, node.id());
            }
            node.init(&world.as_owner(), world.owner.init_request()).await.map(drop)
        });
        reply.await
    }

    /// `cairn node add`.
    pub async fn add(self: Arc<Self>, number: u8) -> Outcome {
        let reply = self.command(number, "/cairn.v1.Node/Activate", move |world, _, node| async move {
            node.activate(&world.as_owner(), world.activate_request(node.id(), world.machine(number).role))
        });
        reply.await
    }

    /// `cairn recover`: it unlocks a control plane that was not removed, and tells any node where the others are.
    pub async fn recover(self: Arc<Self>, number: u8) -> Outcome {
        let reply = self.command(number, "/cairn.v1.Node/Recover", move |world, _, node| async move {
            let locked = node.observer().identity().filter(|_| node.observer().is_locked());
            let id = locked.filter(|identity| identity.role == Role::ControlPlane).map(|identity| identity.node);
            if let Some(id) = id.filter(|id| !world.ledger().is_revoked(Subject::Node(*id))) {
                let Workspace { counter, heard, .. } = *world.owner.workspace();
                world.ledger().offer_key(number, heard);
                node.recover(api::DiskKey { revocations: counter, ..(&world.owner.disk_key(id)).into() })?;
                world.ledger().count("disk keys given by the owner");
            }
            let place = |(number, id): (u8, NodeId)| (id.to_string(), machine::address(number).addr().to_string());
            let control_planes = world.control_planes().into_iter().map(place).collect();
            node.announce(&world.as_owner(), api::AnnounceRequest { control_planes }).map(drop)
        });
        reply.await
    }

    /// `cairn node reset`, of a machine that is no member any more.
    pub async fn reset(self: Arc<Self>, number: u8) -> Outcome {
        let reply = self.command(number, "/cairn.v1.Node/Reset", move |world, _, node| async move {
            if !world.needs_reset(number) {
                return Ok(());
            }
            world.ledger().count("resets");
            node.reset().await
        });
        reply.await
    }

    /// `cairn status`: the workspace takes a control plane's counter, or gives it a higher one.
    pub async fn status(self: Arc<Self>, via: u8) -> Outcome {
        let reply = self.command(via, "/cairn.v1.Registry/GetCluster", move |world, agent, node| async move {
            let Workspace { counter, heard, .. } = *world.owner.workspace();
            let theirs = node.revocation_counter().ok_or_else(|| Status::unavailable("it has no registry"))?;
            if theirs < counter {
                node.recover(api::DiskKey { revocations: counter, ..Default::default() })?;
                agent.process.spawn(world.clone().note_warned(via, heard));
            }
            Ok((theirs, world.ledger().knowledge(via).most()))
        });
        let (counter, heard) = reply.await?;
        self.keep_counter(counter, heard);
        Ok(())
    }

    /// `cairn node remove`, by the owner or an admin.
    pub async fn remove(self: Arc<Self>, via: u8, by: Principal, id: NodeId) -> Outcome {
        self.ledger().dismissed.insert(id);
        let remove = move |view: &View, writes: &mut Writes| membership::remove(id, now(), view, writes);
        self.change(via, by, "/cairn.v1.Registry/RemoveNode", Subject::Node(id), remove).await
    }

    pub async fn remove_member(self: &Arc<Self>, number: u8) {
        let id = self.ledger().member_on(number).unwrap();
        self.clone().remove(FOUNDER, Principal::Owner, id).await.unwrap();
    }

    /// `cairn operator add`.
    pub async fn add_admin(self: Arc<Self>, via: u8) -> Outcome {
        let admin = Operator {
            id: SigningKey::random().public().operator_id(),
            name: format!("admin-{}", self.ledger().history.len()).parse().unwrap(),
            level: Level::Admin,
            expires: i64::MAX,
            revoked: false,
        };
        let new = admin.clone();
        let add = move |view: &View, writes: &mut Writes| operators::add(&new, now(), view, writes);
        self.change(via, Principal::Owner, "/cairn.v1.Operators/AddOperator", Subject::Operator(admin.id), add).await?;
        self.owner.workspace().admins.push(admin);
        Ok(())
    }

    /// `cairn operator revoke`.
    pub async fn revoke(self: Arc<Self>, via: u8, admin: Operator) -> Outcome {
        let subject = Subject::Operator(admin.id);
        let revoke = move |view: &View, writes: &mut Writes| operators::revoke(&admin.name, view, writes);
        self.change(via, Principal::Owner, "/cairn.v1.Operators/RevokeOperator", subject, revoke).await
    }

    async fn command<T: Send + 'static, F: Future<Output = Result<T, Status>> + Send + 'static>(
        self: &Arc<Self>,
        number: u8,
        rpc: &'static str,
        handler: impl FnOnce(Arc<Self>, Arc<Agent>, Node) -> F + Send + 'static,
    ) -> Result<T, CallError> {
        let (world, to) = (self.clone(), machine::endpoint(number));
        let reply = self.call(None, &to, move |agent, node| async move {
            node.authorize(rpc, &world.as_owner()).await?;
            Ok(handler(world, agent, node).await?)
        });
        reply.await
    }

    /// A change to the registry. Only the owner's reply has the revocation counter.
    async fn change(
        self: &Arc<Self>,
        via: u8,
        by: Principal,
        rpc: &'static str,
        subject: Subject,
        decide: impl Fn(&View, &mut Writes) -> Result<(), Status> + Send + Sync + 'static,
    ) -> Outcome {
        let (world, to) = (self.clone(), machine::endpoint(via));
        let reply = self.call(None, &to, move |_, node| async move {
            node.authorize(rpc, &world.certified(Via::Mutual, by)).await?;
            let (authority, before) = (node.authority()?, world.etcd.revision());
            authority.store.transact(None, decide).await?;
            authority.settle_revocations().await.map_err(api::internal)?;
            let own = world.ledger().revoked_at(subject).unwrap_or_default();
            Ok((node.revocation_counter().unwrap(), before.max(own).min(world.etcd.revision())))
        });
        let (counter, heard) = reply.await?;
        if by == Principal::Owner {
            self.keep_counter(counter, heard);
        }
        Ok(())
    }

    fn keep_counter(&self, counter: u64, heard: i64) {
        let mut workspace = self.owner.workspace();
        workspace.counter = workspace.counter.max(counter);
        workspace.heard = workspace.heard.max(heard);
    }

    /// The store acts on a floor at its next check for quorum, which may take two of etcd's time-outs.
    async fn note_warned(self: Arc<Self>, number: u8, revision: i64) {
        let timing = Timing::default();
        sleep(2 * (timing.round + timing.etcd)).await;
        self.ledger().warn(number, revision);
        self.ledger().count("control planes told by the owner that they are behind");
    }
}
