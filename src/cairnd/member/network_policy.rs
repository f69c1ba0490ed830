//! Fetches this node's share of the NetworkPolicies from a control plane, and enforces it.
//!
//! It shares the session's connection where it can. It also asks other control planes, since one may serve the
//! registry while its API server is down.

use std::convert::Infallible;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use cairn_api as api;
use cairn_api::network_policy_client::NetworkPolicyClient;
use cairn_channel::{self as channel, Expect};
use cairn_kube::network_policy::enforce;
use cairn_model::{Record, ports};
use tokio::sync::watch::Sender;
use tokio::time::{sleep, timeout};
use tonic::Status;
use tonic::transport::Channel;

use super::{Member, session};
use crate::Agent;

/// The last that any control plane sent. They stay while none can be reached.
type Rules = Sender<Option<api::NetworkRules>>;

pub async fn run(agent: Arc<Agent>, member: Arc<Member>) -> Infallible {
    let rules = Rules::default();
    tokio::select! {
        never = enforce(&agent.environment.root, &rules) => never,
        never = fetch(&agent, &member, &rules) => never,
    }
}

async fn fetch(agent: &Agent, member: &Member, rules: &Rules) -> Infallible {
    let (timing, mut credentials) = (agent.environment.timing, member.credentials.subscribe());
    let mut has_told = false;
    loop {
        for record in session::candidates(member) {
            let received = rules.subscribe();
            let Err(error) = tokio::select! {
                ended = follow(agent, member, &record, rules) => ended,
                // They may be of a restored cluster.
                _ = credentials.changed() => break,
            };
            // Once for each outage.
            if !std::mem::replace(&mut has_told, true) || received.has_changed().unwrap_or_default() {
                let cause = error.downcast_ref::<Status>().map_or_else(|| format!("{error:#}"), api::explain);
                tracing::info!("new pods wait for their NetworkPolicy: {}: {cause}", record.name);
            }
        }
        sleep(timing.round).await;
    }
}

async fn follow(agent: &Agent, member: &Member, record: &Record, rules: &Rules) -> Result<Infallible> {
    let endpoint = match record.id == member.id {
        true => SocketAddr::from((Ipv4Addr::LOCALHOST, ports::AGENT)).into(),
        false => record.agent().context("it has no address")?,
    };
    let alone = async {
        // The session is most likely on its way there too.
        sleep(agent.environment.timing.round).await;
        let credentials = member.credentials();
        receive(
            agent,
            async { Ok(channel::dial_member(&endpoint, &credentials, Expect::Node(record.id)).await?) },
            rules,
        )
        .await
    };
    let shared = tokio::select! {
        ended = alone => return ended,
        Some(shared) = session_with(member, record) => shared,
    };
    receive(agent, std::future::ready(Ok(shared)), rules).await
}

/// Waits until the session is with this control plane.
async fn session_with(member: &Member, record: &Record) -> Option<Channel> {
    let mut sessions = member.session.subscribe();
    let session = sessions.wait_for(|session| session.as_ref().is_some_and(|(id, _)| *id == record.id)).await.ok()?;
    session.as_ref().map(|(_, channel)| channel.clone())
}

async fn receive(agent: &Agent, dialling: impl Future<Output = Result<Channel>>, rules: &Rules) -> Result<Infallible> {
    let patience = agent.environment.timing.heartbeat + agent.environment.timing.etcd;
    let call = async {
        let channel = dialling.await?;
        let mut client = NetworkPolicyClient::new(channel).max_decoding_message_size(api::MAX_REPLY_BYTES);
        anyhow::Ok((client.watch_rules(api::WatchRulesRequest {}).await?.into_inner(), client))
    };
    let (mut messages, _client) = timeout(patience, call).await.context("no answer")??;
    loop {
        let message = timeout(patience, messages.message()).await.context("it fell silent")??;
        if let Some(new) = message.context("the watch ended")?.rules {
            rules.send_replace(Some(new));
        }
    }
}
