//! The NetworkPolicy service.

use std::sync::Arc;
use std::time::Duration;

use cairn_api as api;
use cairn_api::network_policy_server::NetworkPolicy;
use cairn_channel::{Principal, Who};
use cairn_kube::network_policy::{NodeRules, Resolved};
use cairn_model::NodeName;
use cairn_os::tasks::filled;
use cairn_registry::membership;
use futures::stream::{self, StreamExt};
use tokio::sync::watch::Receiver;
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use super::{Target, framed, open};

#[tonic::async_trait]
impl NetworkPolicy for Target {
    type WatchRulesStream = framed::Stream<api::WatchRulesResponse>;

    async fn watch_rules(
        &self,
        request: Request<api::WatchRulesRequest>,
    ) -> Result<Response<Self::WatchRulesStream>, Status> {
        let (plane, (caller, _)) = (self.plane()?, open(request)?);
        // The certificate alone says whose rules they are.
        let Who::Certified { principal: Principal::Node { id, .. }, .. } = caller.who else {
            return Err(Status::permission_denied("only a node has pods"));
        };
        let node = plane.store.live(id).await?.ok_or_else(|| membership::unknown(id))?.name.clone();
        timeout(plane.store.timing.etcd, filled(&plane.network_rules)).await.map_err(|_| not_current())?;
        let heartbeat = plane.store.timing.heartbeat;
        let follower = Follower { published: plane.network_rules.subscribe(), node, sent: None, heartbeat };
        let messages = stream::try_unfold(follower, |mut follower| async move {
            follower.next().await.map(|message| Some((api::frame(&message), follower)))
        });
        Ok(framed::reply(messages.boxed()))
    }
}

/// It has no queue: a slow node gets the latest rules, and none of those in between.
struct Follower {
    published: Receiver<Option<Arc<Resolved>>>,
    node: NodeName,
    sent: Option<Arc<NodeRules>>,
    heartbeat: Duration,
}

impl Follower {
    async fn next(&mut self) -> Result<api::WatchRulesResponse, Status> {
        let rules = timeout(self.heartbeat, self.change()).await.ok().transpose()?;
        Ok(api::WatchRulesResponse { rules })
    }

    async fn change(&mut self) -> Result<api::NetworkRules, Status> {
        loop {
            let rules = self.published.borrow_and_update().as_ref().ok_or_else(not_current)?.node(self.node.as_str());
            if self.sent.replace(rules.clone()).is_none_or(|sent| sent != rules) {
                return Ok(rules.message());
            }
            self.published.changed().await.map_err(|_| not_current())?;
        }
    }
}

fn not_current() -> Status {
    Status::unavailable("this control plane cannot follow its API server; ask another")
}
