//! Follows the specification, and reports a version only once it is in force and the services are healthy with it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;

use cairn_api::ServiceReport;
use cairn_host::net::firewall::Firewall;
use cairn_host::tpm::Measured;
use tokio::time::{Instant, sleep};

use super::probation::{Health, Probation};
use super::settings::{self, Fault, Part};
use super::{Member, firewall};
use crate::Agent;
use crate::spec::Versioned;

/// How many times `silence` a node may go unheard before it gives up a trial.
const CUT_OFF: u32 = 2;
const SERVICES: [&str; 2] = ["containerd", "kubelet"];

/// How the last version that the node has finished trying came out.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Outcome {
    pub version: u64,
    /// Empty if it is in force.
    pub fault: String,
    pub fails_trial: bool,
}

struct Keeper {
    agent: Arc<Agent>,
    member: Arc<Member>,
    measured: Measured,
    firewall: Firewall,
    /// What the last attempt could not put in force.
    faults: Vec<Fault>,
    /// The services that have not settled.
    probations: BTreeMap<&'static str, Probation>,
    /// The version of a trial that it has given up.
    abandoned: Option<u64>,
}

/// Returns once the services have their settings, and leaves a task that follows the changes.
pub async fn start(agent: &Arc<Agent>, member: &Arc<Member>, measured: &Measured, firewall: Firewall) {
    let configure = || async {
        let spec = member.wanted.borrow().spec.clone();
        settings::apply(agent, &spec, measured).await
    };
    agent.status.step("putting the settings in force", configure).await;
    let (agent, member, measured) = (agent.clone(), member.clone(), measured.clone());
    let probations = SERVICES.map(|program| (program, Probation::begin(Instant::now()))).into();
    tokio::spawn(Keeper { agent, member, measured, firewall, faults: Vec::new(), probations, abandoned: None }.run());
}

impl Keeper {
    async fn run(mut self) -> Infallible {
        let (timing, mut specs) = (self.agent.environment.timing, self.member.wanted.subscribe());
        let (mut attempt, mut rescue) = (None::<(Versioned, Instant)>, settings::Rescue::default());
        loop {
            let offered = specs.borrow_and_update().clone();
            let is_abandoned = self.abandons(&offered);
            let wanted = if is_abandoned { self.member.versioned_spec() } else { offered.clone() };
            let is_rescued = rescue.look(&self.agent, &wanted.spec).await;
            let is_due = attempt.as_ref().is_none_or(|(tried, at)| {
                !Arc::ptr_eq(&tried.spec, &wanted.spec) || (!self.faults.is_empty() && at.elapsed() > timing.silence)
            });
            if is_due || is_rescued {
                self.apply(&wanted).await;
                attempt = Some((wanted.clone(), Instant::now()));
            }
            if is_abandoned {
                let fault = "it reached no control plane while it tried the change".into();
                self.report(Outcome { version: offered.version, fault, fails_trial: true });
            } else {
                self.judge(&wanted).await;
            }
            tokio::select! {
                _ = specs.changed() => {}
                () = sleep(timing.heartbeat) => {}
            }
        }
    }

    /// A change that cuts the node off also keeps the word to go back from reaching it.
    fn abandons(&mut self, offered: &Versioned) -> bool {
        let limit = self.agent.environment.timing.silence * CUT_OFF;
        if self.member.heard.borrow().is_some_and(|heard| heard.elapsed() > limit) {
            self.abandoned = Some(offered.version);
        }
        self.abandoned == Some(offered.version) && offered.version > self.member.versioned.borrow().version
    }

    async fn apply(&mut self, wanted: &Versioned) {
        let applied = settings::apply(&self.agent, &wanted.spec, &self.measured).await;
        let mut applied = applied.unwrap_or_else(|error| settings::Applied {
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
        let held = self.member.spec();
        let own = faults.iter().find(|fault| fault.part.differs(&held, &wanted.spec));
        if !is_settled && own.is_none() {
            return;
        }
        let fault = own.or(faults.first()).map(|fault| fault.cause.clone()).unwrap_or_default();
        self.report(Outcome { version: wanted.version, fault, fails_trial: own.is_some() });
    }

    fn report(&self, outcome: Outcome) {
        self.member.report.send_if_modified(|report| {
            if !outcome.fault.is_empty() && outcome.fault != report.outcome.fault {
                tracing::warn!("the specification is not in force: {}", outcome.fault);
            }
            std::mem::replace(&mut report.outcome, outcome.clone()) != outcome
        });
    }

    async fn observe(&mut self) -> Vec<Health> {
        let (machine, timing) = (&self.agent.machine, self.agent.environment.timing);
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
