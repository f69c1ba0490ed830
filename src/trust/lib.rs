//! A node's lifecycle, the admission of others, the access gate, and every secret. An auditor reads this first.
//!
//! Start at `lifecycle`: [`Booted`] becomes [`Unprovisioned`] or [`Locked`], then [`Enrolled`], [`Mounted`] and
//! [`Member`]. A control plane's member also has an [`Authority`], which decides in `admission` who gets a secret.
//! Calls reach the node through the [`gate`] and [`Node`].
//!
//! No key is a public field, and controllers get only narrow capabilities, such as [`Member::open_mesh`]. Keys leave in
//! three ways: in the replies of [`Node`], which only the RPC services hold; to the kernel, through [`Surroundings`];
//! and to Kubernetes, through [`Issuer::write_pki`], [`Issuer::kms_keys`] and the kubelet's credentials.
//!
//! This stops a mistake, and not hostile code: all crates run in one process, which can read the node's files.

mod admission;
mod attester;
mod authority;
mod boot;
mod bundle;
mod calling;
mod disk;
mod folder;
mod founding;
pub mod gate;
mod header;
mod issuer;
mod joining;
mod keys;
mod lifecycle;
mod member;
mod node;
mod operators;
mod own;
mod peers;
mod phase;
mod renewal;
mod revocations;
mod saved;
mod spec;
mod status;
mod stored;
mod unlocking;

pub use admission::Admitted;
pub use attester::{Attester, Endorsements, QuoteService};
pub use authority::Authority;
pub use boot::{Boot, Exit, Shutdown, Surroundings};
pub use bundle::JoinBundle;
pub use calling::{Answer, Call, CallError, Grpc, Hints, Transport};
pub use folder::{Folder, Mark, Note};
pub use header::Header;
pub use issuer::Issuer;
pub use lifecycle::{Booted, Enrolled, Found, Locked, Mounted, Unprovisioned};
pub use member::Member;
pub use node::{Node, Observer};
pub use operators::Operators;
pub use peers::{Peers, Route};
pub use renewal::Renewal;
pub use saved::Saved;
pub use spec::{Spec, Versioned};
pub use status::{Console, Event, Status, Step};
pub use stored::Stored;
