//! Puts the owner's settings in force on this node: name servers, sysctls, containerd and the kubelet.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use cairn_host::tpm::Measured;
use cairn_kube::launch::Launch;
use cairn_kube::{containerd, kubelet};
use cairn_model::{ClusterSpec, Digest};
use cairn_os::files;
use cairn_os::tasks::filled;
use cairn_trust::{Folder, Note};
use serde::{Deserialize, Serialize};

use super::probation::FAILURES;
use crate::environment::UnderlayState;
use crate::machine::Machine;
use crate::systemd::resolved;
use crate::{console, name_servers};

/// What has been done in this boot.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct InForce {
    /// The digest of what each service was given.
    services: BTreeMap<String, String>,
    /// The value that each sysctl had before.
    originals: BTreeMap<String, String>,
    sysctls: BTreeMap<String, String>,
    /// The digest of the arguments that a [`Rescue`] took from the kubelet.
    withheld: Option<String>,
}

pub struct Applier {
    pub machine: Arc<dyn Machine>,
    pub measured: Measured,
    pub root: PathBuf,
    pub this_boot: Folder,
    pub underlay: UnderlayState,
}

pub struct Applied {
    pub faults: Vec<Fault>,
    /// Whether it changed something that may stop a service.
    pub disturbed: bool,
}

/// Something of a specification that is not in force.
#[derive(Clone)]
pub struct Fault {
    pub part: Part,
    pub cause: String,
}

#[derive(Clone)]
pub enum Part {
    Firewall,
    NameServers,
    Sysctl(String),
    Services,
}

impl Fault {
    pub fn new(part: Part, what: &str, error: &anyhow::Error) -> Self {
        Self { part, cause: format!("{what}: {error:#}") }
    }
}

impl Part {
    /// Whether the step from one specification to the other can be the cause of a fault here.
    pub fn differs(&self, old: &ClusterSpec, new: &ClusterSpec) -> bool {
        let (before, after) = (&old.settings, &new.settings);
        match self {
            Self::Firewall => old.traffic != new.traffic,
            Self::NameServers => before.dns != after.dns,
            Self::Sysctl(name) => before.sysctls.get(name) != after.sysctls.get(name),
            Self::Services => {
                // What is the node's own is the same on both sides, so any root and address will do.
                let runtime = |spec| containerd::launch("".as_ref(), spec, Default::default(), false);
                let launches = |spec| [runtime(spec), kubelet::launch(spec)].map(|launch| digest(&launch).ok());
                before.sysctls != after.sysctls || launches(old) != launches(new)
            }
        }
    }
}

/// A control plane hears of a correction only from its etcd, which the kubelet starts. So until then, a kubelet that
/// keeps ending loses the owner's arguments.
#[derive(Default)]
pub struct Rescue {
    failures: u32,
}

impl Rescue {
    /// Returns whether the settings must be applied again.
    pub async fn look(&mut self, applier: &Applier, spec: &ClusterSpec) -> bool {
        if spec.settings.kubelet_args.is_empty() || self.failures >= FAILURES {
            return false;
        }
        let services = applier.machine.services().await.unwrap_or_default();
        let has_ended = services.iter().any(|it| it.name == "kubelet" && !it.running && !it.last_exit.is_empty());
        self.failures += u32::from(has_ended);
        if self.failures < FAILURES {
            return false;
        }
        match applier.withhold(&kubelet::launch(spec)) {
            Ok(()) => {
                console::warn("the kubelet keeps ending, so it starts without kubelet_args; see its log, and mend them")
            }
            Err(error) => {
                tracing::warn!("cannot start the kubelet without kubelet_args: {error:#}");
                self.failures -= 1;
            }
        }
        true
    }
}

impl Applier {
    fn withhold(&self, launch: &Launch) -> Result<()> {
        let in_force: InForce = self.this_boot.note(Note::Settings)?.unwrap_or_default();
        self.this_boot.save_note(Note::Settings, &InForce { withheld: Some(digest(launch)?), ..in_force })
    }

    /// It fails only if the services have no settings to start with. Another fault must not keep the node out of the
    /// cluster, where it can be corrected.
    pub async fn apply(&self, spec: &ClusterSpec) -> Result<Applied> {
        let before: InForce = self.this_boot.note(Note::Settings)?.unwrap_or_default();
        let mut now = InForce { sysctls: spec.settings.sysctls.clone(), ..before.clone() };
        let mut faults = self.set_sysctls(&now.sysctls, &mut now.originals).await;
        let configured = self.configure_services(spec, &mut now).await;
        if now != before {
            self.this_boot.save_note(Note::Settings, &now)?;
        }
        faults.extend(configured?);
        Ok(Applied { faults, disturbed: now.services != before.services || now.sysctls != before.sysctls })
    }

    async fn set_sysctls(
        &self,
        wanted: &BTreeMap<String, String>,
        originals: &mut BTreeMap<String, String>,
    ) -> Vec<Fault> {
        // One that is no longer wanted gets its earlier value back.
        let mut values = originals.clone();
        values.extend(wanted.clone());
        let mut faults = Vec::new();
        for (name, value) in values {
            match self.machine.replace_sysctl(&self.measured, &name, &value).await {
                Ok(earlier) if wanted.contains_key(&name) => {
                    originals.entry(name).or_insert(earlier);
                }
                Ok(_) => drop(originals.remove(&name)),
                Err(error) => {
                    faults.push(Fault::new(
                        Part::Sysctl(name.clone()),
                        &format!("cannot set the sysctl {name}"),
                        &error,
                    ));
                }
            }
        }
        faults
    }

    async fn configure_services(&self, spec: &ClusterSpec, in_force: &mut InForce) -> Result<Vec<Fault>> {
        let (systemd, dns) = (self.machine.has_systemd(), &spec.settings.dns);
        let mut faults = Vec::new();
        name_servers::set(&self.root, dns)?;
        if systemd && let Err(error) = resolved::use_name_servers(dns).await {
            faults.push(Fault::new(Part::NameServers, "the system keeps its own name servers", &error));
        }
        let underlay = filled(&self.underlay).await.address;
        let runtime = containerd::launch(&self.root, spec, underlay, systemd);
        let mut kubelet = kubelet::launch(spec);
        if in_force.withheld == Some(digest(&kubelet)?) {
            kubelet.arguments.clear();
            let cause = "the kubelet runs without kubelet_args, since it kept ending with them".into();
            faults.push(Fault { part: Part::Services, cause });
        }
        for launch in [runtime, kubelet] {
            let digest = digest(&launch)?;
            let restart = in_force.services.get(launch.program).is_some_and(|earlier| *earlier != digest);
            for (path, content) in &launch.files {
                files::write(path, content, files::SECRET)?;
            }
            self.machine.configure(&self.measured, &launch, restart).await?;
            in_force.services.insert(launch.program.to_owned(), digest);
        }
        Ok(faults)
    }
}

fn digest(launch: &Launch) -> Result<String> {
    Ok(Digest::of(serde_json::to_vec(launch)?).to_string())
}
