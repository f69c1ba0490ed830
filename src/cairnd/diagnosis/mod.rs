//! What a node tells of itself in place of a shell: its logs, a report, and metrics.

pub mod history;
pub mod metrics;
pub mod reading;
pub mod report;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use cairn_trust::Observer;

use crate::controller::Health;
use crate::site::Site;

/// For each thing that is read. What is in memory matters most when the disk hangs.
const TIME_LIMIT: Duration = Duration::from_secs(20);

/// What they are read from. It holds no key.
pub struct Diagnosis {
    pub site: Arc<Site>,
    pub node: Observer,
    pub controllers: Health,
    pub state_folder: PathBuf,
}

async fn in_time<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(TIME_LIMIT, work).await.context("no answer in time")?
}
