//! Follows the specification, and reports a version only once it is in force and the services are healthy with it.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cairn_api::ServiceReport;
use cairn_host::net::firewall::Firewall;
use cairn_trust::{Authority, Peers, Spec, Versioned};
use tokio::sync::watch::Receiver;
use tokio::time::Instant;

use super::firewall;
use super::probation::{Health, Probation};
use super::report::{Outcome, Reports};
use super::settings::{Applied, Applier, Fault, Part, Rescue};
use crate::controller::{Next, Reconcile, Runner};

/// How many times `silence` a node may go unheard before it gives up a trial.
const CUT_OFF: u32 = 2;
const SERVICES: [&str; 2] = ["containerd", "kubelet"];

pub struct Inputs {
    pub spec: Spec,
    pub peers: Arc<Peers>,
    pub report: Reports,
    /// A control plane's. It is filled once its etcd is up.
    pub authority: Option<Receiver<Option<Arc<Authority>>>>,
    pub applier: Applier,
}

struct Keeper {
    inputs: Inputs,
    rescue: Rescue,
    /// What it last tried to put in force, and when.
    attempt: Option<(Versioned, Instant)>,
    firewall: Firewall,
    /// What the last attempt could not put in force.
    faults: Vec<Fault>,
    /// The services that have not settled.
    probations: BTreeMap<&'static str, Probation>,
    /// The version of a trial that it has given up.
    abandoned: Option<u64>,
}

impl Inputs {
    /// The services must have been given their settings.
    pub fn start(self, runner: &Runner, firewall: Firewall) {
        let heartbeat = self.peers.timing.heartbeat;
        let controller = runner.controller("settings").input(self.spec.subscribe()).retry(heartbeat, heartbeat);
        controller.start(Keeper {
            inputs: self,
            rescue: Rescue::default(),
            attempt: None,
            firewall,
            faults: Vec::new(),
            probations: SERVICES.map(|program| (program, Probation::begin(Instant::now()))).into(),
            abandoned: None,
        });
    }
}

impl Reconcile for Keeper {
    async fn reconcile(&mut self) -> Result<Next> {
        let timing = self.inputs.peers.timing;
        let offered = self.inputs.spec.wanted();
        let is_abandoned = self.abandons(&offered);
        let wanted = if is_abandoned { self.inputs.spec.held() } else { offered.clone() };
        let lacks_etcd = self.inputs.authority.as_ref().is_some_and(|authority| authority.borrow().is_none());
        let is_rescued = lacks_etcd && self.rescue.look(&self.inputs.applier, &wanted.spec).await;
        let is_due = self.attempt.as_ref().is_none_or(|(tried, at)| {
            !Arc::ptr_eq(&tried.spec, &wanted.spec) || (!self.faults.is_empty() && at.elapsed() > timing.silence)
        });
        if is_due || is_rescued {
            self.apply(&wanted).await;
            self.attempt = Some((wanted.clone(), Instant::now()));
        }
        if is_abandoned {
            let fault = "it reached no control plane while it tried the change".into();
            self.report(Outcome { version: offered.version, fault, fails_trial: true });
        } else {
            self.judge(&wanted).await;
        }
        let fault = self.inputs.report.borrow().outcome.fault.clone();
        ensure!(fault.is_empty(), "the specification is not in force: {fault}");
        Ok(Next::After(timing.heartbeat))
    }
}

impl Keeper {
    /// A change that cuts the node off also keeps the word to go back from reaching it.
    fn abandons(&mut self, offered: &Versioned) -> bool {
        let limit = self.inputs.peers.timing.silence * CUT_OFF;
        if self.inputs.peers.heard.borrow().is_some_and(|heard| heard.elapsed() > limit) {
            self.abandoned = Some(offered.version);
        }
        self.abandoned == Some(offered.version) && offered.version > self.inputs.spec.held().version
    }

    async fn apply(&mut self, wanted: &Versioned) {
        let applied = self.inputs.applier.apply(&wanted.spec).await;
        let mut applied = applied.unwrap_or_else(|error| Applied {
            faults: vec![Fault::new(Part::Services, "cannot configure the services", &error)],
            disturbed: false,
        });
        if let Err(error) = firewall::update(&mut self.firewall, &wanted.spec).await {
            applied.faults.push(Fault::new(Part::Firewall, "the firewall keeps its open ports", &error));
        }
        if applied.disturbed {
            self.probations.extend(SERVICES.map(|program| (program, Probation::begin(Instant::now()))));
        }
        self.faults = applied.faults;
    }

    /// Says nothing of a version while its services may still fail, unless it has failed already.
    async fn judge(&mut self, wanted: &Versioned) {
        let (mut faults, mut is_settled) = (self.faults.clone(), true);
        for health in self.observe().await {
            match health {
                Health::Good => {}
                Health::Unknown => is_settled = false,
                Health::Bad(cause) => faults.push(Fault { part: Part::Services, cause }),
            }
        }
        let held = self.inputs.spec.get();
        let own = faults.iter().find(|fault| fault.part.differs(&held, &wanted.spec));
        if !is_settled && own.is_none() {
            return;
        }
        let fault = own.or(faults.first()).map(|fault| fault.cause.clone()).unwrap_or_default();
        self.report(Outcome { version: wanted.version, fault, fails_trial: own.is_some() });
    }

    fn report(&self, outcome: Outcome) {
        self.inputs
            .report
            .send_if_modified(|report| std::mem::replace(&mut report.outcome, outcome.clone()) != outcome);
    }

    async fn observe(&mut self) -> Vec<Health> {
        let (machine, timing) = (&self.inputs.applier.machine, self.inputs.peers.timing);
        let mut healths = Vec::new();
        for program in SERVICES {
            let is_up = machine.is_up(program).await;
            if is_up && !self.probations.contains_key(program) {
                continue;
            }
            let listed = machine.services().await.unwrap_or_default().into_iter().find(|it| it.name == program);
            let service = listed.unwrap_or_else(|| ServiceReport { name: program.into(), ..Default::default() });
            let now = Instant::now();
            let probation = self.probations.entry(program).or_insert_with(|| Probation::begin(now));
            match probation.observe(now, is_up, &service, timing) {
                Health::Good => self.probations.retain(|name, _| *name != program),
                health => healths.push(health),
            }
        }
        healths
    }
}
