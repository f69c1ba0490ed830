//! Cairn turns confidential VMs into a Kubernetes cluster whose owner can prove what every node runs.
//!
//! The modules are listed in layers. Each imports only from the groups below its own.

#[cfg(feature = "agent")]
pub mod agent;
pub mod cli;
#[cfg(feature = "agent")]
pub mod init;

pub mod image;
#[cfg(feature = "agent")]
pub mod kube;
pub mod local;
#[cfg(feature = "agent")]
pub mod registry;

pub mod channel;
pub mod platform;

pub mod evidence;
pub mod host;

pub mod model;
