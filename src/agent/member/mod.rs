//! From a measured identity to a running member. Every step can be repeated, so a restarted agent takes them all again.

mod balancer;
mod follower;
mod session;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use tokio::net::TcpListener;
use tokio::sync::{Notify, watch};

use super::ticket::Ticket;
use super::{Agent, control_plane, filled};
use crate::channel::Credentials;
use crate::host::net::firewall::Firewall;
use crate::host::net::mesh::{self, Mesh};
use crate::host::net::{self, cni};
use crate::host::tpm::Measured;
use crate::host::{cpu, files};
use crate::kube::kubeadm::{Setup, Stage};
use crate::kube::{Paths, client, kubelet, nodes};
use crate::model::{NodeId, Phase, Record, Role, ports};
use follower::Follower;

const CNI_CONFIG: &str = "etc/cni/net.d/10-cairn.conflist";

/// What a member knows of the cluster, and what it reports.
pub struct Member {
    pub id: NodeId,
    pub credentials: Credentials,
    /// Every record, from the watch. It is marked as changed only by a snapshot.
    pub roster: watch::Sender<BTreeMap<NodeId, Record>>,
    pub control_planes: watch::Sender<Vec<Record>>,
    /// Asks for a new snapshot.
    pub refresh: Notify,
    pub report: watch::Sender<Report>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Report {
    pub api_ready: bool,
    pub joined: bool,
}

pub async fn bring_up(agent: &Arc<Agent>, ticket: &Ticket, measured: &Measured) -> Result<()> {
    let (status, machine) = (&agent.status, &agent.machine);
    let paths = Paths::under(&agent.environment.root);
    let control_planes = agent.saved.control_planes()?.unwrap_or_else(|| ticket.peers.clone());
    let member = Arc::new(Member {
        id: ticket.record.id,
        credentials: ticket.credentials.clone(),
        roster: watch::Sender::default(),
        control_planes: watch::Sender::new(control_planes),
        refresh: Notify::new(),
        report: watch::Sender::default(),
    });
    let member = agent.member.get_or_init(|| member);

    status.step("preparing the state disk", || machine.mount_state(measured)).await;
    let follower = status.step("joining the mesh", || join_mesh(agent, ticket, member)).await;
    tokio::spawn(session::run(agent.clone(), member.clone(), follower));
    tokio::spawn(balancer::serve(listen_on_loopback(ports::API_BALANCER).await?, member.control_planes.subscribe()));
    status.step("starting containerd", || machine.start_runtime(measured, &ticket.record.name)).await;

    kubelet::write_credentials(&paths, &ticket.kubernetes, &agent.keys.kubelet)?;
    let setup = Setup {
        paths: &paths,
        spec: &ticket.spec,
        record: &ticket.record,
        kubernetes_version: &agent.image.kubernetes.version,
        etcd_version: &agent.image.etcd_version,
        founder: ticket.founds_cluster(),
        etcd_members: None,
        emulated: cpu::is_emulated(),
    };
    match &ticket.issuer {
        Some(issuer) => control_plane::bring_up(agent, member, issuer, measured, setup).await?,
        None => {
            kubeadm(agent, measured, &setup, Stage::Join, "running kubeadm join").await;
            status.step("starting the kubelet", || machine.start_kubelet(measured, &setup)).await;
        }
    }
    let as_kubelet = client::as_kubelet(&paths).await?;
    status
        .wait("waiting for the kubelet to register", || nodes::check_registered(&as_kubelet, &ticket.record.name))
        .await;

    member.report.send_modify(|report| report.joined = true);
    let acknowledged = || async {
        let phase = member.roster.borrow().get(&member.id).map(|record| record.phase);
        ensure!(phase == Some(Phase::Member), "no control plane has taken the report");
        Ok(())
    };
    status.wait("reporting to the registry", acknowledged).await;
    Ok(())
}

/// Runs a stage of kubeadm, once in a boot.
pub async fn kubeadm(agent: &Agent, measured: &Measured, setup: &Setup<'_>, stage: Stage, step: &str) {
    let run = || async {
        if !agent.saved.is_done(stage) {
            agent.machine.kubeadm(measured, setup, stage).await?;
            agent.saved.mark_done(stage)?;
        }
        Ok(())
    };
    agent.status.step(step, run).await;
}

pub async fn listen_on_loopback(port: u16) -> Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.with_context(|| format!("cannot listen on port {port}"))
}

async fn join_mesh(agent: &Agent, ticket: &Ticket, member: &Member) -> Result<Follower> {
    let (ranges, own) = (ticket.spec.ranges, ticket.record.addresses);
    // Before the link and forwarding, so that no plaintext can leave in between.
    let firewall = Firewall {
        mesh_link: mesh::LINK.into(),
        ranges: Some(ranges),
        kubernetes_api: ticket.role == Role::ControlPlane,
        node_ports: ticket.spec.conformance,
    };
    firewall.apply().await?;
    net::enable_forwarding()?;
    let mtu = filled(&agent.underlay).await.mtu;
    let mesh = Mesh::up(agent.environment.wireguard, mesh::LINK, &agent.keys.wireguard, own, &ranges, mtu).await?;
    files::write(&agent.environment.root.join(CNI_CONFIG), cni::config(own.pods, mesh::mtu(mtu)), files::PUBLIC)?;
    let control_planes = member.control_planes.borrow().clone();
    Follower::new(mesh, &control_planes).await
}
