//! Keeps the open ports in step with the cluster's specification.

use anyhow::Result;
use cairn_host::net::firewall::Firewall;
use cairn_host::net::mesh;
use cairn_model::{ClusterSpec, Role, Traffic};

pub fn of(spec: &ClusterSpec, role: Role) -> Firewall {
    Firewall {
        mesh_link: mesh::LINK.into(),
        ranges: Some(spec.ranges),
        kubernetes_api: role == Role::ControlPlane,
        traffic: traffic(spec),
    }
}

pub async fn update(applied: &mut Firewall, spec: &ClusterSpec) -> Result<()> {
    // Without ranges the chains are refilled and stay hooked, so no packet is lost.
    let wanted = Firewall { ranges: None, traffic: traffic(spec), ..applied.clone() };
    if wanted.traffic != applied.traffic {
        wanted.apply().await?;
        tracing::info!("the firewall has the new open ports");
        *applied = wanted;
    }
    Ok(())
}

fn traffic(spec: &ClusterSpec) -> Traffic {
    let declared = spec.traffic.clone();
    if spec.conformance { declared.with_all_node_ports() } else { declared }
}
