//! The node's network: names, the underlay, the mesh, the firewall and the pods' links.

#[cfg(feature = "agent")]
pub mod attachments;
#[cfg(feature = "agent")]
pub mod cni;
#[cfg(feature = "agent")]
mod dhcp;
#[cfg(feature = "agent")]
pub mod firewall;
#[cfg(feature = "agent")]
mod forwarding;
#[cfg(feature = "agent")]
pub mod mesh;
#[cfg(feature = "agent")]
mod netlink;
#[cfg(feature = "agent")]
pub mod observer;
mod resolver;
pub mod settings;
#[cfg(feature = "agent")]
pub mod sntp;
#[cfg(feature = "agent")]
pub mod underlay;

#[cfg(feature = "agent")]
pub use dhcp::{Reply as DhcpReply, udp_payload};
#[cfg(feature = "agent")]
pub use forwarding::enable_forwarding;
pub use resolver::{ask_server, resolve, resolve_under};
