//! The node's network, with real packets between namespaces.

#[cfg(feature = "agent")]
mod cluster;
#[cfg(feature = "agent")]
mod firewall;
#[cfg(feature = "agent")]
mod mesh;
mod namespaces;
#[cfg(feature = "agent")]
mod paths;
#[cfg(feature = "agent")]
mod policy;
pub mod probes;
mod resolver;
#[cfg(feature = "agent")]
mod time;
#[cfg(feature = "agent")]
mod traffic;
#[cfg(feature = "agent")]
mod underlay;
