//! The machine underneath: TPM, network, disks and processes. The only place for `unsafe`.

pub mod files;
pub mod net;
