//! What a control plane runs beyond a worker: etcd, the registry, and Kubernetes' own control plane.

mod conditions;
mod credentials;
mod gathering;
pub mod kms;
mod leader;
mod manifests;
mod network_policy;
mod outreach;
pub mod policy;
pub mod removal;
pub mod restore;
pub mod roll_call;
pub mod rollout;
mod serving;
pub mod spec;
pub mod spec_progress;
mod standing;
pub mod tenancy;
mod trial;
mod volumes;

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use cairn_api as api;
use cairn_host::tpm::Measured;
use cairn_kube::kubeadm::{Setup, Stage};
use cairn_kube::{addons, api_server, client, cloud, joining_node, upstream_dns};
use cairn_model::Record;
use cairn_registry::conditions::Conditions;
use cairn_registry::etcd::Etcd;
use cairn_registry::etcd_members::peer_url;
use cairn_registry::holds::Acknowledgements;
use cairn_registry::{Heartbeats, Store, admission, now};
use futures::FutureExt;
use futures::future::select_ok;
use tokio::sync::{mpsc, watch};
use tokio::time::sleep;

use super::member::{self, Member};
use super::ticket::{Issuer, Ticket};
use super::{Agent, operators, revocations};
pub use outreach::find_control_planes;

/// Strangers cause refusals, so they reach etcd no faster than this, and those beyond the queue are only logged.
const REFUSAL_PACE: Duration = Duration::from_millis(500);
const REFUSAL_QUEUE: usize = 16;
const ADDONS: &str = "addons";

pub struct ControlPlane {
    pub issuer: Arc<Issuer>,
    pub member: Arc<Member>,
    pub store: Store,
    pub heartbeats: Heartbeats,
    pub acknowledgements: Acknowledgements,
    pub conditions: Conditions,
    pub attestations: standing::Attestations,
    pub kubernetes: kube::Client,
    pub network_rules: network_policy::Published,
    /// Changes whenever a node's credentials stop working.
    departures: watch::Sender<()>,
    /// The highest revocation counter that a power cut cannot take back.
    pub settled_revocations: AtomicU64,
    measured: Measured,
}

impl ControlPlane {
    /// The control planes, for a ticket.
    pub fn peers(&self) -> Vec<api::NodeRecord> {
        self.store.view().control_planes().map(|peer| peer.as_ref().into()).collect()
    }
}

/// A control plane that takes evidence. Refusals wait here until it has a registry to note them in.
pub struct Door {
    issuer: Arc<Issuer>,
    refusals: mpsc::Receiver<(IpAddr, String)>,
}

impl Door {
    pub fn open(agent: &Agent, issuer: &Arc<Issuer>) -> Self {
        let (queue, refusals) = mpsc::channel(REFUSAL_QUEUE);
        let audit = agent.audit.clone();
        agent.server.set_admission(
            issuer.policy(),
            Arc::new(move |from, refusal| {
                audit.refuse_evidence(None, Some(from.ip()), &refusal.cause);
                if queue.try_send((from.ip(), refusal.to_string())).is_err() {
                    tracing::debug!("refused the evidence from {from}: {refusal}");
                }
            }),
        );
        Self { issuer: issuer.clone(), refusals }
    }
}

pub async fn bring_up(
    agent: &Arc<Agent>,
    member: &Arc<Member>,
    Door { issuer, refusals }: Door,
    measured: &Measured,
    mut setup: Setup<'_>,
) -> Result<()> {
    let (status, timing, record) = (&agent.status, agent.environment.timing, setup.record);
    issuer.pki.write(setup.paths)?;
    let proven = serving::proven(member)?;
    api_server::write_files(setup.paths, &proven)?;
    let etcd = issuer.etcd(timing)?;
    let restored = agent.claimed().is_some_and(|claim| claim.ticket.backup.is_some());

    if !setup.founder && setup.etcd_members.is_none() {
        let members = status.wait("waiting for a place in etcd", || initial_cluster(&etcd, member, record)).await;
        member.stored.save_etcd_members(&members)?;
        setup.etcd_members = Some(members);
    }
    let serving = Setup { spec: &proven, etcd_members: setup.etcd_members.clone(), ..setup };
    member::kubeadm(agent, member, measured, &serving, Stage::Etcd, "making certificates and etcd's manifest").await;
    status.step("starting the kubelet", || agent.machine.start_kubelet(measured, &setup)).await;
    if restored {
        restore::await_data(agent, member, &etcd).await?;
    }

    let plane = Arc::new(ControlPlane {
        issuer: issuer.clone(),
        member: member.clone(),
        store: Store::new(etcd, Ipv4Addr::LOCALHOST, timing).await?,
        heartbeats: Heartbeats::default(),
        acknowledgements: Acknowledgements::default(),
        conditions: Conditions::default(),
        attestations: Default::default(),
        network_rules: Default::default(),
        kubernetes: client::local(&issuer.pki).await?,
        departures: Default::default(),
        settled_revocations: AtomicU64::default(),
        measured: measured.clone(),
    });
    plane.store.raise_floor(agent.saved.floor()?.saturating_sub(revocations::first_of(&issuer)));
    tokio::spawn(mirror(agent.clone(), plane.clone()));
    kms::start(&plane, setup.paths)?;
    let enter = || async {
        // A registry is empty only before this write, so a founder that was removed does not return.
        let entered = plane.store.transact(None, |view, writes| {
            if setup.founder && view.records.is_empty() {
                writes.put(record);
            }
            Ok(())
        });
        let entered = entered.await.map_err(|status| anyhow!(api::explain(&status)));
        // The owner must hear of an old disk at once, since waiting may never mend it.
        if let (Err(cause), true) = (&entered, plane.store.is_below_floor()) {
            status.fail(&cause.to_string());
        }
        entered
    };
    status.wait("waiting for etcd", enter).await;
    serve(agent, &plane).await?;
    tokio::spawn(keep_refusals(plane.clone(), refusals));

    member::kubeadm(agent, member, measured, &serving, Stage::ApiServer, "starting the API server").await;
    // Before the wait, which only new settings may be able to end.
    tokio::spawn(serving::follow(agent.clone(), plane.clone(), measured.clone()));
    status.wait("waiting for the API server", || client::check_ready(&plane.kubernetes)).await;
    tokio::spawn(probe_api_server(plane.clone()));
    tokio::spawn(upstream_dns::follow(agent.saved.resolv_conf(), agent.paths.upstream_dns()));
    tokio::spawn(network_policy::publish(plane.clone()));
    // After a restart or a restore the add-ons are left as the owner may have changed them.
    let install = setup.founder && !member.stored.folder.is_done(ADDONS)?;
    status.step("starting the controllers", || serving::start_controllers(agent, member, measured)).await;
    status.wait("keeping tenants off the control planes", || tenancy::enforce(&plane, &record.name)).await;
    tokio::spawn(tenancy::follow(plane.clone(), record.name.clone()));
    if install {
        // After a restore too, since the credential and the node groups may be new.
        if setup.spec.cloud.is_some() {
            let apply = || cloud::apply(&plane.kubernetes, setup.spec, issuer.cloud_credential.as_ref());
            status.wait("installing the cloud's controllers", apply).await;
        }
        if !restored {
            let apply = || addons::apply(&plane.kubernetes, setup.spec);
            status.wait("installing kube-proxy and CoreDNS", apply).await;
        }
        let announce =
            || joining_node::create(&plane.kubernetes, &record.name, agent.image.kubernetes.reference(), None);
        status.wait("announcing the node to Kubernetes", announce).await;
        member.stored.folder.mark_done(ADDONS)?;
    }
    Ok(())
}

/// Renews the certificates that kubeadm has made in this boot. etcd and the API server read theirs again by themselves.
pub async fn renew(agent: &Agent, member: &Member, ticket: &Ticket, measured: &Measured) -> Result<()> {
    let _turn = member.kubeadm_turn.lock().await;
    let spec = serving::proven(member)?;
    let setup = member::setup(agent, member, ticket, &spec)?;
    for (after, stage) in [(Stage::Etcd, Stage::Renew), (Stage::Controllers, Stage::Controllers)] {
        if agent.saved.folder.is_done(&after.name())? {
            agent.machine.kubeadm(measured, &setup, stage).await?;
        }
    }
    Ok(())
}

/// Starts all that depends on the registry.
async fn serve(agent: &Arc<Agent>, plane: &Arc<ControlPlane>) -> Result<()> {
    operators::publish(plane);
    tokio::spawn(operators::follow_registry(plane.clone()));
    credentials::guard(agent, plane).await?;
    let (judge, audit) = (plane.clone(), agent.audit.clone());
    agent.server.set_on_member_refusal(Arc::new(move |id, policy, refusal| {
        let is_member = judge.take_refusal(id, policy, &refusal.cause);
        if is_member {
            audit.refuse_evidence(Some(format!("node {id}")), None, &refusal.cause);
        }
        is_member
    }));
    tokio::spawn(standing::write_failures(plane.clone()));
    // Before the registry answers anyone, since the policy from the disk may be older.
    policy::enforce(agent, plane);
    tokio::spawn(policy::follow(agent.clone(), plane.clone()));
    tokio::spawn(spec::follow(plane.clone()));
    tokio::spawn(trial::run(plane.clone()));
    agent.control_plane.get_or_init(|| plane.clone());
    tokio::spawn(revocations::follow(agent.clone(), plane.clone()));
    tokio::spawn(leader::run(plane.clone()));
    Ok(())
}

async fn mirror(agent: Arc<Agent>, plane: Arc<ControlPlane>) -> Infallible {
    let on_departure = |id| {
        agent.server.disconnect(id);
        plane.heartbeats.forget(id);
        plane.acknowledgements.forget(id);
        plane.conditions.forget(id);
        plane.attestations.passes.forget(id);
        plane.departures.send_replace(());
    };
    plane.store.run(on_departure).await
}

async fn keep_refusals(plane: Arc<ControlPlane>, mut queue: mpsc::Receiver<(IpAddr, String)>) {
    while let Some((address, reason)) = queue.recv().await {
        let kept = plane.store.transact(None, |view, writes| {
            admission::note_refusal(address, &reason, now(), view, writes);
            Ok(())
        });
        if kept.await.is_err() {
            tracing::warn!("refused the evidence from {address}: {reason}");
        }
        sleep(REFUSAL_PACE).await;
    }
}

async fn probe_api_server(plane: Arc<ControlPlane>) -> Infallible {
    loop {
        let ready = client::check_ready(&plane.kubernetes).await.is_ok();
        plane.member.report.send_if_modified(|report| std::mem::replace(&mut report.api_ready, ready) != ready);
        sleep(plane.store.timing.heartbeat).await;
    }
}

/// etcd's `--initial-cluster`, once the leader has added this node as a learner.
async fn initial_cluster(etcd: &Etcd, member: &Member, own: &Record) -> Result<String> {
    let others = member.control_planes.borrow().clone();
    let asked = others
        .iter()
        .filter(|other| other.id != own.id)
        .map(|other| async { etcd.members(&etcd.client(other.addresses.mesh).await?).await }.boxed());
    let asked: Vec<_> = asked.collect();
    anyhow::ensure!(!asked.is_empty(), "no other control plane is known");
    let (members, _) = select_ok(asked).await.map_err(|status| anyhow!(api::explain(&status)))?;
    members.iter().find(|member| member.is(own)).context(
        "the leader has not added this node; control planes join one at a time, and only while all others are up",
    )?;
    let entries = members.iter().filter_map(|member| {
        let name = if member.is(own) { own.name.as_str() } else { &member.name };
        Some(format!("{name}={}", peer_url(member.address?)))
    });
    Ok(entries.collect::<Vec<_>>().join(","))
}
