//! What each cloud offers to tie a virtual TPM to a machine.

pub mod azure;
pub mod gcp;
pub mod nitro;
