//! What a node tells of itself in place of a shell: its logs, a report, and metrics.

pub mod history;
pub mod kernel;
pub mod metrics;
pub mod pod_logs;
pub mod reading;
pub mod report;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::time::ClockId;

/// A log that the agent does not hold in its own memory.
pub struct LogSource {
    pub name: String,
    /// A pod's log is on the state disk already.
    pub is_pod: bool,
}

pub fn unix_micros(time: SystemTime) -> i64 {
    let passed = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
    passed.as_micros().try_into().unwrap_or(i64::MAX)
}

pub fn uptime() -> Duration {
    ClockId::CLOCK_MONOTONIC.now().map(Duration::from).unwrap_or_default()
}

/// In order. A folder that cannot be read has none.
pub fn children(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
