//! Holds Kubernetes to the registry's control planes, and to the namespaces that the owner lets run on them.

use anyhow::Result;

use super::ControlPlane;
use crate::kube::tenancy;

/// It reads the registry first, so that a control plane that lags cannot put back an older rule.
pub async fn enforce(plane: &ControlPlane) -> Result<()> {
    plane.store.catch_up().await?;
    let (names, spec) = {
        let view = plane.store.view();
        (view.control_planes().map(|record| record.name.clone()).collect::<Vec<_>>(), plane.spec_in(&view)?.spec)
    };
    tenancy::enforce(&plane.kubernetes, &names, &spec.control_plane_namespaces).await
}
