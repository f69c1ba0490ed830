//! Join, from the control plane's side.

use cairn_api::{self as api, field};
use cairn_attest::{Admission, Pristine};
use cairn_kube::{joining_node, kubelet};
use cairn_model::{Approval, Node, NodeStatus, Phase, Role};
use cairn_registry::admission::{Application, Decision};
use cairn_registry::{membership, now};
use ipnet::Ipv4Net;
use tokio::time::timeout;
use tonic::Status;

use super::{audit, status_of};
use crate::control_plane::{ControlPlane, rollout, tenancy};

/// Returns no ticket while the node waits for approval.
pub async fn admit(
    plane: &ControlPlane,
    candidate: &Pristine,
    request: api::JoinRequest,
) -> Result<Option<api::Ticket>, Status> {
    let (store, ranges) = (&plane.store, &plane.issuer.spec.ranges);
    let kubelet_key = kubelet::parse_public_key(&request.kubelet_key)?;
    let application = application(plane, candidate, request)?;
    let decide = || store.transact(None, |view, writes| Ok(application.decide(ranges, view, writes)));

    let mut decision = decide().await?;
    // Holding the call spares the node a quote for each time that it would ask.
    if matches!(decision, Decision::Waiting)
        && timeout(store.timing.silence, store.until(|view| application.is_approved(view))).await.is_ok()
    {
        decision = decide().await?;
    }
    let record = match decision {
        Decision::Admitted(record) => record,
        Decision::Waiting => return Ok(None),
        Decision::Refused(status) => return Err(status),
    };

    if let Phase::Joining { deadline } = record.phase {
        let creating =
            joining_node::create(&plane.kubernetes, &record.name, application.node.components, Some(deadline));
        if !matches!(timeout(store.timing.silence, creating).await, Ok(Ok(()))) {
            return Err(Status::unavailable("Kubernetes is not ready on this control plane"));
        }
    }
    if record.is_control_plane() {
        // Before its kubelet exists, since a tenant's pod may be waiting under its name.
        let enforced = tenancy::enforce(plane, &record.name).await;
        enforced.map_err(|error| Status::unavailable(format!("cannot keep tenants off the node: {error:#}")))?;
    }
    tracing::info!("admitted {} ({}) as a {}", record.name, record.id, application.node.role);
    audit::about(format!("{} {} ({})", application.node.role, record.name, record.id));
    let key = candidate.verdict().keys().identity;
    plane
        .issuer
        .issue(&plane.member.versioned_spec(), &record, &key, &kubelet_key, plane.peers(), store.timing.certificate)
        .map(Some)
        .map_err(status_of)
}

/// Keys, machine and image come from the evidence, and the role from the owner. The request says only the rest.
fn application(plane: &ControlPlane, candidate: &Pristine, request: api::JoinRequest) -> Result<Application, Status> {
    let (verdict, issuer, credentials) = (candidate.verdict(), &plane.issuer, plane.member.credentials());
    let id = verdict.node_id();
    let underlay: Ipv4Net = field("underlay", &request.underlay)?;
    let version: String = field("kubernetes_version", &request.kubernetes_version)?;
    let approval = request.approval.map(Approval::try_from).transpose()?;
    let role = approval.as_ref().map_or(Role::Worker, |approval| approval.role);
    let provider_id = issuer.spec.provider_id(&request.provider_id);

    let objection = || {
        match (&approval, &candidate.config().join) {
            (Some(approval), _) if !approval.holds(&credentials.owner(), credentials.cluster(), id) => {
                return Err(Status::permission_denied(
                    "the approval is not the owner's for this node, cluster and role",
                ));
            }
            (None, None) => return Err(Status::permission_denied("nobody invited this node; use `cairn node add`")),
            (_, Some(join)) if join.cluster_id != credentials.cluster() => {
                return Err(Status::permission_denied("the node's configuration names another cluster"));
            }
            _ => {}
        }
        verdict.image().check_role(role).map_err(|refusal| Status::permission_denied(refusal.cause))?;
        let wanted = plane.member.spec().kubernetes.version.clone();
        if version.trim_start_matches('v') != wanted.trim_start_matches('v')
            && !rollout::is_midway(plane, role, verdict.image().measurements.uki)
        {
            let message = format!("the node has Kubernetes {version:.40}, and the cluster runs {wanted}");
            return Err(Status::failed_precondition(message));
        }
        if provider_id.clone()?.is_some() {
            verdict
                .check_provider_id(&request.provider_id)
                .map_err(|refusal| Status::permission_denied(refusal.cause))?;
        }
        issuer.spec.ranges.check_underlay(underlay)?;
        Ok(membership::check_address(underlay.addr().into(), &issuer.spec.ranges)?)
    };
    Ok(Application {
        id,
        name: field("name", &request.name)?,
        wireguard: verdict.keys().wireguard,
        node: Node {
            role,
            machine: verdict.machine(),
            assurance: verdict.assurance(),
            image: verdict.image().name.clone(),
            components: field("components", &request.components)?,
            status: NodeStatus { address: underlay.addr().into(), api_ready: false },
            boot: None,
            standing: Default::default(),
            provider_id: provider_id.clone().unwrap_or_default(),
        },
        cleared: approval.is_some() || (issuer.policy().admission == Admission::Automatic && verdict.ours()),
        objection: objection().err(),
        now: now(),
        deadline: now().saturating_add_unsigned(plane.store.timing.join.as_secs()),
    })
}
