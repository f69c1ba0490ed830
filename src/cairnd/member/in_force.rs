//! Follows the specification, and reports a version only once it is in force and the services are healthy with it.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use cairn_api::ServiceReport;
use cairn_host::net::firewall::Firewall;
use cairn_model::{ClusterSpec, Role};
use cairn_trust::{Member, Peers, Spec, Versioned};
use tokio::time::Instant;

use super::Link;
use super::probation::{FAILURES, Health, Probation};
use super::report::{Outcome, Reports};
use super::settings::{Applied, Applier, Fault, Part};
use crate::console;
use crate::controller::{Next, Reconcile, Runner};

/// How many times `silence` a node may go unheard before it gives up a trial.
const CUT_OFF: u32 = 2;
const SERVICES: [&str; 2] = ["containerd", "kubelet"];

struct Keeper {
    spec: Spec,
    role: Role,
    peers: Arc<Peers>,
    link: Arc<Link>,
    report: Reports,
    applier: Applier,
    /// How often a control plane's kubelet was found ended before its etcd was up.
    early_failures: u32,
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

/// The services must have been given their settings, and `firewall` must be in force.
pub fn start(runner: &Runner, member: &Member, link: Arc<Link>, report: Reports, applier: Applier, firewall: Firewall) {
    let heartbeat = member.peers.timing.heartbeat;
    runner.controller("settings").input(member.bundle.spec.subscribe()).retry(heartbeat, heartbeat).start(Keeper {
        spec: member.bundle.spec.clone(),
        role: member.bundle.role,
        peers: member.peers.clone(),
        link,
        report,
        applier,
        early_failures: 0,
        attempt: None,
        firewall,
        faults: Vec::new(),
        probations: SERVICES.map(|program| (program, Probation::begin(Instant::now()))).into(),
        abandoned: None,
    });
}

/// A member's rules under this specification.
pub fn firewall(spec: &ClusterSpec, role: Role) -> Firewall {
    let declared = spec.traffic.clone();
    let traffic = if spec.conformance { declared.with_all_node_ports() } else { declared };
    Firewall { ranges: Some(spec.ranges), kubernetes_api: role == Role::ControlPlane, traffic, ..Firewall::closed() }
}

impl Reconcile for Keeper {
    async fn reconcile(&mut self) -> Result<Next> {
        let timing = self.peers.timing;
        let offered = self.spec.wanted();
        let is_abandoned = self.abandons(&offered);
        let wanted = if is_abandoned { self.spec.held() } else { offered.clone() };
        let lacks_etcd = self.role == Role::ControlPlane && self.link.authority.borrow().is_none();
        let is_rescued = lacks_etcd && self.rescue(&wanted.spec).await;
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
        let fault = self.report.borrow().outcome.fault.clone();
        ensure!(fault.is_empty(), "the specification is not in force: {fault}");
        Ok(Next::After(timing.heartbeat))
    }
}

impl Keeper {
    /// A change that cuts the node off also keeps the word to go back from reaching it.
    fn abandons(&mut self, offered: &Versioned) -> bool {
        let limit = self.peers.timing.silence * CUT_OFF;
        if self.peers.heard.borrow().is_some_and(|heard| heard.elapsed() > limit) {
            self.abandoned = Some(offered.version);
        }
        self.abandoned == Some(offered.version) && offered.version > self.spec.held().version
    }

    /// A control plane hears of a correction only from its etcd, which the kubelet starts. So until then, a kubelet
    /// that keeps ending loses the owner's arguments. Returns whether the settings must be applied again.
    async fn rescue(&mut self, spec: &ClusterSpec) -> bool {
        if spec.settings.kubelet_args.is_empty() || self.early_failures >= FAILURES {
            return false;
        }
        let kubelet = self.service("kubelet").await;
        self.early_failures += u32::from(!kubelet.running && !kubelet.last_exit.is_empty());
        if self.early_failures < FAILURES {
            return false;
        }
        if let Err(error) = self.applier.withhold_kubelet_args(spec) {
            tracing::warn!("cannot start the kubelet without kubelet_args: {error:#}");
            self.early_failures -= 1;
        } else {
            console::warn("the kubelet keeps ending, so it starts without kubelet_args; see its log, and mend them");
        }
        true
    }

    async fn apply(&mut self, wanted: &Versioned) {
        let applied = self.applier.apply(&wanted.spec).await;
        let mut applied = applied.unwrap_or_else(|error| Applied {
            faults: vec![Fault::new(Part::Services, "cannot configure the services", &error)],
            disturbed: false,
        });
        if let Err(error) = self.update_firewall(&wanted.spec).await {
            applied.faults.push(Fault::new(Part::Firewall, "the firewall keeps its open ports", &error));
        }
        if applied.disturbed {
            self.probations.extend(SERVICES.map(|program| (program, Probation::begin(Instant::now()))));
        }
        self.faults = applied.faults;
    }

    async fn update_firewall(&mut self, spec: &ClusterSpec) -> Result<()> {
        // Without ranges the chains are refilled and stay hooked, so no packet is lost.
        let wanted = Firewall { ranges: None, ..firewall(spec, self.role) };
        if wanted.traffic != self.firewall.traffic {
            wanted.apply().await?;
            tracing::info!("the firewall has the new open ports");
            self.firewall = wanted;
        }
        Ok(())
    }

    /// Says nothing of a version while its services may still fail, unless it has failed already.
    async fn judge(&mut self, wanted: &Versioned) {
        let (mut faults, mut is_settled) = (self.faults.clone(), true);
        for program in SERVICES {
            match self.observe(program).await {
                Health::Good => self.probations.retain(|name, _| *name != program),
                Health::Unknown => is_settled = false,
                Health::Bad(cause) => faults.push(Fault { part: Part::Services, cause }),
            }
        }
        let held = self.spec.get();
        let own = faults.iter().find(|fault| fault.part.differs(&held, &wanted.spec));
        if !is_settled && own.is_none() {
            return;
        }
        let fault = own.or(faults.first()).map(|fault| fault.cause.clone()).unwrap_or_default();
        self.report(Outcome { version: wanted.version, fault, fails_trial: own.is_some() });
    }

    fn report(&self, outcome: Outcome) {
        self.report.send_if_modified(|report| std::mem::replace(&mut report.outcome, outcome.clone()) != outcome);
    }

    async fn observe(&mut self, program: &'static str) -> Health {
        let is_up = self.applier.site.machine.is_up(program).await;
        if is_up && !self.probations.contains_key(program) {
            return Health::Good;
        }
        let service = self.service(program).await;
        let now = Instant::now();
        let probation = self.probations.entry(program).or_insert_with(|| Probation::begin(now));
        probation.observe(now, is_up, &service, self.peers.timing)
    }

    async fn service(&self, program: &str) -> ServiceReport {
        let services = self.applier.site.machine.services().await.unwrap_or_default();
        let listed = services.into_iter().find(|service| service.name == program);
        listed.unwrap_or_else(|| ServiceReport { name: program.into(), ..Default::default() })
    }
}
