//! How the agent shows PID 1 that it does not hang: it keeps changing the date of a file in memory.

use std::convert::Infallible;
use std::fs::File;
use std::path::Path;
use std::time::{Duration, SystemTime};

pub const FILE: &str = "/run/cairnd.pulse";
const INTERVAL: Duration = Duration::from_secs(5);

/// It stops when the task that polls it is stuck, and when all of the runtime's workers are.
pub async fn keep_beating(file: &Path) -> Infallible {
    loop {
        if let Err(error) = beat(file) {
            tracing::warn!("cannot write {}, so PID 1 will take the agent for hung: {error}", file.display());
        }
        let _ = tokio::spawn(tokio::time::sleep(INTERVAL)).await;
    }
}

/// The file stays empty, so this works on a full file system.
pub fn beat(file: &Path) -> std::io::Result<()> {
    File::create(file)?.set_modified(SystemTime::now())
}

/// Differs after each beat. The clock may be stepped, so the value itself says nothing.
pub fn last_beat(file: &Path) -> Option<SystemTime> {
    file.metadata().and_then(|metadata| metadata.modified()).ok()
}
