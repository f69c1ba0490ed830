//! Join, from the node's side: asks the control planes for a join bundle until one gives it.

use std::time::Duration;

use anyhow::Context;
use cairn_api as api;
use cairn_model::{Approval, Endpoint, JoinConfig, Role};
use cairn_os::backoff::Backoff;
use cairn_os::tasks::filled;
use tokio::sync::watch;

use crate::bundle::JoinBundle;
use crate::calling::CallError;
use crate::own::Own;

const FIRST_RETRY: Duration = Duration::from_millis(500);
/// Each try costs a quote, and the control plane a verification.
const LAST_RETRY: Duration = Duration::from_secs(15);

/// Where the owner or the configuration says to join.
#[derive(Clone)]
pub(crate) struct Invitation {
    pub cluster: JoinConfig,
    /// Without it, the node can become only a worker.
    pub approval: Option<Approval>,
}

/// A new invitation replaces the one before.
pub(crate) async fn obtain_bundle(own: &Own, invitations: &watch::Sender<Option<Invitation>>) -> JoinBundle {
    let mut changes = invitations.subscribe();
    loop {
        changes.mark_unchanged();
        let invitation = filled(invitations).await;
        tokio::select! {
            biased;
            _ = changes.changed() => {}
            bundle = keep_asking(own, &invitation) => return bundle,
        }
    }
}

async fn keep_asking(own: &Own, invitation: &Invitation) -> JoinBundle {
    let status = &own.boot.status;
    status.progress("asking to join");
    let mut backoff = Backoff::new(FIRST_RETRY, LAST_RETRY);
    loop {
        // One at a time, since a control plane holds the call of a node that waits for approval.
        for endpoint in &own.boot.surroundings.find_control_planes(&invitation.cluster).await {
            match ask(own, invitation, endpoint).await {
                Ok(Some(bundle)) => return bundle,
                Ok(None) => {
                    status.progress("waiting for `cairn node approve`");
                    backoff.reset();
                    break;
                }
                Err(error) if error.is_transient() => status.progress(&format!("waiting for the cluster: {error}")),
                Err(error) => status.fail(&format!("the join was refused: {error}")),
            }
        }
        backoff.wait().await;
    }
}

async fn ask(own: &Own, invitation: &Invitation, endpoint: &Endpoint) -> Result<Option<JoinBundle>, CallError> {
    let surroundings = &own.boot.surroundings;
    let owner = own.boot.config.owner_key;
    let cluster = invitation.cluster.cluster_id;
    let request = api::JoinRequest {
        name: own.boot.name_for(own.keys.id()).map_err(CallError::failed)?.to_string(),
        underlay: surroundings.address().map_err(|error| CallError::Unreachable(error.to_string()))?.to_string(),
        kubernetes_version: surroundings.kubernetes().version.clone(),
        components: surroundings.kubernetes().reference().to_string(),
        kubelet_key: own.keys.kubelet.public().map_err(CallError::failed)?,
        approval: invitation.approval.as_ref().map(Into::into),
        provider_id: surroundings.provider_id().into(),
    };
    let response = own.boot.transport.join(own.call(endpoint), cluster, request).await?;
    let Some(message) = response.ticket else { return Ok(None) };
    let bundle = JoinBundle::check(message, owner, &own.keys).context("the join bundle is not valid");
    let bundle = bundle.map_err(CallError::failed)?;
    let role = invitation.approval.as_ref().map_or(Role::Worker, |approval| approval.role);
    if bundle.identity().cluster != cluster || bundle.role != role || bundle.founds_cluster() {
        return Err(CallError::Failed(format!("the join bundle is not for a {role} of this cluster")));
    }
    // Only the bundle tells the ranges. Dropped here, it leaves the node unprovisioned, and its record expires.
    surroundings.check_ranges(&bundle.spec.get()).await.map_err(CallError::failed)?;
    Ok(Some(bundle))
}
