//! NetworkPolicy. A control plane watches the objects and resolves them to addresses and ports for each node. The node
//! compiles its share to nftables.

mod addresses;
mod compile;
mod enforce;
mod objects;
mod resolve;
mod rules;
mod watch;

pub use compile::{TABLE, compile};
pub use enforce::{enforce, hold_new_pods};
pub use objects::{Cluster, Kind, Namespace, Object, Pod, Policy};
pub use resolve::{PodRanges, Resolved};
pub use rules::NodeRules;
pub use watch::Watcher;
