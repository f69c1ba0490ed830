//! Tells nodes that may have lost the control planes where these are. It needs no etcd, and gives nothing secret away.

use std::convert::Infallible;
use std::net::IpAddr;

use anyhow::{Context, Result};
use cairn_api::node_client::NodeClient;
use cairn_api::{self as api, field};
use cairn_channel as channel;
use cairn_model::{Endpoint, NodeId, Record};
use futures::StreamExt;
use tokio::time::{sleep, timeout};

use super::ControlPlane;
use crate::member::Member;
use crate::ticket::{Issuer, Ticket};
use crate::{Agent, filled};

const CALLS_AT_ONCE: usize = 32;

/// After an outage, control planes may be at each other's addresses, or at new ones. Whoever answers says who it is.
pub async fn find_control_planes(agent: &Agent, member: &Member, ticket: &Ticket) -> Infallible {
    let Some(issuer) = &ticket.issuer else { return std::future::pending().await };
    let timing = agent.environment.timing;
    // Its own old address too, and those that it will correct: another control plane may have moved there.
    let remembered: Vec<_> = member.control_planes.borrow().iter().filter_map(Record::agent).collect();
    loop {
        if member.is_lost(timing) && !member.other_control_planes().is_empty() {
            let own = filled(&agent.underlay).await.address.addr();
            let request = api::AnnounceRequest { control_planes: [(member.id.to_string(), own.to_string())].into() };
            let known = member.other_control_planes().into_iter().chain(remembered.clone());
            let meet = |endpoint| async {
                if let Ok(Ok((Some(id), address))) =
                    timeout(timing.silence, announce(endpoint, member, issuer, &request)).await
                {
                    member.relocate(id, address);
                }
            };
            futures::stream::iter(agent.endpoints(known)).for_each_concurrent(CALLS_AT_ONCE, meet).await;
        }
        sleep(timing.heartbeat * 2).await;
    }
}

/// For a node that was off, or locked, while all the control planes that it knew moved or were replaced.
pub async fn call_absent_nodes(plane: &ControlPlane) -> Result<()> {
    let (absent, request) = {
        let view = plane.store.view();
        let absent = view.records.values().filter(|record| !record.healthy && record.is_settled());
        let addresses = view.control_planes().filter(|record| record.healthy && record.is_live());
        let addresses =
            addresses.filter_map(|record| Some((record.id.to_string(), record.status()?.address.to_string())));
        let absent: Vec<_> = absent.filter_map(|record| record.agent()).collect();
        (absent, api::AnnounceRequest { control_planes: addresses.collect() })
    };
    let call = |endpoint| async {
        // Most are simply off.
        let _ = timeout(plane.store.timing.silence, announce(endpoint, &plane.member, &plane.issuer, &request)).await;
    };
    futures::stream::iter(absent).for_each_concurrent(CALLS_AT_ONCE, call).await;
    Ok(())
}

/// On the attested channel, since a locked node has no other. Returns who answered, if it has an identity, and its address.
async fn announce(
    endpoint: Endpoint,
    member: &Member,
    issuer: &Issuer,
    request: &api::AnnounceRequest,
) -> Result<(Option<NodeId>, IpAddr)> {
    let (channel, verdict) = channel::dial_attested(&endpoint, &issuer.policy(), Some(&member.credentials())).await?;
    let reply = NodeClient::new(channel).announce(request.clone()).await.context("the node took no announcement")?;
    Ok((verdict.identity().map(|identity| identity.node), field("address", &reply.get_ref().address)?))
}
