//! The cluster's specification with its version, by which no node ever takes an older one.

use std::sync::Arc;

use cairn_api::{self as api, required};
use cairn_model::{ClusterSpec, Invalid, Role};

#[derive(Clone)]
pub struct Versioned {
    /// The cluster's generation in the upper half, so that a restore comes after every change before it.
    pub version: u64,
    pub spec: Arc<ClusterSpec>,
}

impl Versioned {
    /// As Init gave it.
    pub fn first(spec: &ClusterSpec, generation: u32) -> Self {
        Self { version: u64::from(generation) << u32::BITS, spec: Arc::new(spec.clone()) }
    }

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
