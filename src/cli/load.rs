//! `cairn node load`: container images that come from no registry.

use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, bail};
use clap::Subcommand;
use futures::StreamExt;
use serde_json::json;
use tokio_util::io::ReaderStream;

use super::Context;
use super::cluster::{error_of, locate};
use super::workspace::Workspace;
use crate::channel::api::{self, node_client::NodeClient};
use crate::channel::{self, Expect};
use crate::model::Invalid;

const CHUNK_BYTES: usize = 64 << 10;

#[derive(Subcommand)]
pub enum Command {
    /// Put an OCI archive on nodes
    Load {
        file: PathBuf,
        /// Names, IDs, or the endpoints at which they were added
        #[arg(required = true)]
        nodes: Vec<String>,
    },
}

pub async fn run(command: Command, context: &Context) -> Result<()> {
    match command {
        Command::Load { file, nodes } => load(&file, &nodes, context).await,
    }
}

async fn load(file: &Path, nodes: &[String], context: &Context) -> Result<()> {
    let workspace = Workspace::open(context)?;
    let owner = workspace.owner()?;
    if !file.is_file() {
        bail!(Invalid(format!("{} is not a file; give an OCI archive", file.display())));
    }
    for node in nodes {
        let archive = tokio::fs::File::open(file).await.with_context(|| format!("cannot read {}", file.display()))?;
        context.output.step(format_args!("Loading {} on {node}", file.display()));
        let (id, endpoint) = locate(node, context).await?;
        let channel = channel::dial_member(&endpoint, &owner.credentials, Expect::Node(id)).await?;
        // A read that fails ends the stream, and containerd refuses the short archive.
        let chunks = ReaderStream::with_capacity(archive, CHUNK_BYTES)
            .filter_map(async |chunk| Some(api::LoadImageRequest { chunk: chunk.ok()?.into() }));
        NodeClient::new(channel).load_image(chunks).await.map_err(|status| error_of(&status)).context(node.clone())?;
    }
    context.output.result(&json!({ "nodes": nodes }), format_args!("Loaded {}.", file.display()))
}
