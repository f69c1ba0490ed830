//! Gives the API server new settings: one control plane at a time, and back to the old ones if it does not come up.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use cairn_api as api;
use cairn_host::tpm::Measured;
use cairn_kube::kubeadm::Stage;
use cairn_kube::{api_server, client};
use cairn_model::text::one_line;
use cairn_model::{ClusterSpec, Role, Settings, ports};
use cairn_registry::restart::Restart;
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::ControlPlane;
use crate::Agent;
use crate::member::{self, Member};
use crate::spec::Versioned;

/// On the state disk.
const PROVEN: &str = "api-server.pb";
/// In this boot: whether the API server may be stopped, or have other settings than the proven ones.
const UNSETTLED: &str = "api-server-unsettled.json";
/// How many times `silence` an API server has to stop, and then to be ready.
const PATIENCE: u32 = 6;

/// What the API server starts with: the last specification that it came up with, or else its first.
///
/// So not even a cold start gives untried settings to all API servers at once.
pub fn proven(member: &Member) -> Result<Arc<ClusterSpec>> {
    if let Some(saved) = member.stored.folder.spec(PROVEN)? {
        return Ok(Versioned::try_from(saved)?.spec);
    }
    let first = member.versioned_spec();
    member.stored.folder.save_spec(PROVEN, &first.message(Role::ControlPlane))?;
    Ok(first.spec)
}

/// Once in each boot. They share the API server's feature gates, which may have changed since its start.
pub async fn start_controllers(agent: &Agent, member: &Member, measured: &Measured) -> Result<()> {
    let (_turn, name) = (member.kubeadm_turn.lock().await, Stage::Controllers.name());
    if agent.saved.folder.is_done(&name)? {
        return Ok(());
    }
    let (claim, spec) = (agent.claimed().context("the node has no ticket")?, proven(member)?);
    let setup = member::setup(agent, member, &claim.ticket, &spec)?;
    agent.machine.kubeadm(measured, &setup, Stage::Controllers).await?;
    member.stored.folder.mark_done(&name)?;
    agent.saved.folder.mark_done(&name)
}

/// It needs etcd, and nothing of Kubernetes.
pub async fn follow(agent: Arc<Agent>, plane: Arc<ControlPlane>, measured: Measured) -> Infallible {
    let server = Server { agent: &agent, plane: &plane, measured: &measured };
    let (timing, mut specs) = (plane.store.timing, plane.member.wanted.subscribe());
    loop {
        let wanted = specs.borrow_and_update().clone();
        match server.reach(&wanted).await {
            Ok(true) => {
                plane.member.report.send_modify(|report| report.api_server_version = Some(wanted.version));
                // It fails only without a sender, and the member holds one.
                let _ = specs.changed().await;
            }
            Ok(false) => sleep(timing.round).await,
            Err(error) => {
                let cause = error.downcast_ref::<Status>().map_or_else(|| format!("{error:#}"), api::explain);
                tracing::warn!("changing the API server's settings: {cause}");
                sleep(timing.heartbeat).await;
            }
        }
    }
}

struct Server<'a> {
    agent: &'a Agent,
    plane: &'a ControlPlane,
    measured: &'a Measured,
}

impl Server<'_> {
    /// Returns whether the API server has the settings of `wanted`.
    async fn reach(&self, wanted: &Versioned) -> Result<bool> {
        let (member, this_boot) = (&self.plane.member, &self.agent.saved.folder);
        let old = proven(member)?;
        if this_boot.read_json::<bool>(UNSETTLED)? == Some(true) {
            let _turn = member.kubeadm_turn.lock().await;
            self.go_back(&old).await?;
        }
        if self.settings(&old)? == self.settings(&wanted.spec)? {
            self.end_turn(None).await?;
            return Ok(true);
        }
        if !self.take_turn(wanted.version).await? {
            return Ok(false);
        }

        // Throughout, since another run of kubeadm would wait for the API server, and hold up its return.
        let _turn = member.kubeadm_turn.lock().await;
        tracing::info!("starting the API server with new settings");
        this_boot.write_json(UNSETTLED, &true)?;
        let trial = async {
            self.restart(&wanted.spec).await?;
            self.until_ready().await
        };
        let Err(error) = trial.await else {
            member.stored.folder.save_spec(PROVEN, &wanted.message(Role::ControlPlane))?;
            this_boot.write_json(UNSETTLED, &false)?;
            self.end_turn(None).await?;
            return Ok(true);
        };
        let cause = format!("{}: {}", self.agent.name()?, one_line(&format!("{error:#}")));
        tracing::error!("the API server goes back to its earlier settings: {cause}");
        // Neither waits for the other to succeed.
        let noted = self.end_turn(Some(Restart::Failed { version: wanted.version, cause })).await;
        self.go_back(&old).await?;
        noted.map(|()| false)
    }

    fn settings(&self, spec: &ClusterSpec) -> Result<Value> {
        let claim = self.agent.claimed().context("the node has no ticket")?;
        let for_kubeadm = member::setup(self.agent, &self.plane.member, &claim.ticket, spec)?.api_server_settings();
        // An argument may name a file, whose content counts too.
        let Settings { api_server_args, files, .. } = &spec.settings;
        let named: Vec<_> = api_server_args.values().map(|value| files.get(value)).collect();
        Ok(json!([for_kubeadm, api_server_args, named]))
    }

    async fn take_turn(&self, version: u64) -> Result<bool> {
        let (plane, id) = (self.plane, self.plane.member.id);
        // The report says that it is not, until the first probe of this agent.
        let serving = client::check_ready(&plane.kubernetes).await.is_ok();
        let taken = plane.store.transact(None, |view, writes| {
            let on_trial = view.running_trial().filter(|trial| trial.includes(id)).map(|trial| trial.version);
            let latest = plane.spec_in(view)?.version.max(on_trial.unwrap_or(0));
            let may = view.may_restart(id, version, serving) && latest == version;
            let mine = view.restart == Some(Restart::Turn(id));
            if may != mine {
                writes.set_restart(may.then_some(&Restart::Turn(id)));
            }
            Ok(may)
        });
        Ok(taken.await?)
    }

    async fn end_turn(&self, failure: Option<Restart>) -> Result<()> {
        let mine = Some(Restart::Turn(self.plane.member.id));
        let ended = self.plane.store.transact(None, |view, writes| {
            if view.restart == mine {
                writes.set_restart(failure.as_ref());
            }
            Ok(())
        });
        Ok(ended.await?)
    }

    async fn go_back(&self, old: &ClusterSpec) -> Result<()> {
        self.restart(old).await?;
        self.agent.saved.folder.write_json(UNSETTLED, &false)
    }

    /// The old server is gone first, so that it cannot answer for the new one.
    async fn restart(&self, spec: &ClusterSpec) -> Result<()> {
        let Self { agent, plane, measured } = *self;
        let (claim, timing) = (agent.claimed().context("the node has no ticket")?, plane.store.timing);
        let setup = member::setup(agent, &plane.member, &claim.ticket, spec)?;
        agent.machine.stop_api_server(&agent.paths).await?;
        let closed = async {
            while TcpStream::connect((Ipv4Addr::LOCALHOST, ports::KUBERNETES_API)).await.is_ok() {
                sleep(timing.round / 2).await;
            }
        };
        let stopped = timeout(timing.silence * PATIENCE, closed).await;
        stopped.context("the kubelet does not stop the API server")?;
        api_server::write_files(&agent.paths, spec)?;
        agent.machine.kubeadm(measured, &setup, Stage::ServingCertificate).await?;
        agent.machine.kubeadm(measured, &setup, Stage::ApiServer).await?;
        // Their pods change only if the feature gates do.
        if agent.saved.folder.is_done(&Stage::Controllers.name())? {
            agent.machine.kubeadm(measured, &setup, Stage::Controllers).await?;
        }
        Ok(())
    }

    async fn until_ready(&self) -> Result<()> {
        let timing = self.plane.store.timing;
        let ready = async {
            while client::check_ready(&self.plane.kubernetes).await.is_err() {
                sleep(timing.round).await;
            }
        };
        let limit = timing.silence * PATIENCE;
        timeout(limit, ready).await.map_err(|_| anyhow!("it was not ready after {} seconds", limit.as_secs()))
    }
}
