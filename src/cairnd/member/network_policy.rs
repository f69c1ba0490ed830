//! Fetches this node's share of the NetworkPolicies from a control plane, and enforces it.
//!
//! It shares the session's connection where it can. It also asks other control planes, since one may serve the
//! registry while its API server is down.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use cairn_api as api;
use cairn_api::network_policy_client::NetworkPolicyClient;
use cairn_kube::network_policy::enforce;
use cairn_model::Record;
use cairn_trust::Peers;
use tokio::sync::watch::Sender;
use tokio::time::{sleep, timeout};
use tonic::transport::Channel;

use super::Link;
use crate::controller::{self, Next, Reconcile, Runner, cause_of};

struct Fetcher {
    peers: Arc<Peers>,
    link: Arc<Link>,
    /// The last that any control plane sent. They stay while none can be reached.
    rules: Sender<Option<api::NetworkRules>>,
}

pub fn start(runner: &Runner, root: PathBuf, peers: Arc<Peers>, link: Arc<Link>) {
    let round = peers.timing.round;
    let rules = Sender::default();
    let enforcer = runner.controller("network-policy").retry(round / 2, round);
    enforcer.start_with((root, rules.clone()), |(root, rules)| async move {
        let Err(error) = enforce(&root, &rules, controller::working).await;
        Err(error.context("new pods get no traffic"))
    });
    runner.controller("network-rules").retry(round, round).start(Fetcher { peers, link, rules });
}

impl Reconcile for Fetcher {
    async fn reconcile(&mut self) -> Result<Next> {
        let mut renewals = self.peers.renewals();
        let mut causes = Vec::new();
        for record in self.peers.candidates() {
            let Err(error) = tokio::select! {
                ended = self.follow(&record) => ended,
                // They may be of a restored cluster.
                _ = renewals.changed() => return Ok(Next::After(Duration::ZERO)),
            };
            causes.push(format!("{}: {}", record.name, cause_of(&error)));
        }
        bail!("new pods wait for their NetworkPolicy; {}", causes.join("; "))
    }
}

impl Fetcher {
    async fn follow(&self, record: &Record) -> Result<Infallible> {
        let alone = async {
            // The session is most likely on its way there too.
            sleep(self.peers.timing.round).await;
            self.receive(async { Ok(self.peers.dial(record).await?) }).await
        };
        let shared = tokio::select! {
            ended = alone => return ended,
            Some(shared) = self.session_with(record) => shared,
        };
        self.receive(std::future::ready(Ok(shared))).await
    }

    /// Waits until the session is with this control plane.
    async fn session_with(&self, record: &Record) -> Option<Channel> {
        let mut sessions = self.link.connection.subscribe();
        let session =
            sessions.wait_for(|session| session.as_ref().is_some_and(|(id, _)| *id == record.id)).await.ok()?;
        session.as_ref().map(|(_, channel)| channel.clone())
    }

    async fn receive(&self, dialling: impl Future<Output = Result<Channel>>) -> Result<Infallible> {
        let patience = self.peers.timing.heartbeat + self.peers.timing.etcd;
        let call = async {
            let channel = dialling.await?;
            let mut client = NetworkPolicyClient::new(channel).max_decoding_message_size(api::MAX_REPLY_BYTES);
            anyhow::Ok((client.watch_rules(api::WatchRulesRequest {}).await?.into_inner(), client))
        };
        let (mut messages, _client) = timeout(patience, call).await.context("no answer")??;
        loop {
            let message = timeout(patience, messages.message()).await.context("it fell silent")??;
            if let Some(new) = message.context("the watch ended")?.rules {
                self.rules.send_replace(Some(new));
            }
            controller::working();
        }
    }
}
