//! The service that every node has.

use std::io;
use std::sync::Arc;

use cairn_api::{self as api, field, fields, init_event, node_server, required};
use cairn_channel::{Caller, Who};
use cairn_kube::pki::Pki;
use cairn_model::{Approval, ClusterId, Digest, JoinConfig, Role};
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use tokio::time::timeout;
use tokio_util::io::StreamReader;
use tonic::{Request, Response, Status, Streaming};

use super::operators::first_kubeconfig;
use super::{audit, backup, lifecycle, open, status_of};
use crate::control_plane::restore::WANTS_BACKUP;
use crate::joining::Invitation;
use crate::status::{Event, REMOVED, State};
use crate::ticket::Issuer;
use crate::{Agent, Claim, founding};

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

pub struct NodeService(pub Arc<Agent>);

#[tonic::async_trait]
impl node_server::Node for NodeService {
    type InitStream = Replies<api::InitEvent>;
    type ActivateStream = Replies<api::Progress>;
    type BackupStream = Replies<api::BackupPart>;

    async fn init(&self, request: Request<api::InitRequest>) -> Result<Response<Self::InitStream>, Status> {
        let (agent, (caller, request)) = (&self.0, open(request)?);
        let (spec, restore) = (required("spec", request.spec)?, request.restore.as_ref());
        let (pki, backup) = match restore {
            Some(plan) => (required("pki", plan.pki.clone())?, Some(field::<Digest>("backup", &plan.backup)?)),
            None => (Pki::generate().map_err(status_of)?, None),
        };
        let asked = Issuer::new(agent.config.owner_key, spec, request.secrets, pki)?;
        // An Init that a power cut interrupted goes on with the same command.
        if let Some(header) = agent.header.get()
            && let identity = header.deed.identity
            && (identity.cluster, identity.role) == (asked.secrets.cluster_id(), Role::ControlPlane)
        {
            if header.deed.generation() != asked.generation() {
                let message = "the state disk is of another generation of this cluster; `cairn node reset` wipes it";
                return Err(Status::failed_precondition(message));
            }
            // The owner sends this only while its cluster has no member, and so nothing to revoke.
            lifecycle::unlock(agent, header, &asked.secrets.disk_key(identity.node), 0)?;
        }
        let progress = self.follow();
        let claim = match self.check_state(&caller, asked.secrets.cluster_id())? {
            Some(claim) => claim,
            None => {
                let ticket = founding::first_ticket(agent, &asked, restore).await.map_err(status_of)?;
                agent.claim(ticket, Some(caller.connection))
            }
        };

        let ticket = &claim.ticket;
        let held = ticket.issuer.as_ref().filter(|_| ticket.founds_cluster());
        let held = held.filter(|held| held.secrets.cluster_id() == asked.secrets.cluster_id());
        let same_restore = |held: &&Arc<Issuer>| (ticket.backup, held.generation()) == (backup, asked.generation());
        let held = held.filter(|held| backup.is_none() || same_restore(held));
        let held = held.ok_or_else(|| already(&claim))?;
        let current = agent.member.get().map_or_else(|| Arc::new(held.spec.clone()), |member| member.spec());
        let is_same_spec = held.spec == asked.spec || *current == asked.spec;
        if !is_same_spec || ![&held.given_policy, &held.policy()].contains(&&asked.given_policy) {
            return Err(Status::failed_precondition(
                "this cluster was initialised with another cluster.toml or policy; restore them to resume",
            ));
        }
        let result = api::InitResult {
            cluster_id: ticket.identity().cluster.to_string(),
            owner_id: ticket.identity().owner.to_string(),
            name: ticket.record.name.to_string(),
            kubeconfig: String::new(),
        };
        let agent = agent.clone();
        let events = progress.map(move |progress| {
            let event = match progress? {
                // Only now is the registry there, which says what kind of kubeconfig counts.
                api::Progress { member: true, .. } => init_event::Event::Result(api::InitResult {
                    kubeconfig: first_kubeconfig(&agent)?,
                    ..result.clone()
                }),
                progress => init_event::Event::Progress(progress),
            };
            Ok(api::InitEvent { event: Some(event) })
        });
        Ok(Response::new(events.boxed()))
    }

    async fn activate(&self, request: Request<api::ActivateRequest>) -> Result<Response<Self::ActivateStream>, Status> {
        let (agent, (caller, request)) = (&self.0, open(request)?);
        let cluster_id = field("cluster_id", &request.cluster_id)?;
        let cluster = JoinConfig { cluster_id, endpoints: fields("endpoints", &request.endpoints)?, tag: None };
        cluster.check()?;
        let approval: Approval = required("approval", request.approval)?;
        if !approval.holds(&agent.config.owner_key, cluster_id, agent.keys.id()) {
            return Err(Status::invalid_argument("the approval is not the owner's for this node, cluster and role"));
        }
        audit::about(format!("{} {}", approval.role, agent.keys.id()));
        agent.hint(cluster.endpoints.clone());
        let (role, progress) = (approval.role, self.follow());
        match self.check_state(&caller, cluster_id)? {
            Some(claim) if claim.ticket.role != role => return Err(already(&claim)),
            Some(_) => {}
            None => drop(agent.invitation.send_replace(Some(Invitation { cluster, approval: Some(approval) }))),
        }
        Ok(Response::new(progress))
    }

    async fn backup(&self, _: Request<api::BackupRequest>) -> Reply<Self::BackupStream> {
        backup::backup(&self.0).await.map(Response::new)
    }

    async fn restore(&self, request: Request<Streaming<api::RestoreRequest>>) -> Reply<api::RestoreResponse> {
        backup::restore(&self.0, request.into_inner()).await.map(|()| Response::new(api::RestoreResponse {}))
    }

    async fn recover(&self, request: Request<api::DiskKey>) -> Reply<api::RecoverResponse> {
        lifecycle::recover(&self.0, request.into_inner()).map(|()| Response::new(api::RecoverResponse {}))
    }

    async fn announce(&self, request: Request<api::AnnounceRequest>) -> Reply<api::AnnounceResponse> {
        let (caller, request) = open(request)?;
        lifecycle::announce(&self.0, &caller, request).map(Response::new)
    }

    async fn describe(&self, _: Request<api::DescribeRequest>) -> Reply<api::Description> {
        Ok(Response::new(lifecycle::describe(&self.0)))
    }

    async fn reboot(&self, request: Request<api::PowerRequest>) -> Reply<api::PowerResponse> {
        lifecycle::reboot(&self.0, request.get_ref()).map(|()| Response::new(api::PowerResponse {}))
    }

    async fn reset(&self, request: Request<api::PowerRequest>) -> Reply<api::PowerResponse> {
        lifecycle::reset(&self.0, request.get_ref()).await.map(|()| Response::new(api::PowerResponse {}))
    }

    async fn load_image(
        &self,
        request: Request<Streaming<api::LoadImageRequest>>,
    ) -> Result<Response<api::LoadImageResponse>, Status> {
        if self.0.status.state() != State::Member {
            return Err(not_a_member());
        }
        let chunks = request.into_inner().map_ok(|part| io::Cursor::new(part.chunk)).map_err(io::Error::other);
        let imported = self.0.machine.import_image(Box::pin(StreamReader::new(chunks))).await;
        let images = imported.map_err(|error| Status::aborted(format!("the archive was not imported: {error:#}")))?;
        Ok(Response::new(api::LoadImageResponse { images }))
    }

    async fn unload_image(&self, request: Request<api::UnloadImageRequest>) -> Reply<api::UnloadImageResponse> {
        if self.0.status.state() != State::Member {
            return Err(not_a_member());
        }
        let image = request.into_inner().image;
        audit::about(format!("{image:.400}"));
        let unloaded = self.0.machine.unload_image(&image).await;
        let loaded = unloaded.map_err(|error| Status::aborted(format!("the image was not deleted: {error:#}")))?;
        Ok(Response::new(api::UnloadImageResponse { loaded }))
    }

    async fn refresh_peers(
        &self,
        _: Request<api::RefreshPeersRequest>,
    ) -> Result<Response<api::RefreshPeersResponse>, Status> {
        let member = self.0.member.get().ok_or_else(not_a_member)?;
        let mut roster = member.roster.subscribe();
        member.refresh.notify_one();
        if timeout(self.0.environment.timing.silence, roster.changed()).await.is_err() {
            return Err(Status::unavailable("this node reaches no control plane"));
        }
        let peers = roster
            .borrow()
            .values()
            .filter(|record| record.is_live() && !record.is_isolated() && record.id != member.id)
            .count();
        Ok(Response::new(api::RefreshPeersResponse { peers: peers.try_into().unwrap_or(u32::MAX) }))
    }
}

impl NodeService {
    /// Checks that the node may become part of `cluster`, or is so already. Returns its claim in that case.
    fn check_state(&self, caller: &Caller, cluster: ClusterId) -> Result<Option<Arc<Claim>>, Status> {
        let agent = &self.0;
        if agent.status.state() == State::Removed {
            return Err(Status::failed_precondition(REMOVED));
        }
        if let Some(claim) = agent.claimed() {
            return if claim.ticket.credentials.cluster() == cluster { Ok(Some(claim)) } else { Err(already(&claim)) };
        }
        let on_disk = agent.deed.borrow().as_ref().map(|deed| deed.identity.cluster);
        match (agent.status.state(), on_disk) {
            (State::Pristine, _) => {}
            (State::Locked, None) => return Err(Status::failed_precondition(agent.status.error())),
            (_, None) => return Err(Status::unavailable(agent.status.explain("the node is still starting"))),
            (_, Some(on_disk)) if on_disk == cluster => {
                return Err(Status::unavailable(agent.status.explain("the node is returning with its state disk")));
            }
            (_, Some(other)) => {
                let message = format!("the state disk belongs to cluster {other}; `cairn node reset` wipes it");
                return Err(Status::failed_precondition(message));
            }
        }
        if !matches!(caller.who, Who::Certified { cluster: certified, .. } if certified == cluster) {
            return Err(Status::invalid_argument("the request and the caller's certificate are of different clusters"));
        }
        if let Some(join) = agent.config.join.as_ref().filter(|join| join.cluster_id != cluster) {
            let message = format!("this node's configuration names another cluster, {}", join.cluster_id);
            return Err(Status::failed_precondition(message));
        }
        Ok(None)
    }

    /// The node's steps, up to membership or the next failure.
    fn follow(&self) -> Replies<api::Progress> {
        let start = Some((self.0.status.follow(), self.0.clone()));
        let replies = futures::stream::unfold(start, async |state| {
            let (mut events, agent) = state?;
            let event = events.next().await?;
            let name = agent.name().map(|name| name.to_string()).unwrap_or_default();
            Some(match event {
                Event::Step(step) => {
                    let wants_backup = step == WANTS_BACKUP;
                    (Ok(api::Progress { step, name, member: false, wants_backup }), Some((events, agent)))
                }
                Event::Member => (Ok(api::Progress { name, member: true, ..Default::default() }), None),
                Event::Failed(cause) => (Err(Status::aborted(cause)), None),
            })
        });
        replies.boxed()
    }
}

fn already(claim: &Claim) -> Status {
    let (ticket, cluster) = (&claim.ticket, claim.ticket.credentials.cluster());
    Status::failed_precondition(format!("this node is already a {} of {} ({cluster})", ticket.role, ticket.spec.name))
}

fn not_a_member() -> Status {
    Status::failed_precondition("this node is not a member of a cluster yet")
}
