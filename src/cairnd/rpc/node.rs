//! The service that every node has.

use std::collections::BTreeSet;
use std::io;

use cairn_api::{self as api, NodeState, field, init_event, node_server};
use cairn_model::{BootId, Digest, Invalid, Record, Role};
use cairn_registry::backup::Snapshot;
use cairn_trust::{Event, Exit, Step};
use futures::stream::{self, StreamExt, TryStreamExt};
use tokio::time::timeout;
use tokio_util::io::StreamReader;
use tonic::{Request, Response, Status, Streaming};

use super::{Replies, Reply, Target, audit, finish, open};

const ETCD_FILE: &str = "var/lib/etcd/member/snap/db";

#[tonic::async_trait]
impl node_server::Node for Target {
    type InitStream = Replies<api::InitEvent>;
    type ActivateStream = Replies<api::Progress>;
    type BackupStream = Replies<api::BackupPart>;

    async fn init(&self, request: Request<api::InitRequest>) -> Reply<Self::InitStream> {
        let (caller, request) = open(request)?;
        let progress = self.follow();
        let node = self.node.clone();
        let result = node.init(&caller, request).await?;
        let events = progress.and_then(move |progress| {
            let (node, who, result) = (node.clone(), caller.who.clone(), result.clone());
            async move {
                // Only for a member is the registry there, which says what kind of kubeconfig counts.
                let event = match progress.member {
                    true => init_event::Event::Result(api::InitResult {
                        kubeconfig: node.first_kubeconfig(&who).await?,
                        ..result
                    }),
                    false => init_event::Event::Progress(progress),
                };
                Ok(api::InitEvent { event: Some(event) })
            }
        });
        Ok(Response::new(events.boxed()))
    }

    async fn activate(&self, request: Request<api::ActivateRequest>) -> Reply<Self::ActivateStream> {
        let (caller, request) = open(request)?;
        if let Some(Ok(role)) = request.approval.as_ref().map(|approval| Role::try_from(approval.role())) {
            audit::about(format!("{role} {}", self.node.id()));
        }
        let progress = self.follow();
        self.node.activate(&caller, request)?;
        Ok(Response::new(progress))
    }

    async fn backup(&self, _: Request<api::BackupRequest>) -> Reply<Self::BackupStream> {
        let (header, etcd) = self.node.begin_backup()?;
        let snapshot = Snapshot::take(etcd, self.site.environment.root.join(ETCD_FILE)).await?;
        tracing::info!("giving the owner a backup of revision {}", snapshot.revision);
        let header = api::BackupHeader { revision: snapshot.revision, quorum: snapshot.quorum, ..header };
        let first = api::BackupPart { header: Some(header), ..Default::default() };
        Ok(Response::new(stream::iter([Ok(first)]).chain(snapshot.into_parts()).boxed()))
    }

    async fn restore(&self, request: Request<Streaming<api::RestoreRequest>>) -> Reply<api::RestoreResponse> {
        let mut requests = request.into_inner();
        let first = timeout(self.site.environment.timing.silence, requests.message()).await;
        let first = first.map_err(|_| Status::unavailable("the backup's data did not come"))??.unwrap_or_default();
        let backup: Digest = field("backup", &first.backup)?;
        if self.node.bundle().is_none_or(|bundle| bundle.backup != Some(backup)) {
            return Err(Status::failed_precondition("no Init has told this node to take this backup"));
        }
        self.running.restore.take_data(&*self.node.member()?, first, requests).await?;
        Ok(Response::new(api::RestoreResponse {}))
    }

    async fn recover(&self, request: Request<api::DiskKey>) -> Reply<api::RecoverResponse> {
        self.node.recover(request.into_inner())?;
        Ok(Response::new(api::RecoverResponse {}))
    }

    async fn announce(&self, request: Request<api::AnnounceRequest>) -> Reply<api::AnnounceResponse> {
        let (caller, request) = open(request)?;
        self.node.announce(&caller, request).map(Response::new)
    }

    async fn describe(&self, _: Request<api::DescribeRequest>) -> Reply<api::Description> {
        Ok(Response::new(self.node.describe()))
    }

    async fn reboot(&self, request: Request<api::PowerRequest>) -> Reply<api::PowerResponse> {
        if self.is_for_this_boot(request.get_ref())? {
            self.site.shutdown.request(Exit::Reboot);
        }
        Ok(Response::new(api::PowerResponse {}))
    }

    async fn reset(&self, request: Request<api::PowerRequest>) -> Reply<api::PowerResponse> {
        if self.is_for_this_boot(request.get_ref())? {
            finish(self.node.clone().reset()).await?;
        }
        Ok(Response::new(api::PowerResponse {}))
    }

    async fn load_image(&self, request: Request<Streaming<api::LoadImageRequest>>) -> Reply<api::LoadImageResponse> {
        self.check_member()?;
        let chunks = request.into_inner().map_ok(|part| io::Cursor::new(part.chunk)).map_err(io::Error::other);
        let imported = self.site.machine.import_image(Box::pin(StreamReader::new(chunks))).await;
        let loaded = imported.map_err(|error| Status::aborted(format!("the archive was not imported: {error:#}")))?;
        let by_digest = loaded.iter().map(|image| image.by_digest()).collect();
        let digests: BTreeSet<&str> = loaded.iter().map(|image| image.digest.as_str()).collect();
        let images: Vec<String> = loaded.iter().map(|image| image.name.clone()).collect();
        // The digests first, since a long subject is cut.
        audit::about(format!("{} as {}", Vec::from_iter(digests).join(" "), images.join(" ")));
        Ok(Response::new(api::LoadImageResponse { images, by_digest }))
    }

    async fn unload_image(&self, request: Request<api::UnloadImageRequest>) -> Reply<api::UnloadImageResponse> {
        self.check_member()?;
        let image = request.into_inner().image;
        audit::about(format!("{image:.400}"));
        let unloaded = self.site.machine.unload_image(&image).await;
        let loaded = unloaded.map_err(|error| Status::aborted(format!("the image was not deleted: {error:#}")))?;
        Ok(Response::new(api::UnloadImageResponse { loaded }))
    }

    async fn refresh_peers(&self, _: Request<api::RefreshPeersRequest>) -> Reply<api::RefreshPeersResponse> {
        let peers = self.node.observer().peers().ok_or_else(not_a_member)?;
        let mut node_cache = peers.node_cache.subscribe();
        self.running.link.refresh.notify_one();
        if timeout(self.site.environment.timing.silence, node_cache.changed()).await.is_err() {
            return Err(Status::unavailable("this node reaches no control plane"));
        }
        let is_peer = |record: &&Record| record.is_live() && !record.is_isolated() && record.id != peers.id;
        let count = node_cache.borrow().values().filter(is_peer).count();
        Ok(Response::new(api::RefreshPeersResponse { peers: count.try_into().unwrap_or(u32::MAX) }))
    }
}

impl Target {
    /// The node's steps, up to membership or the next failure.
    fn follow(&self) -> Replies<api::Progress> {
        let start = Some((self.site.status.follow(), self.node.observer()));
        let replies = stream::unfold(start, async |state| {
            let (mut events, node) = state?;
            let event = events.next().await?;
            let name = node.name().map(|name| name.to_string()).unwrap_or_default();
            Some(match event {
                Event::Step(Step { text, wants_backup }) => {
                    (Ok(api::Progress { step: text, name, member: false, wants_backup }), Some((events, node)))
                }
                Event::Member => (Ok(api::Progress { name, member: true, ..Default::default() }), None),
                Event::Failed(cause) => (Err(Status::aborted(cause)), None),
            })
        });
        replies.boxed()
    }

    fn is_for_this_boot(&self, request: &api::PowerRequest) -> Result<bool, Invalid> {
        Ok(field::<BootId>("boot_id", &request.boot_id)? == self.node.boot_id)
    }

    fn check_member(&self) -> Result<(), Status> {
        if self.site.status.state() == NodeState::Member { Ok(()) } else { Err(not_a_member()) }
    }
}

fn not_a_member() -> Status {
    Status::failed_precondition("this node is not a member of a cluster yet")
}
