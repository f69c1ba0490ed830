//! Join, from the node's side: asks the control planes for a ticket until one gives it.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cairn_api as api;
use cairn_api::registry_client::RegistryClient;
use cairn_channel::{self as channel, Unreachable};
use cairn_model::{Approval, Endpoint, JoinConfig, Role};
use tokio::time::sleep;

use super::ticket::Ticket;
use super::{Agent, calling, cloud, filled, needed_hosts};

const FIRST_RETRY: Duration = Duration::from_millis(500);
/// Each try costs a quote, and the control plane a verification.
const LAST_RETRY: Duration = Duration::from_secs(15);
/// A control plane holds the call for a while, in case an approval comes.
const CALL_LIMIT: Duration = Duration::from_secs(420);

#[derive(Clone)]
pub struct Invitation {
    pub cluster: JoinConfig,
    /// Without it, the node can become only a worker.
    pub approval: Option<Approval>,
}

pub async fn obtain_ticket(agent: &Agent) -> Ticket {
    let mut changes = agent.invitation.subscribe();
    loop {
        changes.mark_unchanged();
        let invitation = filled(&agent.invitation).await;
        tokio::select! {
            biased;
            _ = changes.changed() => {}
            ticket = keep_asking(agent, &invitation) => return ticket,
        }
    }
}

async fn keep_asking(agent: &Agent, invitation: &Invitation) -> Ticket {
    agent.status.progress("asking to join");
    let mut pause = FIRST_RETRY;
    loop {
        for endpoint in &control_planes(agent, &invitation.cluster).await {
            match ask(agent, invitation, endpoint).await {
                Ok(Some(ticket)) => return ticket,
                Ok(None) => {
                    agent.status.progress("waiting for `cairn node approve`");
                    pause = FIRST_RETRY;
                    break;
                }
                Err(error) if error.downcast_ref::<Unreachable>().is_some() => {
                    agent.status.progress(&format!("waiting for the cluster: {error:#}"));
                }
                Err(error) => agent.status.fail(&format!("the join was refused: {error:#}")),
            }
        }
        sleep(pause).await;
        pause = (pause * 2).min(LAST_RETRY);
    }
}

async fn control_planes(agent: &Agent, cluster: &JoinConfig) -> Vec<Endpoint> {
    let mut endpoints = cloud::spread(agent, &cluster.endpoints).await;
    if let Some(tag) = &cluster.tag {
        match cloud::tagged(agent, tag).await {
            Ok(tagged) if tagged.is_empty() => agent.status.fail(&format!("no other instance has the tag {tag} yet")),
            Ok(tagged) => endpoints.extend(tagged),
            Err(error) => agent.status.fail(&format!("{error:#}")),
        }
    }
    endpoints
}

async fn ask(agent: &Agent, invitation: &Invitation, endpoint: &Endpoint) -> Result<Option<Ticket>> {
    let (owner, cluster) = (agent.config.owner_key, invitation.cluster.cluster_id);
    let underlay = agent.underlay().map_err(|error| Unreachable(error.to_string()))?;
    let request = api::JoinRequest {
        name: agent.name()?.to_string(),
        underlay: underlay.address.to_string(),
        kubernetes_version: agent.image.kubernetes.version.clone(),
        components: agent.image.kubernetes.reference().to_string(),
        kubelet_key: agent.keys.kubelet.public()?,
        approval: invitation.approval.as_ref().map(Into::into),
        provider_id: agent.instance.as_ref().map(|instance| instance.provider_id.clone()).unwrap_or_default(),
    };
    let mut client = RegistryClient::new(
        channel::dial_join(endpoint, &agent.attester, owner, cluster).await.map_err(channel::Error::into_inner)?,
    );
    let response = calling::reply(CALL_LIMIT, client.join(request)).await?;
    let Some(message) = response.ticket else { return Ok(None) };
    let ticket = Ticket::check(message, owner, &agent.keys).context("the ticket is not valid")?;
    let role = invitation.approval.as_ref().map_or(Role::Worker, |approval| approval.role);
    ensure!(
        ticket.credentials.cluster() == cluster && ticket.role == role && !ticket.founds_cluster(),
        "the ticket is not for a {role} of this cluster"
    );
    // Only the ticket tells the ranges. Dropped here, it leaves the node pristine, and its record expires.
    needed_hosts::check(agent, &underlay, &ticket.spec).await?;
    Ok(Some(ticket))
}
