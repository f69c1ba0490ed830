//! `cairn support`: one archive for whoever helps with a cluster.
//!
//! No file is copied into it. Each entry is made from values that are named here, so a new secret stays out.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use cairn_api as api;
use cairn_channel::Unreachable;
use cairn_model::text::{printable, printable_json};
use cairn_model::{ClusterId, Endpoint, Invalid, NodeId, NodeName};
use cairn_os::files;
use clap::Args;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use futures::StreamExt;
use serde_json::{Value, json};

use super::cluster::{Cluster, Overview};
use super::context::Context;
use super::destination::Destination;
use super::direct::Caller;
use super::input::MAX_FILE_BYTES;
use super::inspect::Report;
use super::workspace::Workspace;
use super::{logs, status, times};

const NODES_AT_ONCE: usize = 16;
const FOLDER: &str = "cairn-support";
const SETTINGS: &str = "workspace.json";

#[derive(Args)]
pub struct Arguments {
    /// Only these members [default: all]
    nodes: Vec<NodeName>,
    /// The archive's file, or - for standard output [default: cairn-support-TIME.tar.gz]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

type Places = BTreeMap<NodeName, (NodeId, Endpoint)>;
/// Files by name, or why each is missing.
type Entries = Vec<(&'static str, Result<String>)>;

pub async fn run(arguments: Arguments, context: &Context) -> Result<()> {
    let workspace = Workspace::open(context)?;
    let caller = &Caller::of(&workspace)?;
    let now = times::now();
    let path = arguments.output.unwrap_or_else(|| format!("{FOLDER}-{now}.tar.gz").into());
    let cluster = workspace.facts()?.cluster_id;
    let is_ours = |file: &Path| cluster_of(file) == Some(cluster);
    let destination = Destination::choose(&path, "a support archive of this cluster", is_ours)?;
    let tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    let mut archive = Archive { tar, time: now.unsigned_abs(), missing: BTreeMap::new() };

    context.output.step("asking the registry");
    let overview = async { anyhow::Ok(Cluster::open(context)?.overview().await?) }.await;
    let places = places(&workspace, overview.as_ref().ok(), &arguments.nodes)?;
    let knows_every_node = overview.is_ok() || !arguments.nodes.is_empty();
    let general = vec![
        ("cluster.json", overview.map(|overview| pretty(&status::state(&overview)))),
        (SETTINGS, public_settings(&workspace).map(|settings| pretty(&settings))),
        ("policy.toml", Ok(caller.policy.to_toml())),
    ];
    archive.add_all("", general)?;

    context.output.step(format_args!("asking {} nodes", places.len()));
    let asked =
        places.into_iter().map(|(name, (id, endpoint))| async move { (name, ask(caller, &endpoint, id).await) });
    let mut answers = futures::stream::iter(asked).buffer_unordered(NODES_AT_ONCE);
    let (mut reached, mut unreachable) = (Vec::new(), BTreeMap::new());
    while let Some((name, entries)) = answers.next().await {
        match entries {
            Ok(entries) => {
                archive.add_all(&format!("nodes/{name}/"), entries)?;
                reached.push(name.to_string());
            }
            Err(error) => {
                context.output.note(format_args!("warning: {name} is left out: {error:#}"));
                unreachable.insert(name.to_string(), format!("{error:#}"));
            }
        }
    }
    reached.sort();

    let mut summary = json!({
        "version": env!("CARGO_PKG_VERSION"),
        "time": times::date(now),
        "nodes": reached,
        "unreachable": unreachable,
        "missing": archive.missing,
    });
    archive.add("summary.json", &pretty(&summary))?;
    destination.write(archive.tar.into_inner()?.finish()?, files::SECRET)?;
    let (path, total) = (destination.path, reached.len() + unreachable.len());
    summary["file"] = path.as_str().into();
    context.output.result(&summary, format!("Wrote {path}, with {} of {total} nodes.", reached.len()))?;

    let lacking = |what: String| Unreachable(format!("the archive {what}; its summary.json says why"));
    ensure!(unreachable.is_empty(), lacking(format!("lacks {} of {total} nodes", unreachable.len())));
    ensure!(knows_every_node, lacking("may lack nodes, since no control plane listed them".into()));
    Ok(())
}

/// The cluster that an earlier archive is of.
fn cluster_of(file: &Path) -> Option<ClusterId> {
    let mut archive = tar::Archive::new(GzDecoder::new(File::open(file).ok()?));
    let wanted = Path::new(FOLDER).join(SETTINGS);
    // It is the first or second, so a large archive of something else is not read through.
    let mut first = archive.entries().ok()?.take(2).flatten();
    let entry = first.find(|entry| entry.path().is_ok_and(|path| path == wanted))?;
    let settings: Value = serde_json::from_reader(entry.take(16 * MAX_FILE_BYTES as u64)).ok()?;
    settings["cluster_id"].as_str()?.parse().ok()
}

/// The registry's nodes, and those that the workspace knows, at the endpoints that it has for them.
fn places(workspace: &Workspace, overview: Option<&Overview>, only: &[NodeName]) -> Result<Places> {
    let records = overview.into_iter().flat_map(|overview| &overview.records);
    let mut places: Places =
        records.filter_map(|record| Some((record.name.clone(), (record.id, record.agent()?)))).collect();
    // A current registry knows better than a workspace, which misses the removals that others made.
    let is_complete = overview.is_some_and(|overview| overview.report.quorum);
    for contact in workspace.contacts()?.nodes {
        if places.get(&contact.name).map_or(!is_complete, |(id, _)| *id == contact.id) {
            places.insert(contact.name, (contact.id, contact.endpoint));
        }
    }
    if let Some(unknown) = only.iter().find(|name| !places.contains_key(*name)) {
        return Err(Invalid(format!("no node {unknown} is known; see `cairn node list`")).into());
    }
    places.retain(|name, _| only.is_empty() || only.contains(name));
    Ok(places)
}

fn public_settings(workspace: &Workspace) -> Result<Value> {
    // The reason why it cannot be read may quote a password.
    let cluster = workspace.cluster().ok().map(|file| {
        json!({
            "name": file.name,
            "endpoint": file.endpoint,
            "api_server_sans": file.api_server_sans,
            "conformance": file.conformance,
            "unlock": file.unlock,
            "ranges": file.ranges,
            "kubernetes": file.kubernetes,
        })
    });
    Ok(json!({ "cluster_id": workspace.facts()?.cluster_id, "cluster": cluster, "nodes": workspace.contacts()?.nodes }))
}

async fn ask(caller: &Caller, endpoint: &Endpoint, id: NodeId) -> Result<Entries> {
    let mut client = caller.diagnose(endpoint, Some(id)).await?;
    let report = Report::fetch(&mut client).await?;
    let mut entries: Entries = vec![("status.json", Ok(pretty(&report.json()))), ("status.txt", Ok(report.text()))];
    for (name, previous) in [("logs.txt", false), ("previous-logs.txt", true)] {
        let read = logs::read(&mut client, api::ReadLogsRequest { previous, ..Default::default() }).await;
        entries.push((name, read.map(|read| logs::concatenate(&read))));
    }
    Ok(entries)
}

fn pretty(value: &Value) -> String {
    printable_json(&format!("{value:#}\n"))
}

struct Archive {
    tar: tar::Builder<GzEncoder<Vec<u8>>>,
    time: u64,
    /// Why, by the file's name.
    missing: BTreeMap<String, String>,
}

impl Archive {
    fn add_all(&mut self, prefix: &str, entries: Entries) -> Result<()> {
        for (name, text) in entries {
            let name = format!("{prefix}{name}");
            match text {
                Ok(text) => self.add(&name, &text)?,
                Err(error) => drop(self.missing.insert(name, format!("{error:#}"))),
            }
        }
        Ok(())
    }

    /// Whoever opens it will print it on a terminal.
    fn add(&mut self, name: &str, text: &str) -> Result<()> {
        let (text, mut header) = (printable(text), tar::Header::new_gnu());
        header.set_size(text.len() as u64);
        header.set_mode(files::PUBLIC);
        header.set_mtime(self.time);
        header.set_uid(0);
        header.set_gid(0);
        Ok(self.tar.append_data(&mut header, format!("{FOLDER}/{name}"), text.as_bytes())?)
    }
}
