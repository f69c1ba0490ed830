//! Holds Kubernetes to the registry's control planes, and to the namespaces that the owner lets run on them.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use cairn_kube::tenancy;
use cairn_model::NodeName;
use tokio::time::{sleep, timeout};

use super::ControlPlane;

/// Keeps tenants off every control plane, and clears `node` of them.
pub async fn enforce(plane: &ControlPlane, node: &NodeName) -> Result<()> {
    // First, so that a control plane that lags cannot put back an older rule.
    plane.store.catch_up().await?;
    let (names, spec) = {
        let view = plane.store.view();
        (view.control_planes().map(|record| record.name.clone()).collect::<Vec<_>>(), plane.spec_in(&view)?.spec)
    };
    tenancy::refuse_pods(&plane.kubernetes, &names, &spec.control_plane_namespaces).await?;
    tenancy::clear(&plane.kubernetes, node, &spec.control_plane_namespaces).await
}

/// Each control plane clears only itself, so an upgrade reaches a node's pods after it has drained them.
pub async fn follow(plane: Arc<ControlPlane>, own: NodeName) -> Infallible {
    let (mut specs, timing) = (plane.member.spec.subscribe(), plane.store.timing);
    // Once in each boot, since this API server lets no Service gain any.
    let mut may_have_addresses = !plane.member.spec().conformance;
    loop {
        let round = async {
            enforce(&plane, &own).await?;
            if may_have_addresses {
                tenancy::remove_external_addresses(&plane.kubernetes).await?;
                may_have_addresses = false;
            }
            anyhow::Ok(())
        };
        match round.await {
            Ok(()) => drop(timeout(timing.silence, specs.changed()).await),
            Err(error) => {
                tracing::debug!("keeping tenants out: {error:#}");
                sleep(timing.heartbeat).await;
            }
        }
    }
}
