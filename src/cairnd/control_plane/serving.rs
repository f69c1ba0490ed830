//! Gives the API server new settings: one control plane at a time, and back to the old ones if it does not come up.

use std::net::Ipv4Addr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use cairn_kube::kubeadm::Stage;
use cairn_kube::{api_server, client};
use cairn_model::text::one_line;
use cairn_model::{ClusterSpec, Settings, ports};
use cairn_os::tasks::poll;
use cairn_registry::trial::Restart;
use cairn_trust::{Mark, Note, Versioned};
use serde_json::{Value, json};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::ControlPlane;
use crate::controller::{Next, Reconcile, Runner};
use crate::kubeadm::{Exclusive, Kubeadm};
use crate::member::report::Reports;

/// How many times `silence` an API server has to stop, and then to be ready.
const PATIENCE: u32 = 6;

struct Server {
    plane: Arc<ControlPlane>,
    kubeadm: Arc<Kubeadm>,
    report: Reports,
}

/// It needs etcd, and nothing of Kubernetes.
pub fn start(runner: &Runner, plane: Arc<ControlPlane>, kubeadm: Arc<Kubeadm>, report: Reports) {
    runner.controller("api-server-settings").input(plane.spec.subscribe()).start(Server { plane, kubeadm, report });
}

/// Tells the other nodes, by way of the heartbeats, whether this API server is ready.
pub fn start_probe(runner: &Runner, plane: &ControlPlane, report: Reports) {
    let heartbeat = plane.store.timing.heartbeat;
    let controller = runner.controller("api-server-probe").retry(heartbeat, heartbeat);
    controller.start_with((plane.kubernetes.clone(), report), move |(kubernetes, report)| async move {
        let checked = client::check_ready(&kubernetes).await;
        let ready = checked.is_ok();
        report.send_if_modified(|report| std::mem::replace(&mut report.api_ready, ready) != ready);
        checked.map(|()| Next::After(heartbeat))
    });
}

impl Reconcile for Server {
    async fn reconcile(&mut self) -> Result<Next> {
        let wanted = self.plane.spec.wanted();
        if !self.reach(&wanted).await? {
            return Ok(Next::After(self.plane.store.timing.round));
        }
        self.report.send_modify(|report| report.api_server_version = Some(wanted.version));
        Ok(Next::OnChange)
    }
}

impl Server {
    /// Returns whether the API server has the settings of `wanted`.
    async fn reach(&self, wanted: &Versioned) -> Result<bool> {
        let this_boot = &self.kubeadm.site.this_boot;
        let old = self.kubeadm.proven()?;
        if this_boot.note::<bool>(Note::API_SERVER_UNSETTLED)? == Some(true) {
            self.go_back(&self.kubeadm.lock().await, &old).await?;
        }
        if self.settings(&old)? == self.settings(&wanted.spec)? {
            self.end_turn(None).await?;
            return Ok(true);
        }
        if !self.take_turn(wanted.version).await? {
            return Ok(false);
        }

        // Throughout, since another run of kubeadm would wait for the API server, and hold up its return.
        let exclusive = self.kubeadm.lock().await;
        tracing::info!("starting the API server with new settings");
        this_boot.save_note(Note::API_SERVER_UNSETTLED, &true)?;
        let trial = async {
            self.restart(&exclusive, &wanted.spec).await?;
            self.until_ready().await
        };
        let Err(error) = trial.await else {
            self.kubeadm.set_proven(wanted)?;
            this_boot.save_note(Note::API_SERVER_UNSETTLED, &false)?;
            self.end_turn(None).await?;
            return Ok(true);
        };
        let cause = format!("{}: {}", self.kubeadm.record.name, one_line(&format!("{error:#}")));
        tracing::error!("the API server goes back to its earlier settings: {cause}");
        // Neither waits for the other to succeed.
        let noted = self.end_turn(Some(Restart::Failed { version: wanted.version, cause })).await;
        self.go_back(&exclusive, &old).await?;
        noted.map(|()| false)
    }

    fn settings(&self, spec: &ClusterSpec) -> Result<Value> {
        let for_kubeadm = self.kubeadm.setup(spec)?.api_server_settings();
        // An argument may name a file, whose content counts too.
        let Settings { api_server_args, files, .. } = &spec.settings;
        let named: Vec<_> = api_server_args.values().map(|value| files.get(value)).collect();
        Ok(json!([for_kubeadm, api_server_args, named]))
    }

    async fn take_turn(&self, version: u64) -> Result<bool> {
        let (plane, id) = (&self.plane, self.plane.peers.id);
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
        let mine = Some(Restart::Turn(self.plane.peers.id));
        let ended = self.plane.store.write(None, |view, writes| {
            if view.restart == mine {
                writes.set_restart(failure.as_ref());
            }
        });
        Ok(ended.await?)
    }

    async fn go_back(&self, exclusive: &Exclusive<'_>, old: &ClusterSpec) -> Result<()> {
        self.restart(exclusive, old).await?;
        self.kubeadm.site.this_boot.save_note(Note::API_SERVER_UNSETTLED, &false)
    }

    /// The old server is gone first, so that it cannot answer for the new one.
    async fn restart(&self, exclusive: &Exclusive<'_>, spec: &ClusterSpec) -> Result<()> {
        let kubeadm = &self.kubeadm;
        let timing = self.plane.store.timing;
        kubeadm.site.machine.stop_api_server(&kubeadm.paths).await?;
        let is_closed = || async { TcpStream::connect((Ipv4Addr::LOCALHOST, ports::KUBERNETES_API)).await.is_err() };
        let stopped = timeout(timing.silence * PATIENCE, poll(timing.round / 2, is_closed)).await;
        stopped.context("the kubelet does not stop the API server")?;
        api_server::write_files(&kubeadm.paths, spec)?;
        exclusive.run(spec, Stage::ServingCertificate).await?;
        exclusive.run(spec, Stage::ApiServer).await?;
        // Their pods change only if the feature gates do.
        if kubeadm.site.this_boot.has(Mark::kubeadm(Stage::Controllers))? {
            exclusive.run(spec, Stage::Controllers).await?;
        }
        Ok(())
    }

    async fn until_ready(&self) -> Result<()> {
        let timing = self.plane.store.timing;
        let ready = poll(timing.round, || async { client::check_ready(&self.plane.kubernetes).await.is_ok() });
        let limit = timing.silence * PATIENCE;
        timeout(limit, ready).await.map_err(|_| anyhow!("it was not ready after {} seconds", limit.as_secs()))
    }
}
