//! Init: checks the owner's request, and has the first node issue its own ticket.

use std::sync::Arc;

use anyhow::{Result, bail};
use cairn_api as api;
use cairn_attest::Refusal;
use cairn_kube::kubelet;
use cairn_model::{CloudSpec, Invalid, Node, NodeStatus, Phase, Record, Role};
use cairn_registry::now;

use super::spec::Versioned;
use super::ticket::{Issuer, Ticket};
use super::{Agent, blocking, needed_hosts};

/// Changes nothing. An [`Invalid`] says what is wrong with the request.
pub async fn first_ticket(agent: &Arc<Agent>, issuer: &Issuer, restore: Option<&api::RestorePlan>) -> Result<Ticket> {
    let underlay = agent.underlay()?;
    issuer.spec.kubernetes.check_against(&agent.image.kubernetes)?;
    issuer.spec.ranges.check_underlay(underlay.address)?;
    issuer.spec.settings.check_input(&issuer.spec.ranges)?;
    needed_hosts::check(agent, &underlay, &issuer.spec).await?;
    issuer.spec.cloud.iter().try_for_each(CloudSpec::check_pinned)?;

    issuer.policy().check_cluster(issuer.secrets.cluster_id()).map_err(|refusal| Invalid(refusal.cause))?;

    // The node holds itself to the policy that it will hold the others to.
    let (attester, policy) = (agent.attester.clone(), issuer.policy());
    let verdict = blocking(move || attester.judge_self(&policy).map_err(cairn_channel::Error::into_inner))
        .await
        .map_err(|error| match error.downcast() {
            Ok(Refusal { cause, .. }) => Invalid(format!("the policy refuses this very node: {cause}")).into(),
            Err(other) => other,
        })?;
    verdict.image().check_role(Role::ControlPlane).map_err(|refusal| Invalid(refusal.cause))?;

    let (name, slot) = (agent.name()?, restore.map_or(0, |plan| plan.slot));
    if restore.is_some_and(|plan| plan.taken_names.iter().any(|taken| taken == name.as_str())) {
        bail!(Invalid(format!("the backup has a worker or a VPN peer named {name}; give this node another name")));
    }
    let provider_id = issuer.spec.provider_id(agent.instance.as_ref().map_or("", |instance| &instance.provider_id))?;
    if let Some(own) = &provider_id {
        verdict.check_provider_id(&own.to_string()).map_err(|refusal| Invalid(refusal.cause))?;
    }
    if let Some((own, plan)) = provider_id.as_ref().zip(restore)
        && api::fields("taken_provider_ids", &plan.taken_provider_ids)?.iter().any(|taken| own.is_same_instance(taken))
    {
        bail!(Invalid(format!("the backup has a worker on the instance {own}; restore on another instance")));
    }
    let record = Record {
        id: agent.keys.id(),
        name,
        wireguard: verdict.keys().wireguard,
        addresses: issuer
            .spec
            .ranges
            .addresses(slot)
            .ok_or_else(|| Invalid(format!("the ranges have no slot {slot}")))?,
        phase: Phase::Joining { deadline: now().saturating_add_unsigned(agent.environment.timing.join.as_secs()) },
        healthy: false,
        node: Some(Node {
            role: Role::ControlPlane,
            machine: verdict.machine(),
            assurance: verdict.assurance(),
            image: verdict.image().name.clone(),
            components: agent.image.kubernetes.reference(),
            status: NodeStatus { address: underlay.address.addr().into(), api_ready: false },
            boot: None,
            standing: Default::default(),
            provider_id,
        }),
    };
    let kubelet_key = kubelet::parse_public_key(&agent.keys.kubelet.public()?)?;
    let (key, lifetime) = (verdict.keys().identity, agent.environment.timing.certificate);
    let spec = Versioned::first(&issuer.spec, issuer.generation());
    let mut message = issuer.issue(&spec, &record, &key, &kubelet_key, vec![(&record).into()], lifetime)?;
    message.backup = restore.map(|plan| plan.backup.clone()).unwrap_or_default();
    Ticket::check(message, agent.config.owner_key, &agent.keys)
}
