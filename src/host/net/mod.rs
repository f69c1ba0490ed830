//! The node's network: names, the underlay, the mesh, the firewall and the pods' links.

mod resolver;

pub use resolver::{resolve, resolve_under};
