//! The machine underneath: TPM, network, disks and processes. The only place for `unsafe`.

#[cfg(feature = "agent")]
pub mod button;
pub mod cache;
#[cfg(feature = "agent")]
pub mod cgroup;
#[cfg(feature = "agent")]
pub mod child;
#[cfg(feature = "agent")]
pub mod cpu;
#[cfg(feature = "agent")]
pub mod device_mapper;
pub mod files;
pub mod namespace;
pub mod net;
#[cfg(feature = "agent")]
pub mod partitions;
pub mod pins;
pub mod power;
pub mod program;
#[cfg(feature = "agent")]
pub mod state_disk;
pub mod tools;
#[cfg(feature = "agent")]
pub mod tpm;
