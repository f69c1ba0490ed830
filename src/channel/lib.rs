//! Attested and mutual TLS on the agent's port, and the certificates behind them.

pub mod archive;
mod caller;
mod certificates;
mod client;
mod credentials;
mod deed;
mod error;
pub mod exchange;
mod server;
pub mod statement;
pub mod tls;
mod trust;

mod attester;

pub use attester::Attest;
pub use caller::{Caller, ConnectionId, Via, Who};
pub use certificates::{Chain, ClusterCa, Principal, certify_cluster_ca, owner_root_pem};
pub use client::{Expect, dial_attested, dial_member, dial_recorded};
pub use client::{dial_join, dial_rejoin, dial_renew};
pub use credentials::Credentials;
pub use deed::DiskKeyBinding;
pub use error::{Error, Unreachable};
pub use server::{OnRefusal, Paused, Server, listen};
pub use tls::{CONTROL_PLANE_NAME, EXPORTER_LABEL};
