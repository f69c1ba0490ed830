//! `cairn node load` and `cairn node unload`: container images that come from no registry.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context as _, Result, bail, ensure};
use cairn_api as api;
use cairn_api::node_client::NodeClient;
use cairn_image::oci_names;
use cairn_model::Invalid;
use cairn_model::text::quoted;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_stream::wrappers::ReceiverStream;

use super::cluster::{dial_named, error_of};
use super::context::Context;
use super::workspace::Workspace;

const CHUNK_BYTES: u64 = 64 << 10;
const CHUNKS_AHEAD: usize = 16;

pub async fn load(file: &Path, nodes: &[String], context: &Context) -> Result<()> {
    let owner = Workspace::open(context)?.owner()?;
    let path = file.display();
    ensure!(file.is_file(), Invalid(format!("{path} is not a file; give an OCI archive")));
    let unreadable = || format!("cannot read {path}");
    let archive = oci_names::open(file).with_context(unreadable)?;
    let unnamed = oci_names::check(archive).map_err(|error| Invalid(format!("cannot load {path}: {error:#}")))?;
    if unnamed > 0 {
        context.output.note(format_args!("warning: no pod can use {unnamed} of its images, which lack a full name"));
    }
    let mut images = BTreeSet::new();
    let mut by_digest = BTreeSet::new();
    for node in nodes {
        context.output.step(format_args!("Loading {path} on {node}"));
        let mut client = NodeClient::new(dial_named(node, &owner.credentials, context).await?);
        let archive = oci_names::open(file).with_context(unreadable)?;
        let (sender, chunks) = mpsc::channel(CHUNKS_AHEAD);
        let reading = spawn_blocking(move || send_chunks(archive, &sender));
        let loaded = client.load_image(ReceiverStream::new(chunks)).await;
        let loaded = loaded.map_err(error_of).context(node.clone())?.into_inner();
        images.extend(loaded.images);
        by_digest.extend(loaded.by_digest);
        reading.await?.with_context(unreadable)?;
    }
    let listed: String = images.union(&by_digest).map(|image| format!("\n  {image}")).collect();
    let result = json!({ "nodes": nodes, "images": images, "by_digest": by_digest });
    context.output.result(&result, format_args!("Loaded {path}.{listed}"))
}

/// Until the archive or the call ends.
fn send_chunks(mut archive: impl Read, sender: &mpsc::Sender<api::LoadImageRequest>) -> io::Result<()> {
    loop {
        let mut chunk = Vec::new();
        archive.by_ref().take(CHUNK_BYTES).read_to_end(&mut chunk)?;
        if chunk.is_empty() || sender.blocking_send(api::LoadImageRequest { chunk }).is_err() {
            return Ok(());
        }
    }
}

pub async fn unload(image: &str, nodes: &[String], context: &Context) -> Result<()> {
    let owner = Workspace::open(context)?.owner()?;
    let (mut holders, mut loaded) = (Vec::new(), BTreeSet::new());
    for node in nodes {
        let request = api::UnloadImageRequest { image: image.into() };
        let reply = NodeClient::new(dial_named(node, &owner.credentials, context).await?).unload_image(request).await;
        let had = reply.map_err(error_of).context(node.clone())?.into_inner().loaded;
        if had.iter().any(|name| name == image) {
            holders.push(node.as_str());
        }
        loaded.extend(had);
    }
    if holders.is_empty() {
        let others = if loaded.is_empty() { "none".into() } else { Vec::from_iter(loaded).join(", ") };
        bail!(Invalid(format!("these nodes have no loaded image {}; they have {others}", quoted(image))));
    }
    let text = format!("Unloaded {image} from {}.", holders.join(", "));
    context.output.result(&json!({ "nodes": holders, "image": image }), text)
}
