//! The leader's duty to apply the owner's manifests.

use std::time::Duration;

use anyhow::Result;
use cairn_kube::joining_node::Fence;
use cairn_kube::manifests::Rollout;
use cairn_model::Settings;
use tokio::time::sleep;

use super::ControlPlane;

const LAST_RETRY: Duration = Duration::from_secs(30);

pub async fn keep_applied(plane: &ControlPlane, fence: &Fence) {
    let mut specs = plane.member.spec.subscribe();
    loop {
        let spec = specs.borrow_and_update().clone();
        // `changed` fails only without a sender, and the member holds one.
        tokio::select! {
            Err(error) = roll_out(plane, &spec.settings, fence) => {
                tracing::error!("cannot read the manifests: {error:#}");
                let _ = specs.changed().await;
            }
            _ = specs.changed() => {}
        }
    }
}

async fn roll_out(plane: &ControlPlane, settings: &Settings, fence: &Fence) -> Result<()> {
    if settings.manifests.is_empty() {
        return Ok(());
    }
    // The leader is chosen before its API server starts. It fails only without a sender.
    let _ = plane.member.report.subscribe().wait_for(|report| report.api_ready).await;
    let (mut rollout, mut pause, mut last_cause) = (Rollout::new(settings)?, plane.store.timing.round, String::new());
    loop {
        let Err(error) = rollout.advance(&plane.kubernetes, fence).await else { return Ok(()) };
        let cause = format!("{error:#}");
        if cause != last_cause {
            tracing::warn!("applying the manifests: {cause}");
            last_cause = cause;
        }
        sleep(pause).await;
        pause = (pause * 2).min(LAST_RETRY);
    }
}
