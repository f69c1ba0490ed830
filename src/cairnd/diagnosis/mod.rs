//! What a node tells of itself in place of a shell: its logs, a report, and metrics.

pub mod history;
pub mod metrics;
pub mod reading;
pub mod report;

use std::path::PathBuf;
use std::sync::Arc;

use cairn_trust::{Observer, Status};
use tokio::sync::watch;

use crate::clock::ClockReading;
use crate::controller::Health;
use crate::environment::{Environment, Image};
use crate::logs::Logs;
use crate::machine::Machine;

/// What they are read from. It holds no key.
pub struct Diagnosis {
    pub environment: Environment,
    pub machine: Arc<dyn Machine>,
    pub image: Arc<Image>,
    pub logs: Logs,
    pub status: Arc<Status>,
    pub node: Observer,
    pub clock: watch::Receiver<Option<ClockReading>>,
    pub controllers: Health,
    pub run_folder: PathBuf,
    pub state_folder: PathBuf,
}
