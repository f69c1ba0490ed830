//! The machine underneath: TPM, network, disks and processes. The only place for `unsafe`.

#[cfg(feature = "agent")]
pub mod button;
pub mod cache;
pub mod files;
pub mod namespace;
pub mod net;
pub mod program;
pub mod tools;
