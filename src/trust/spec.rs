//! The cluster's specification: the one place where a node holds it.

use std::sync::Arc;

use anyhow::Result;
use cairn_api::{self as api, required};
use cairn_model::{ClusterSpec, Invalid, Role};
use tokio::sync::watch;

use crate::stored::Stored;

/// On the state disk.
const FILE: &str = "spec.pb";

/// A specification with its version, by which no node ever takes an older one.
#[derive(Clone)]
pub struct Versioned {
    /// The cluster's generation in the upper half, so that a restore comes after every change before it.
    pub version: u64,
    pub spec: Arc<ClusterSpec>,
}

#[derive(Clone)]
pub struct Spec(watch::Sender<Versions>);

pub struct Versions {
    held: Versioned,
    /// It is never saved, so a reboot ends even a trial that cuts the node off.
    on_trial: Option<Versioned>,
}

impl Spec {
    pub(crate) fn new(held: Versioned) -> Self {
        Self(watch::Sender::new(Versions { held, on_trial: None }))
    }

    /// The one that holds for the cluster.
    pub fn get(&self) -> Arc<ClusterSpec> {
        self.held().spec
    }

    pub fn held(&self) -> Versioned {
        self.0.borrow().held.clone()
    }

    /// What this node's own services are to run with: the one that holds, or a later one that is on trial.
    pub fn wanted(&self) -> Versioned {
        let versions = self.0.borrow();
        versions.held.clone().or_later(versions.on_trial.clone())
    }

    pub fn subscribe(&self) -> watch::Receiver<Versions> {
        self.0.subscribe()
    }

    /// Resolves once this version or a later one holds.
    pub async fn until_held(&self, version: u64) {
        // It fails only without a sender, and `self` holds one.
        let _ = self.subscribe().wait_for(|versions| versions.held.version >= version).await;
    }

    /// Takes the one that an earlier boot saved, if it is later than the join bundle's.
    pub(crate) fn load(&self, stored: &Stored) -> Result<()> {
        let saved = stored.folder.read_secret::<api::VersionedSpec>(FILE)?.map(Versioned::try_from).transpose()?;
        self.0.send_modify(|versions| versions.held = versions.held.clone().or_later(saved));
        Ok(())
    }

    /// Ignores all but a later version. It is on the disk before anything acts on it, so no reboot takes it back.
    ///
    /// One controller calls this: a worker's session, or on a control plane the one that follows etcd.
    pub fn adopt(&self, message: api::VersionedSpec, stored: &Stored) -> Result<()> {
        if message.version > self.held().version {
            let new = Versioned::try_from(message.clone())?;
            stored.folder.write_secret(FILE, &message)?;
            self.0.send_modify(|versions| versions.held = new);
            tracing::info!("the cluster's specification has changed");
        }
        Ok(())
    }

    pub fn begin_trial(&self, trial: Versioned) {
        if trial.version > self.wanted().version {
            self.0.send_modify(|versions| versions.on_trial = Some(trial));
            tracing::info!("trying a new specification");
        }
    }
}

impl Versioned {
    pub fn or_later(self, other: Option<Self>) -> Self {
        other.filter(|other| other.version > self.version).unwrap_or(self)
    }

    /// What a node of this role may know of it.
    pub fn message(&self, role: Role) -> api::VersionedSpec {
        api::VersionedSpec { version: self.version, spec: Some((&self.spec.for_role(role)).into()) }
    }
}

impl TryFrom<api::VersionedSpec> for Versioned {
    type Error = Invalid;

    fn try_from(message: api::VersionedSpec) -> Result<Self, Invalid> {
        let spec: ClusterSpec = required("spec", message.spec)?;
        Ok(Self { version: message.version, spec: Arc::new(spec) })
    }
}
