//! How a member takes a new specification, and what it reports of it.

use anyhow::Result;
use cairn_api as api;

use super::{Member, Report};
use crate::Agent;
use crate::spec::Versioned;

/// The name of the current one on the state disk.
pub const FILE: &str = "spec.pb";

impl Member {
    pub fn versioned_spec(&self) -> Versioned {
        self.versioned.borrow().clone()
    }

    /// Ignores all but a later version. It is on the disk before anything acts on it, so no reboot takes it back.
    ///
    /// One task calls this: a worker's session, or on a control plane the one that follows etcd.
    pub fn adopt_spec(&self, message: api::VersionedSpec) -> Result<()> {
        if message.version > self.versioned_spec().version {
            let new = Versioned::try_from(message.clone())?;
            self.stored.folder.save_spec(FILE, &message)?;
            self.spec.send_replace(new.spec.clone());
            self.versioned.send_replace(new.clone());
            self.wanted.send_modify(|wanted| *wanted = new.or_later(Some(wanted.clone())));
            tracing::info!("the cluster's specification has changed");
        }
        Ok(())
    }

    /// Works towards a specification that is on trial. It is not saved, so a reboot ends even one that cuts the node off.
    pub fn try_spec(&self, trial: Versioned) {
        if trial.version > self.wanted.borrow().version {
            self.wanted.send_replace(trial);
            tracing::info!("trying a new specification");
        }
    }

    /// Takes what came with the reply to a heartbeat.
    pub(super) fn take_specs(&self, reply: &mut api::UpdateNodeStatusResponse) -> Result<()> {
        if let Some(spec) = reply.spec.take() {
            self.adopt_spec(spec)?;
        }
        if let Some(trial) = reply.trial.take() {
            self.try_spec(trial.try_into()?);
        }
        Ok(())
    }

    pub(super) fn condition(&self, agent: &Agent, report: &Report) -> api::NodeCondition {
        let unfinished = || agent.status.explain(&format!("{}, {}", agent.status.state(), agent.status.current_step()));
        api::NodeCondition {
            saved_version: self.versioned.borrow().version,
            wanted_version: self.wanted.borrow().version,
            tried_version: report.tried_version(),
            fault: report.outcome.fault.clone(),
            fails_trial: report.outcome.fails_trial,
            unfinished: if report.joined { String::new() } else { unfinished() },
        }
    }
}

impl Report {
    /// The version that is in force with healthy services, or else 0.
    pub(super) fn spec_version(&self) -> u64 {
        if self.outcome.fault.is_empty() { self.tried_version() } else { 0 }
    }

    /// A trial that has failed does not wait for the API server.
    fn tried_version(&self) -> u64 {
        let api_server = self.api_server_version.filter(|_| !self.outcome.fails_trial);
        self.outcome.version.min(api_server.unwrap_or(u64::MAX))
    }
}
