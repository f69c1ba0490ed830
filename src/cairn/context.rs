//! What every command is given, and the runtime on which it runs.

use std::path::PathBuf;

use anyhow::Result;

use super::output::Output;
use super::secrets::Unlocked;

pub struct Context {
    /// As the user named it. Each command has its own default.
    pub workspace: Option<PathBuf>,
    pub output: Output,
    pub unlocked: Unlocked,
}

/// Runs the asynchronous part of a command.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_multi_thread().enable_all().build()?.block_on(work)
}
