//! Holds Kubernetes to the registry's control planes, and to the namespaces that the owner lets run on them.

use std::sync::Arc;

use anyhow::Result;
use cairn_kube::tenancy;
use cairn_model::NodeName;

use super::ControlPlane;
use crate::controller::{Next, Reconcile, Runner};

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
struct Sweeper {
    plane: Arc<ControlPlane>,
    own: NodeName,
    /// Once in each boot, since this API server lets no Service gain any.
    may_have_addresses: bool,
}

pub fn start(runner: &Runner, plane: Arc<ControlPlane>, own: NodeName) {
    let may_have_addresses = !plane.spec.get().conformance;
    let controller = runner.controller("tenancy").input(plane.spec.subscribe());
    controller.start(Sweeper { plane, own, may_have_addresses });
}

impl Reconcile for Sweeper {
    async fn reconcile(&mut self) -> Result<Next> {
        enforce(&self.plane, &self.own).await?;
        if self.may_have_addresses {
            tenancy::remove_external_addresses(&self.plane.kubernetes).await?;
            self.may_have_addresses = false;
        }
        Ok(Next::After(self.plane.store.timing.silence))
    }
}
