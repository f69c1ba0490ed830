//! From a mounted state disk to a running member. Every step can be repeated, so each agent takes them all again.

mod balancer;
mod dial;
mod ending;
mod firewall;
mod follower;
mod in_force;
mod network_policy;
mod probation;
mod renewal;
mod restored;
mod schedule;
mod session;
mod settings;
mod spec;
mod upkeep;
mod volumes;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use cairn_api as api;
use cairn_channel::Credentials;
use cairn_host::cpu;
use cairn_host::net::firewall::Firewall;
use cairn_host::net::mesh::{self, Mesh};
use cairn_host::net::{self, cni};
use cairn_host::tpm::Measured;
use cairn_kube::kubeadm::{Setup, Stage};
use cairn_kube::network_policy::hold_new_pods;
use cairn_kube::{client, kubelet, nodes};
use cairn_model::{ClusterSpec, Endpoint, NodeId, Phase, Record, Role, ports};
use cairn_os::files;
use cairn_registry::Timing;
use follower::Follower;
use futures::FutureExt;
use renewal::Renewer;
use tokio::net::TcpListener;
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::Instant;

use super::diagnosis::{history, metrics};
use super::operators::{self, Operators};
use super::spec::Versioned;
use super::status::State;
use super::stored::Stored;
use super::ticket::Ticket;
use super::{Agent, control_plane, disk, filled};
pub use volumes::Volumes;

const CNI_CONFIG: &str = "etc/cni/net.d/10-cairn.conflist";

/// What a member knows of the cluster, and what it reports.
pub struct Member {
    pub id: NodeId,
    pub stored: Stored,
    /// The cluster's specification as it stands. The ticket has the one of the node's admission.
    pub spec: watch::Sender<Arc<ClusterSpec>>,
    /// The same with its version. Only [`Member::adopt_spec`] changes either.
    pub versioned: watch::Sender<Versioned>,
    /// What this node's own services are to run with: the same, or one that is on trial.
    pub wanted: watch::Sender<Versioned>,
    /// Every record, from the watch. It is marked as changed only by a snapshot.
    pub roster: watch::Sender<BTreeMap<NodeId, Record>>,
    pub control_planes: watch::Sender<Vec<Record>>,
    pub operators: Operators,
    /// Asks for a new snapshot.
    pub refresh: Notify,
    pub report: watch::Sender<Report>,
    /// Held to run kubeadm, whose runs share their files.
    pub kubeadm_turn: Mutex<()>,
    /// Held to fill etcd from a backup.
    pub restore_turn: Mutex<()>,
    pub volumes: Arc<Mutex<Volumes>>,
    credentials: watch::Sender<Credentials>,
    /// The session's control plane, and the connection to it.
    session: watch::Sender<Option<(NodeId, tonic::transport::Channel)>>,
    /// When a control plane last took a report.
    heard: watch::Sender<Option<Instant>>,
    /// Its reply.
    terms: watch::Sender<api::UpdateNodeStatusResponse>,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct Report {
    pub api_ready: bool,
    pub joined: bool,
    outcome: in_force::Outcome,
    /// On a control plane, the version of the specification that its API server runs with.
    pub api_server_version: Option<u64>,
}

impl Member {
    pub fn spec(&self) -> Arc<ClusterSpec> {
        self.spec.borrow().clone()
    }

    pub fn credentials(&self) -> Credentials {
        self.credentials.borrow().clone()
    }

    /// Whether no control plane takes its reports.
    pub fn is_lost(&self, timing: Timing) -> bool {
        self.heard.borrow().is_none_or(|heard| heard.elapsed() > timing.heartbeat + timing.etcd)
    }

    pub fn other_control_planes(&self) -> Vec<Endpoint> {
        self.control_planes.borrow().iter().filter(|record| record.id != self.id).filter_map(Record::agent).collect()
    }

    /// Corrects a control plane's address ahead of the registry, which may need that to come back.
    pub fn relocate(&self, id: NodeId, address: IpAddr) {
        self.control_planes.send_if_modified(|records| {
            let node = records.iter_mut().find(|record| record.id == id).and_then(|record| record.node.as_mut());
            node.is_some_and(|node| std::mem::replace(&mut node.status.address, address) != address)
        });
    }
}

pub async fn run(agent: &Arc<Agent>, ticket: &Ticket, measured: &Measured, stored: Stored) -> Result<Infallible> {
    agent.audit.move_to(&stored).await;
    restored::resume_reboot(agent)?;
    let control_planes = stored.control_planes()?.unwrap_or_else(|| ticket.peers.clone());
    if let Some((issuer, policy)) = ticket.issuer.as_ref().zip(stored.policy()?) {
        issuer.enforce(policy.into());
    }
    let saved = stored.folder.spec(spec::FILE)?.map(Versioned::try_from).transpose()?;
    let held = Versioned { version: ticket.message.spec_version, spec: Arc::new(ticket.spec.clone()) }.or_later(saved);
    let api_server_version = (ticket.role == Role::ControlPlane).then_some(0);
    let operators = Operators::believed(agent, &stored)?;
    let member = agent.member.get_or_init(|| {
        Arc::new(Member {
            id: ticket.record.id,
            operators,
            stored,
            spec: watch::Sender::new(held.spec.clone()),
            wanted: watch::Sender::new(held.clone()),
            versioned: watch::Sender::new(held),
            roster: watch::Sender::default(),
            control_planes: watch::Sender::new(control_planes),
            refresh: Notify::new(),
            report: watch::Sender::new(Report { api_server_version, ..Report::default() }),
            kubeadm_turn: Mutex::default(),
            restore_turn: Mutex::default(),
            volumes: Arc::new(Mutex::new(Volumes::new(agent, measured))),
            credentials: watch::Sender::new(ticket.credentials.clone()),
            session: watch::Sender::default(),
            heard: watch::Sender::default(),
            terms: watch::Sender::default(),
        })
    });
    tokio::spawn(operators::enforce(agent.clone(), member.clone()));
    let hints = member.other_control_planes();
    agent.status.step("writing the disk's header", || disk::write_header(agent, ticket, hints.clone())).await;
    kubelet::write_credentials(&agent.paths, &ticket.kubernetes, &agent.keys.kubelet)?;

    let become_member = async {
        bring_up(agent, member, ticket, measured).await?;
        agent.status.set_state(State::Member);
        anyhow::Ok(())
    };
    let renewer = Renewer { agent, member, measured, ticket };
    tokio::select! {
        Err(error) = become_member.boxed() => Err(error),
        never = history::keep(agent, &member.stored).boxed() => Ok(never),
        // A node that returns may have been off past its expiry.
        never = renewer.run(agent.returning.is_some()).boxed() => Ok(never),
        never = control_plane::find_control_planes(agent, member, ticket).boxed() => Ok(never),
        never = upkeep::follow_cluster(agent, member, ticket, hints) => Ok(never),
        never = upkeep::save_clock(agent, member) => Ok(never),
    }
}

async fn bring_up(agent: &Arc<Agent>, member: &Arc<Member>, ticket: &Ticket, measured: &Measured) -> Result<()> {
    let (status, machine) = (&agent.status, &agent.machine);
    let rules = firewall::of(&member.spec(), ticket.role);
    let follower = status.step("joining the mesh", || join_mesh(agent, ticket, member, &rules)).await;
    tokio::spawn(session::run(agent.clone(), member.clone(), follower));
    tokio::spawn(network_policy::run(agent.clone(), member.clone()));
    tokio::spawn(balancer::serve(listen_on_loopback(ports::API_BALANCER).await?, member.control_planes.subscribe()));
    tokio::spawn(volumes::mount_kept(member.clone()));
    tokio::spawn(metrics::serve(agent.clone(), ticket.record.addresses.mesh));
    // Early, since other control planes may be waiting for their disk keys.
    let door = ticket.issuer.as_ref().map(|issuer| control_plane::Door::open(agent, issuer));
    in_force::start(agent, member, measured, rules).await;
    status.step("starting containerd", || machine.start_runtime(measured, &ticket.record.name)).await;

    let spec = member.spec();
    let setup = setup(agent, member, ticket, &spec)?;
    kubelet::write_configuration(&agent.paths, &spec)?;
    match door {
        Some(door) => control_plane::bring_up(agent, member, door, measured, setup).await?,
        None => {
            kubeadm(agent, member, measured, &setup, Stage::Join, "running kubeadm join").await;
            status.step("starting the kubelet", || machine.start_kubelet(measured, &setup)).await;
        }
    }
    // A new client each time, since the certificate may be renewed meanwhile.
    let registered =
        || async { nodes::check_registered(&client::as_kubelet(&agent.paths).await?, &ticket.record.name).await };
    status.wait("waiting for the kubelet to register", registered).await;

    member.report.send_modify(|report| report.joined = true);
    let acknowledged = || async {
        let phase = member.roster.borrow().get(&member.id).map(|record| record.phase);
        ensure!(phase == Some(Phase::Member), "no control plane has taken the report");
        Ok(())
    };
    status.wait("reporting to the registry", acknowledged).await;
    Ok(())
}

pub fn setup<'a>(agent: &'a Agent, member: &Member, ticket: &'a Ticket, spec: &'a ClusterSpec) -> Result<Setup<'a>> {
    Ok(Setup {
        paths: &agent.paths,
        spec,
        record: &ticket.record,
        kubernetes_version: &agent.image.kubernetes.version,
        etcd_version: &agent.image.etcd_version,
        founder: ticket.founds_cluster(),
        enrolled: member.stored.folder.is_done(&Stage::Controllers.name())?,
        etcd_members: member.stored.etcd_members()?,
        emulated: cpu::is_emulated(),
    })
}

/// Runs a stage of kubeadm: a worker's once in its life, and those that write static pods once in each boot.
pub async fn kubeadm(agent: &Agent, member: &Member, measured: &Measured, setup: &Setup<'_>, stage: Stage, step: &str) {
    let (this_boot, ever, name) = (&agent.saved.folder, &member.stored.folder, stage.name());
    let run = || async {
        let _turn = member.kubeadm_turn.lock().await;
        if !(if stage == Stage::Join { ever } else { this_boot }).is_done(&name)? {
            agent.machine.kubeadm(measured, setup, stage).await?;
            ever.mark_done(&name)?;
            this_boot.mark_done(&name)?;
        }
        Ok(())
    };
    agent.status.step(step, run).await;
}

pub async fn listen_on_loopback(port: u16) -> Result<TcpListener> {
    TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.with_context(|| format!("cannot listen on port {port}"))
}

async fn join_mesh(agent: &Agent, ticket: &Ticket, member: &Member, firewall: &Firewall) -> Result<Follower> {
    let (ranges, own) = (ticket.spec.ranges, ticket.record.addresses);
    // Before the link and forwarding, so that no plaintext can leave in between.
    firewall.apply().await?;
    hold_new_pods().await?;
    net::enable_forwarding()?;
    let mtu = filled(&agent.underlay).await.mtu;
    let mesh = Mesh::up(agent.environment.wireguard, mesh::LINK, &agent.keys.wireguard, own, &ranges, mtu).await?;
    files::write(&agent.environment.root.join(CNI_CONFIG), cni::config(own.pods, mesh::mtu(mtu)), files::PUBLIC)?;
    let control_planes = member.control_planes.borrow().clone();
    Follower::new(mesh, &control_planes).await
}
