//! The machine underneath: TPM, network, disks and processes. The only place for `unsafe`.

#[cfg(feature = "agent")]
mod agent_log;
#[cfg(feature = "agent")]
pub mod button;
pub mod cache;
#[cfg(feature = "agent")]
pub mod cgroup;
#[cfg(feature = "agent")]
pub mod child;
#[cfg(feature = "agent")]
pub mod clock;
#[cfg(feature = "agent")]
pub mod cpu;
#[cfg(feature = "agent")]
pub mod device_mapper;
pub mod files;
#[cfg(feature = "agent")]
pub mod guest;
#[cfg(feature = "agent")]
pub mod hardware;
#[cfg(feature = "agent")]
pub mod journal;
pub mod namespace;
pub mod net;
#[cfg(feature = "agent")]
pub mod partitions;
pub mod pins;
pub mod power;
pub mod program;
#[cfg(feature = "agent")]
pub mod pulse;
pub mod readiness;
pub mod source;
#[cfg(feature = "agent")]
pub mod state_disk;
#[cfg(feature = "agent")]
pub mod tags;
pub mod tools;
#[cfg(feature = "agent")]
pub mod tpm;
#[cfg(feature = "agent")]
pub mod volume_file;
#[cfg(feature = "agent")]
pub mod watchdog;

/// No value behind these locks is ever half changed.
#[cfg(feature = "agent")]
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
