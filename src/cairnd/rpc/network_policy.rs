//! The NetworkPolicy service.

use cairn_api as api;
use cairn_api::network_policy_server::NetworkPolicy;
use cairn_channel::{Principal, Who};
use cairn_os::tasks::filled;
use cairn_registry::membership;
use tokio::time::{MissedTickBehavior, interval, timeout};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Status};

use super::{Reply, Target, framed, open};

#[tonic::async_trait]
impl NetworkPolicy for Target {
    type WatchRulesStream = framed::Stream<api::WatchRulesResponse>;

    async fn watch_rules(&self, request: Request<api::WatchRulesRequest>) -> Reply<Self::WatchRulesStream> {
        let (plane, (caller, _)) = (self.plane()?, open(request)?);
        // The certificate alone says whose rules they are.
        let Who::Certified { principal: Principal::Node { id, .. }, .. } = caller.who else {
            return Err(Status::permission_denied("only a node has pods"));
        };
        let node = plane.store.live(id).await?.ok_or_else(|| membership::unknown(id))?.name.clone();
        let not_current = || Status::unavailable("this control plane cannot follow its API server; ask another");
        timeout(plane.store.timing.etcd, filled(&plane.network_rules)).await.map_err(|_| not_current())?;

        // There is no queue: a slow node gets the latest rules, and none of those in between.
        let mut sent = None;
        let changes = WatchStream::new(plane.network_rules.subscribe()).filter_map(move |published| {
            let Some(published) = published else { return Some(Err(not_current())) };
            let rules = published.node(node.as_str());
            sent.replace(rules.clone()).is_none_or(|sent| sent != rules).then(|| Ok(rules.message()))
        });
        // While nothing changes, each heartbeat brings a message without rules.
        let mut heartbeats = interval(plane.store.timing.heartbeat);
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let rules = changes.timeout_repeating(heartbeats).map(|change| change.ok().transpose());
        Ok(framed::reply(Box::pin(rules.map(|rules| Ok(api::frame(&api::WatchRulesResponse { rules: rules? }))))))
    }
}
