//! `cairn config`: checks and writes configuration files.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::Subcommand;

use super::Context;
use crate::host::files;
use crate::model::NodeConfig;

#[derive(Subcommand)]
pub enum Command {
    /// Check a file and print it as understood
    Check { file: PathBuf },
}

pub fn run(command: Command, context: &Context) -> Result<()> {
    let Command::Check { file } = command;
    let bytes = files::read(&file, NodeConfig::MAX_BYTES)?;
    let config = NodeConfig::parse(&bytes).with_context(|| file.display().to_string())?;
    context.output.result(&config, toml::to_string(&config)?)
}
