//! `cairn image`: builds node images and predicts their measurements.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use clap::Subcommand;

use super::Context;
use crate::image;

#[derive(Subcommand)]
pub enum Command {
    /// Build a node image: cairn.raw, the disk, and cairn.efi, its UKI
    Build {
        /// The static cairnd to put in it [default: cairnd beside this program]
        #[arg(long, value_name = "FILE")]
        agent: Option<PathBuf>,
        /// The folder for the two files
        #[arg(long, value_name = "DIR", default_value = "build/image")]
        output: PathBuf,
    },
    /// Predict an image's measurements from its file, as an entry for policy.toml
    Measure(super::measure::Arguments),
}

pub fn run(command: Command, context: &Context) -> Result<()> {
    match command {
        Command::Build { agent, output } => build(agent, output, context),
        Command::Measure(arguments) => super::measure::run(&arguments, context),
    }
}

fn build(agent: Option<PathBuf>, output: PathBuf, context: &Context) -> Result<()> {
    let agent = match agent {
        Some(agent) => agent,
        None => std::env::current_exe().context("cannot find cairnd; name it with --agent")?.with_file_name("cairnd"),
    };
    let built = image::build::build(&agent, &output, &|message| context.output.step(message))?;
    let state = if built.rebuilt { "Built" } else { "Up to date:" };
    context.output.result(&built, format_args!("{state} {} and {}", built.disk.display(), built.uki.display()))
}
